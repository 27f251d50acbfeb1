"""Strings that know which of their characters a template wrote, and which came from a client.

A plain `str` is a client's, so text whose origin gets lost can never make a control token. The
text itself is not changed: nothing is escaped, and a template sees what transformers would show it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsIndex

from markupsafe import Markup

HIDDEN = "\0"  # What a shadow has in place of a client's character.

_FILLER = "¤"  # It has no case, is no letter or space, and neither JSON nor `repr` escapes it.
_FILLER_IN_ASCII_JSON = "\\u00a4"
# Blank space and what gets escaped decide the length of a result, so they are not filled in.
_FILLING = bytes(c if c <= 32 or chr(c) in "\"'\\" else ord(_FILLER) for c in range(256))
_TRIMS = frozenset({"trim", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix"})
_SPLITS = frozenset({"split", "rsplit", "splitlines", "partition", "rpartition"})


class Traced(str):
    """Its shadow is as long as it is, and equal to it wherever the template wrote it."""

    __slots__ = ("_shadow",)  # The sandbox keeps a name with an underscore from templates.
    _shadow: str

    def __str__(self) -> str:
        return self

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        return with_shadow(str.__getitem__(self, key), shadow_of(self)[key])


class _TracedMarkup(Markup):
    """What Jinja's `safe` gives, which escapes whatever is added to it."""

    _shadow: str


class _Key(str):
    """A dict's key that prints as filled in, but is looked up and sorted as the original."""

    __slots__ = ("_original",)
    _original: str

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return bool(self._original == getattr(other, "_original", other))

    def __lt__(self, other: str) -> bool:
        return self._original < getattr(other, "_original", other)


def own(text: str) -> str:
    """As if the template had written it."""
    return with_shadow(text, text)


def plain(text: str) -> str:
    return str.__str__(text)


def with_shadow(text: str, shadow: str) -> str:
    if not shadow.lstrip(HIDDEN):
        return text
    traced = _TracedMarkup(text) if isinstance(text, Markup) else Traced(text)
    traced._shadow = shadow
    return traced


def is_traced(text: str | bytes) -> bool:
    return hasattr(text, "_shadow")


def shadow_of(text: str) -> str:
    return getattr(text, "_shadow", None) or HIDDEN * len(text)


def concat(pieces: Sequence[str]) -> str:
    traced = Traced("".join(pieces))
    traced._shadow = "".join([getattr(p, "_shadow", None) or HIDDEN * len(p) for p in pieces])
    return traced


def join(separator: str, pieces: Iterable[str]) -> str:
    return concat([part for piece in pieces for part in (separator, piece)][1:])


def follow(name: str, result: Any, inputs: Sequence[Any], run: Callable[..., Any]) -> Any:
    """Traces the result of a filter, method or operator, which `run(*inputs)` would give again."""
    subject, *arguments = inputs
    if isinstance(subject, str):
        if name in _TRIMS:
            at = len(subject) - len(result) if name == "removeprefix" else subject.find(result)
            return _part(subject, result, at) if is_traced(subject) else result
        if name in _SPLITS:
            separator = next((each for each in arguments if isinstance(each, str)), "")
            return _parts(subject, result, len(separator) if name.endswith("split") else 0)
    if not isinstance(result, str):
        return result
    match name, inputs:
        case "replace", [str(text), str(old), str(new)] if old:
            shadow = shadow_of(new).join(map(shadow_of, _parts(text, text.split(old), len(old))))
        case "join", [str(gap), list(items)] | [list(items), str(gap)] if _are_text(items):
            shadow = shadow_of(gap).join(map(shadow_of, items))
        case _:
            shadow = _shadow_by_running(run, inputs)
    if len(shadow) != len(result):  # What comes before and after the client's text is still known.
        if HIDDEN not in shadow:
            return result
        head, tail = shadow.partition(HIDDEN)[0], shadow.rpartition(HIDDEN)[2]
        shadow = (head.ljust(len(result) - len(tail), HIDDEN) + tail)[: len(result)]
    return with_shadow(result, shadow)


def _are_text(items: list[Any]) -> bool:
    return all(isinstance(item, str) for item in items)


def _part(text: str, part: str, at: int) -> str:
    return with_shadow(part, shadow_of(text)[at : at + len(part)])


def _parts(text: str, parts: Sequence[str], gap: int) -> Sequence[str]:
    if not is_traced(text):
        return parts
    traced, at = [], 0
    for part in parts:
        at = text.find(part, at)
        traced.append(_part(text, part, at))
        at += len(part) + gap
    return tuple(traced) if isinstance(parts, tuple) else traced


def _shadow_by_running(run: Callable[..., Any], inputs: Sequence[Any]) -> str:
    """With the client's text filled in, all else in a result is the template's."""
    try:
        result = str(run(*map(_filled, inputs)))
    except (LookupError, TypeError, ValueError):  # It depends on what the client's text says.
        return ""
    return result.replace(_FILLER, HIDDEN).replace(_FILLER_IN_ASCII_JSON, HIDDEN)


def _filled(value: Any) -> Any:
    if isinstance(value, str):
        if (shadow := shadow_of(value)) == value:
            return value
        text = value.encode("ascii", "replace").translate(_FILLING).decode("latin-1")
        if is_traced(value):
            text = "".join([a if b == HIDDEN else b for a, b in zip(text, shadow, strict=True)])
        return Markup(text) if isinstance(value, Markup) else text
    if isinstance(value, dict):
        return {_filled_key(key): _filled(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_filled, value))
    return value if value is None or isinstance(value, int | float) else _FILLER


def _filled_key(key: Any) -> Any:
    if not isinstance(key, str):
        return key
    filled = _Key(_filled(key))
    filled._original = key
    return filled
