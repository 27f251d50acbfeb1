"""Gathering settings from flags, `BATON_*` variables and a TOML file, in that precedence."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from baton.runtime.errors import SettingsError
from baton.runtime.settings import Doc, Settings
from baton.runtime.text_encoding import read_text


@dataclass(frozen=True, slots=True)
class Option:
    """One setting, under each of its three names."""

    path: tuple[str, ...]
    field: FieldInfo
    doc: Doc

    @property
    def key(self) -> str:
        return ".".join(self.path)

    @property
    def flag(self) -> str:
        return self.doc.flag or f"--{self.path[-1].replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"BATON_{self.flag[2:].replace('-', '_').upper()}"

    def value(self, settings: Settings) -> Any:
        value: Any = settings
        for name in self.path:
            value = getattr(value, name)
        return value


def _options(table: type[BaseModel], parent: tuple[str, ...] = ()) -> Iterator[Option]:
    for name, field in table.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _options(field.annotation, (*parent, name))
        else:
            doc = next(item for item in field.metadata if isinstance(item, Doc))
            yield Option((*parent, name), field, doc)


OPTIONS = {option.key: option for option in _options(Settings)}


def options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS.values() if command in option.doc.section.commands]


def load_settings(
    command: str, flags: Mapping[str, Any], environ: Mapping[str, str], file: Path | None
) -> Settings:
    """`flags` is by key. One file can serve a cluster: each command reads its own settings."""
    in_file = _read_file(file) if file else {}
    values: dict[str, Any] = {}
    origins: dict[tuple[str, ...], str] = {}
    for option in options_of(command):
        for origin, value in (
            (option.flag, flags.get(option.key)),
            (option.variable, environ.get(option.variable) or None),
            (f"{option.key} in {file}", in_file.get(option.key)),
        ):
            if value is not None:
                table = values
                for name in option.path[:-1]:
                    table = table.setdefault(name, {})
                table[option.path[-1]], origins[option.path] = value, origin
                break
    try:
        return Settings.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        origin = origins[tuple(part for part in error["loc"] if isinstance(part, str))]
        problem = error["msg"].replace("Input should", "it must")
        raise SettingsError(f"{origin} is {error['input']!r}; {problem}") from None


def _read_file(file: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(read_text(file, SettingsError))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{file} is not valid TOML: {error}") from error
    values: dict[str, Any] = {}
    for written, value in _flatten(content):
        key = written.replace("-", "_")
        if key not in OPTIONS:
            raise SettingsError(f"{file}: unknown setting {written}{_suggestion(key)}")
        if key in values:
            raise SettingsError(f"{file} sets {key} twice; keep one")
        if isinstance(value, bool) and OPTIONS[key].field.annotation is not bool:
            raise SettingsError(f"{key} in {file} cannot be true or false")
        values[key] = value
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _suggestion(key: str) -> str:
    nearest = difflib.get_close_matches(key.lower(), OPTIONS, n=1)
    return f"; did you mean {nearest[0]}?" if nearest else "; see docs/settings.md"
