"""Gathering settings from flags, `BATON_*` variables and a TOML file, in that precedence."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from baton.runtime.errors import RequestError, SettingsError
from baton.runtime.settings.commands import EngineSettings, LLMSettings, RunSettings
from baton.runtime.settings.key_variables import TLS_VARIABLES, api_keys_in
from baton.runtime.settings.options import OPTIONS, options_of
from baton.runtime.settings.router import PolicySettings, RouterSettings
from baton.runtime.settings.section import Section
from baton.runtime.text_encoding import read_text

S = TypeVar("S", bound=Section)


class _Given(NamedTuple):
    value: Any
    origin: str  # As an error names it.


def load_settings(cls: type[S], flags: Mapping[str, Any], environ: Mapping[str, str]) -> S:
    """`flags` is by key. One file can serve a cluster: each command reads its own settings."""
    options, given = options_of(cls), {}
    for option in options:
        if flags.get(option.key) is not None:
            given[option.key] = _Given(flags[option.key], option.flag)
        elif environ.get(option.variable):
            given[option.key] = _Given(environ[option.variable], option.variable)
    pinned = frozenset(key for key in given if OPTIONS[key].is_policy)
    if file := given.get("config"):
        in_file = _read_file(Path(file.value).expanduser())
        given = {o.key: in_file[o.key] for o in options if o.key in in_file} | given
    given |= _from_peer_variables(cls, {o.key for o in options} - given.keys(), environ)
    settings = _validate(cls, given)
    return settings.replace(pinned_policy=pinned) if issubclass(cls, PolicySettings) else settings


def _from_peer_variables(
    cls: type[Section], unset: set[str], environ: Mapping[str, str]
) -> dict[str, _Given]:
    found = {}
    # `baton run` may be pointed at anybody's server, which must not be sent these keys.
    if "api_key" in unset and cls is not RunSettings and (keys := api_keys_in(environ)):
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


def settings_from_keywords(keywords: Mapping[str, Any]) -> EngineSettings:
    """For `LLM`. Variables and files have no say."""
    known = [option.key for option in options_of(LLMSettings)]
    for key in keywords.keys() - known:
        if key in OPTIONS:
            raise SettingsError(f"{key} is for Baton's services, and would do nothing in an LLM")
        hint = _nearest(key, known) or "; see docs/settings.md"
        raise SettingsError(f"there is no setting {key}{hint}")
    return _validate(
        EngineSettings, {k: _Given(value, k) for k, value in keywords.items() if value is not None}
    )


def reload_policy(settings: PolicySettings) -> RouterSettings:
    """The file's policy as it is now, under what flags and variables set."""
    assert settings.config is not None
    given = {k: v for k, v in _read_file(settings.config).items() if OPTIONS[k].is_policy}
    given |= {key: _Given(OPTIONS[key].value(settings), key) for key in settings.pinned_policy}
    return _validate(PolicySettings, given).router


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
        return _validate(PolicySettings, given).router
    except SettingsError as error:
        raise RequestError(str(error)) from None


def _validate(cls: type[S], given: Mapping[str, _Given]) -> S:
    values: dict[str, Any] = {}
    for key, (value, origin) in given.items():
        option = OPTIONS[key]
        if isinstance(value, bool) and not option.is_switch:  # It would pass for a number.
            raise SettingsError(f"{origin} cannot be true or false")
        (values.setdefault("router", {}) if option.is_policy else values)[option.name] = value
    try:
        return cls.model_validate(values)
    except ValidationError as errors:
        error = errors.errors()[0]
        depth = 2 if error["loc"][0] == "router" else 1
        option = OPTIONS[".".join(map(str, error["loc"][:depth]))]
        value, origin = given[option.key]
        shown = "wrong" if option.is_secret else repr(value)[:200]
        within = "".join(f"{part}: " for part in error["loc"][depth:][:1])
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
    if any(o.is_secret and key.replace("-", "_") == o.key for o in OPTIONS.values()):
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
        if f"--{key.replace('_', '-')}" in option.flags:
            return f"; did you mean {option.key}?"
    return _nearest(key, [*keys, "router"]) or "; see docs/settings.md"


def _nearest(word: str, valid: Iterable[str]) -> str:
    """A key in the wrong table is found by its last part."""
    spellings = {each.rpartition(".")[2]: each for each in valid}
    word = word[:100].lower().rpartition(".")[2]
    likeness = 0.7 if len(word) > 2 else 0.5  # One slip in two letters leaves only half.
    nearest = difflib.get_close_matches(word, spellings, 1, likeness)
    return f"; did you mean {spellings[nearest[0]]}?" if nearest else ""
