"""Gathering settings from flags, `BATON_*` variables and a TOML file, in that precedence."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from baton.runtime.errors import RequestError, SettingsError
from baton.runtime.settings.key_variables import TLS_VARIABLES, api_keys_in
from baton.runtime.settings.schema import RouterSettings, Settings
from baton.runtime.settings.sections import Doc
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

    @property
    def is_policy(self) -> bool:
        return self.path[0] == "router"

    @property
    def is_switch(self) -> bool:
        return self.field.annotation is bool

    @property
    def choices(self) -> tuple[str, ...]:
        annotation = self.field.annotation
        return get_args(annotation) if get_origin(annotation) is Literal else ()

    def value(self, settings: Settings) -> Any:
        value: Any = settings
        for name in self.path:
            value = getattr(value, name)
        return value


class _Given(NamedTuple):
    value: Any
    origin: str  # As an error names it.


def _options(table: type[BaseModel], parent: tuple[str, ...] = ()) -> Iterator[Option]:
    for name, field in table.model_fields.items():
        if doc := next((item for item in field.metadata if isinstance(item, Doc)), None):
            yield Option((*parent, name), field, doc)
        elif field.annotation is RouterSettings:
            yield from _options(RouterSettings, (*parent, name))


OPTIONS = {option.key: option for option in _options(Settings)}


def options_of(command: str) -> list[Option]:
    return [option for option in OPTIONS.values() if command in option.doc.section.commands]


def load_settings(command: str, flags: Mapping[str, Any], environ: Mapping[str, str]) -> Settings:
    """`flags` is by key. One file can serve a cluster: each command reads its own settings."""
    options, given = options_of(command), {}
    for option in options:
        if flags.get(option.key) is not None:
            given[option.key] = _Given(flags[option.key], option.flag)
        elif environ.get(option.variable):
            given[option.key] = _Given(environ[option.variable], option.variable)
    pinned = frozenset(key for key in given if OPTIONS[key].is_policy)
    if file := given.get("config"):
        in_file = _read_file(Path(file.value).expanduser())
        given = {o.key: in_file[o.key] for o in options if o.key in in_file} | given
    given |= _from_peer_variables(command, {o.key for o in options} - given.keys(), environ)
    return _validate(given).model_copy(update={"pinned_policy": pinned})


def _from_peer_variables(
    command: str, unset: set[str], environ: Mapping[str, str]
) -> dict[str, _Given]:
    found = {}
    # `baton run` may be pointed at anybody's server, which must not be sent these keys.
    if "api_key" in unset and command != "run" and (keys := api_keys_in(environ)):
        found["api_key"] = _Given([*chain(*keys.values())], " and ".join(keys))
    if unset.issuperset(TLS_VARIABLES):  # A certificate and its key come from one place.
        found |= {k: _Given(environ[v], v) for k, v in TLS_VARIABLES.items() if environ.get(v)}
    return found


def misspelt_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each with the one that was meant. Kubernetes sets BATON_* too, so only near misses count."""
    known = {option.variable.removeprefix("BATON_"): option.variable for option in OPTIONS.values()}
    for name in environ:
        prefix, _, rest = name.upper().partition("_")
        if prefix == "BATON" and name not in known.values():
            for nearest in difflib.get_close_matches(rest, known, 1, 0.85):
                yield name, known[nearest]


def settings_from_keywords(keywords: Mapping[str, Any]) -> Settings:
    """For `LLM`. Variables and files have no say."""
    known = [option.key for option in options_of("LLM")]
    for key in keywords.keys() - known:
        if key in OPTIONS:
            raise SettingsError(f"{key} is for Baton's services, and would do nothing in an LLM")
        hint = _nearest(key, known) or "; see docs/settings.md"
        raise SettingsError(f"there is no setting {key}{hint}")
    return _validate({k: _Given(value, k) for k, value in keywords.items() if value is not None})


def reload_policy(settings: Settings) -> RouterSettings:
    """The file's policy as it is now, under what flags and variables set."""
    assert settings.config is not None
    given = {k: v for k, v in _read_file(settings.config).items() if OPTIONS[k].is_policy}
    given |= {key: _Given(OPTIONS[key].value(settings), key) for key in settings.pinned_policy}
    return _validate(given).router


