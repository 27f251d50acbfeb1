"""Describes each setting as users see it: a flag, a `BATON_*` variable and a config key."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from baton.runtime.settings.commands import SECTIONS
from baton.runtime.settings.router import RouterSettings
from baton.runtime.settings.section import Flag, Secret, Section


@dataclass(frozen=True, slots=True)
class Option:
    section: type[Section]
    name: str

    @property
    def field(self) -> FieldInfo:
        return self.section.model_fields[self.name]

    @property
    def is_policy(self) -> bool:
        """Whether it is in the `[router]` table. Every other key is at the top of the file."""
        return issubclass(RouterSettings, self.section)

    @property
    def key(self) -> str:
        return f"router.{self.name}" if self.is_policy else self.name

    @property
    def flags(self) -> tuple[str, ...]:
        """The flag, followed by its aliases."""
        marker = next((each for each in self.field.metadata if isinstance(each, Flag)), Flag())
        return marker.name or f"--{self.name.replace('_', '-')}", *marker.aliases

    @property
    def flag(self) -> str:
        return self.flags[0]

    @property
    def variable(self) -> str:
        return f"BATON_{self.flag[2:].replace('-', '_').upper()}"

    @property
    def help(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def is_secret(self) -> bool:
        return Secret() in self.field.metadata

    @property
    def is_switch(self) -> bool:
        return self.field.annotation is bool

    @property
    def choices(self) -> tuple[str, ...]:
        annotation = self.field.annotation
        return get_args(annotation) if get_origin(annotation) is Literal else ()

    def value(self, settings: Section) -> Any:
        return attrgetter(self.key)(settings)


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
