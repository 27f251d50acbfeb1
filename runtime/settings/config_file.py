"""Reads the TOML config file, and remembers the line of each key for error messages."""

import io
import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from baton.runtime.errors import SettingsError
from baton.runtime.settings.options import OPTIONS, did_you_mean


class RawValue(NamedTuple):
    """A value as the user gave it, before validation."""

    value: Any
    origin: str  # For errors: "--threads", "BATON_THREADS" or "baton.toml, line 3: threads".


def read_config_file(file: Path) -> dict[str, RawValue]:
    """Returns the values by key, such as "router.mode". Keys may be written with dashes."""
    text = ""
    try:
        raw = file.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
        content = list(_flatten(tomllib.loads(text)))
    except OSError as error:
        raise SettingsError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SettingsError(f"{file}, line {line}: this is not UTF-8; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not valid TOML: {error}{_hint(error, text)}") from error
    values: dict[str, RawValue] = {}
    for written, value in content:
        key, where = written.replace("-", "_"), f"{file}, line {_line_of(written, text)}"
        if key not in OPTIONS or key == "config":
            raise SettingsError(f"{where}: unknown setting {written}{_suggest_key(key)}")
        if key in values:
            raise SettingsError(f"{where}: this sets {key} twice; keep one")
        values[key] = RawValue(value, f"{where}: {key}")
    return values


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields dotted keys. A table stays whole if it is one setting, as `kv_events_config` is."""
    for name, value in table.items():
        key = f"{prefix}{name}".replace("-", "_")
        if isinstance(value, dict) and key not in OPTIONS and (value or key == "router"):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _hint(error: Exception, text: str) -> str:
    """Names the key on the line that did not parse, and suggests quotes around a bare word."""
    if not (where := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(where[1]) - 1].partition("#")[0].strip()
    key, _, value = (part.strip() for part in line.partition("="))
    option = OPTIONS.get(key.replace("-", "_"))
    if re.fullmatch(r"[A-Za-z][\w-]*", value) and not (option and option.is_secret):
        return f', in {key[:100]}; did you mean {key} = "{value}"?'
    return f", in {key[:100]}"


def _line_of(key: str, text: str) -> int:
    """Finds the line of the key, or else of its table, because tomllib keeps no positions."""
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
    """The likeliest mistake is to write a flag's name, such as `port` for `http_port`."""
    options = {key: option for key, option in OPTIONS.items() if key != "config"}
    for option in options.values():
        if f"--{key.replace('_', '-')}" in option.flags:
            return f"; did you mean {option.key}?"
    return did_you_mean(key, [*options, "router"]) or "; see docs/settings.md"