def change_policy(policy: RouterSettings, changes: Mapping[str, Any]) -> RouterSettings:
    """`changes` has keys of the `[router]` table. Null changes nothing."""
    given = {f"router.{name}": _Given(value, name) for name, value in policy}
    for name, value in changes.items():
        if name not in RouterSettings.model_fields:
            hint = _nearest(name.removeprefix("router_"), RouterSettings.model_fields)
            hint = hint or "; see docs/guides/tuning.md"
            raise RequestError(f"unknown policy key {name[:100]}{hint}", name[:100])
        if value is not None:
            given[f"router.{name}"] = _Given(value, name)
    try:
        return _validate(given).router
    except SettingsError as error:
        raise RequestError(str(error)) from None


def _validate(given: Mapping[str, _Given]) -> Settings:
    values: dict[str, Any] = {"router": {}}
    for key, (value, origin) in given.items():
        option = OPTIONS[key]
        if isinstance(value, bool) and not option.is_switch:  # It would pass for a number.
            raise SettingsError(f"{origin} cannot be true or false")
        (values["router"] if option.is_policy else values)[option.path[-1]] = value
    try:
        return Settings.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        option = next(o for o in OPTIONS.values() if error["loc"][: len(o.path)] == o.path)
        value, origin = given[option.key]
        shown = "wrong" if option.doc.is_secret else repr(value)[:200]
        within = "".join(f"{part}: " for part in error["loc"][len(option.path) :][:1])
        problem = within + error["msg"].replace("Input should", "it must")
        problem = problem.replace("Value error, ", "").partition(", unable to parse")[0]
        hint = _nearest(str(value), option.choices)
        raise SettingsError(f"{origin} is {shown}; {problem}{hint}") from None


def _read_file(file: Path) -> dict[str, _Given]:
    text = read_text(file, SettingsError)
    try:
        content = list(_flatten(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not valid TOML: {error}{_culprit(error, text)}") from error
    values: dict[str, _Given] = {}
    for written, value in content:
        key, where = written.replace("-", "_"), f"{file}, line {_line_of(written, text)}"
        if key not in OPTIONS or key == "config":
            raise SettingsError(f"{where}: unknown setting {written}{_suggest_key(key)}")
        if key in values:
            raise SettingsError(f"{where}: this sets {key} twice; keep one")
        values[key] = _Given(value, f"{where}: {key}")
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        key = f"{prefix}{name}".replace("-", "_")
        if isinstance(value, dict) and key not in OPTIONS and (value or key == "router"):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _culprit(error: Exception, text: str) -> str:
    if not (where := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(where[1]) - 1].partition("#")[0].strip()
    key, _, value = (part.strip() for part in line.partition("="))
    if any(o.doc.is_secret and key.replace("-", "_") == o.key for o in OPTIONS.values()):
        return f", in {key}"
    hint = f'; did you mean {key} = "{value}"?' if re.fullmatch(r"[A-Za-z][\w-]*", value) else ""
    return f", in {key[:100]}{hint}"


def _line_of(key: str, text: str) -> int:
    """The TOML reader keeps no positions. This finds the key, or the table that it is in."""
    table, best = "", 1
    for number, line in enumerate(text.split("\n"), start=1):
        if match := re.match(r"(\[)?([^\[\]=#]+)(?(1)\]|=)", re.sub(r"[\s\"']", "", line)):
            here = match[2] if match[1] else table + match[2]
            table = f"{here}." if match[1] else table
            if here == key:
                return number
            if key.startswith(f"{here}."):
                best = number
    return best


def _suggest_key(key: str) -> str:
    """A flag's name is the likeliest slip."""
    keys = {key: option for key, option in OPTIONS.items() if key != "config"}
    for option in keys.values():
        if f"--{key.replace('_', '-')}" in (option.flag, *option.doc.aliases):
            return f"; did you mean {option.key}?"
    return _nearest(key, [*keys, "router"]) or "; see docs/settings.md"


def _nearest(word: str, valid: Iterable[str]) -> str:
    """A key in the wrong table is found by its last part."""
    spellings = {each.rpartition(".")[2]: each for each in valid}
    word = word[:100].lower().rpartition(".")[2]
    likeness = 0.7 if len(word) > 2 else 0.5  # One slip in two letters leaves only half.
    nearest = difflib.get_close_matches(word, spellings, 1, likeness)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
