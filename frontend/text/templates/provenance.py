"""Taint tracking for strings: which characters did the template write, and which a client?

A `Traced` string has a mask of the same length. The mask equals the string where the template wrote
it (that text is trusted), and is NUL elsewhere. For `"<|user|>" + content` with the content "Hi",
it is "<|user|>" and two NULs. `special_tokens.py` lets only trusted text become a special token.

A plain `str` is untrusted, so losing track of a string fails safe. The text itself is never escaped
or changed, so a template sees exactly what it would see under transformers.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

from markupsafe import Markup

UNTRUSTED = "\0"  # Stands in a mask for a character that came from the client.

# Replaces a client's characters in `_mask_by_rerunning`. It has no case, is not a letter or a
# space, and is not escaped by `repr`.
_FILLER = "¤"
_FILLER_IN_ASCII_JSON = "\\u00a4"
# Whitespace, quotes and backslashes are not replaced, since they affect the length of a result.
_FILLER_TABLE = bytes(c if c <= 32 or chr(c) in "\"'\\" else ord(_FILLER) for c in range(256))
_TRIMS = frozenset({"trim", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix"})
_SPLITS = frozenset({"split", "rsplit", "splitlines", "partition", "rpartition"})


class Traced(str):
    """A string with a mask. Slices keep their part of the mask."""

    __slots__ = ("_mask",)  # The sandbox hides names with a leading underscore from templates.
    _mask: str

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return with_mask(str.__getitem__(self, key), mask_of(self)[key])


class _TracedMarkup(Markup):
    """A result of Jinja's `safe` filter, with a mask. It escapes any text that is added to it."""

    _mask: str


class _Key(str):
    """A dict key that prints as filler, but is looked up and sorted as the original key."""

    __slots__ = ("_original",)
    _original: str

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == getattr(other, "_original", other))

    def __lt__(self, other: str) -> bool:
        return self._original < getattr(other, "_original", other)


def trusted(text: str) -> str:
    return with_mask(text, text)


def plain(text: str) -> str:
    return str.__str__(text)


def with_mask(text: str, mask: str) -> str:
    if not mask.lstrip(UNTRUSTED):
        return text
    traced = _TracedMarkup(text) if isinstance(text, Markup) else Traced(text)
    traced._mask = mask
    return traced


def is_traced(text: str | bytes) -> bool:
    return hasattr(text, "_mask")


def mask_of(text: str) -> str:
    return getattr(text, "_mask", None) or UNTRUSTED * len(text)


def concat(parts: Sequence[str]) -> str:
    traced = Traced("".join(parts))
    traced._mask = "".join([getattr(p, "_mask", None) or UNTRUSTED * len(p) for p in parts])
    return traced


def join(separator: str, parts: Iterable[str]) -> str:
    return concat([part for text in parts for part in (separator, text)][1:])


def propagate(name: str, result: Any, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
    """Gives a mask to the result of the filter, string method or operator called `name`.

    `run(*inputs)` repeats the operation.
    """
    subject, *arguments = inputs
    if isinstance(subject, str):
        if name in _TRIMS:
            at = len(subject) - len(result) if name == "removeprefix" else subject.find(result)
            return _substring(subject, result, at) if is_traced(subject) else result
        if name in _SPLITS:
            separator = next((each for each in arguments if isinstance(each, str)), "")
            return _substrings(subject, result, len(separator) if name.endswith("split") else 0)
    if not isinstance(result, str):
        return result
    match name, inputs:
        case "replace", [str(text), str(old), str(new)] if old:
            mask = mask_of(new).join(map(mask_of, _substrings(text, text.split(old), len(old))))
        case "join", [str(gap), list(items)] | [list(items), str(gap)] if _are_text(items):
            mask = mask_of(gap).join(map(mask_of, items))
        case _:
            mask = _mask_by_rerunning(run, inputs)
    if len(mask) != len(result):  # Only the trusted prefix and suffix can be located.
        if UNTRUSTED not in mask:
            return result
        head, tail = mask.partition(UNTRUSTED)[0], mask.rpartition(UNTRUSTED)[2]
        mask = (head.ljust(len(result) - len(tail), UNTRUSTED) + tail)[: len(result)]
    return with_mask(result, mask)


def _are_text(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _substring(text: str, part: str, at: int) -> str:
    return with_mask(part, mask_of(text)[at : at + len(part)])


def _substrings(text: str, parts: Sequence[str], gap: int) -> Sequence[str]:
    if not is_traced(text):
        return parts
    traced, at = [], 0
    for part in parts:
        at = text.find(part, at)
        traced.append(_substring(text, part, at))
        at += len(part) + gap
    return tuple(traced) if isinstance(parts, tuple) else traced


def _mask_by_rerunning(run: Callable[..., Any], inputs: Sequence[Any]) -> str:
    """Repeats an operation with filler for the client's text. What is not filler is trusted."""
    try:
        result = str(run(*map(_with_filler, inputs)))
    except (LookupError, TypeError, ValueError):  # The operation needs the client's real text.
        return ""
    return result.replace(_FILLER, UNTRUSTED).replace(_FILLER_IN_ASCII_JSON, UNTRUSTED)


def _with_filler(value: Any) -> Any:
    if isinstance(value, str):
        if (mask := mask_of(value)) == value:
            return value
        text = value.encode("ascii", "replace").translate(_FILLER_TABLE).decode("latin-1")
        if is_traced(value):
            text = "".join([a if b == UNTRUSTED else b for a, b in zip(text, mask, strict=True)])
        return Markup(text) if isinstance(value, Markup) else text
    if isinstance(value, dict):
        return {_key_with_filler(key): _with_filler(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_with_filler, value))
    return value if value is None or isinstance(value, int | float) else _FILLER


def _key_with_filler(key: Any) -> Any:
    if not isinstance(key, str):
        return key
    filled = _Key(_with_filler(key))
    filled._original = key
    return filled
