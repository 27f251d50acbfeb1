"""Describes each setting as users see it: a flag, a `BATON_*` variable and a config key."""

import difflib
from collections.abc import Iterable
from typing import Any, Literal, get_args, get_origin

from baton.runtime.settings.commands import SECTIONS
from baton.runtime.settings.router import RouterSettings
from baton.runtime.settings.section import Flag, Section


class Option:
    def __init__(self, section: type[Section], name: str) -> None:
        field = section.model_fields[name]
        marker = next((each for each in field.metadata if isinstance(each, Flag)), Flag())
        self.section, self.name, self.default = section, name, field.default
        self.is_policy = issubclass(RouterSettings, section)  # It is in the `[router]` table.
        self.key = f"router.{name}" if self.is_policy else name
        self.flag = marker.name or f"--{name.replace('_', '-')}"
        self.flags = self.flag, *marker.aliases
        self.variable = f"BATON_{self.flag[2:].replace('-', '_').upper()}"
        self.help = " ".join((field.description or "").split())
        self.is_secret = not field.repr
        self.is_switch = field.annotation is bool
        self.is_list = get_origin(field.annotation) is tuple
        self.choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()


_ALL = [Option(section, name) for section in SECTIONS for name in section.model_fields]
OPTIONS = {option.key: option for option in _ALL}


def options_of(cls: type[Section]) -> list[Option]:
    """The options of the sections that `cls` inherits, or that its `router` field does."""
    router = cls.model_fields.get("router")
    classes: list[Any] = [cls, router.annotation] if router else [cls]
    return [option for option in _ALL if any(issubclass(each, option.section) for each in classes)]


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A suggestion to append to an error, or "" if nothing in `valid` is close to `word`."""
    # Only the last part of a dotted key is compared, which also finds a key in the wrong table.
    spellings = {each.rpartition(".")[2]: each for each in valid}
    word = word[:100].lower().rpartition(".")[2]
    cutoff = 0.7 if len(word) > 2 else 0.5  # One typo in two letters leaves only half in common.
    nearest = difflib.get_close_matches(word, spellings, 1, cutoff)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
