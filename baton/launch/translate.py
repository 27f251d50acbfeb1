"""Applies the table of flags to a command line, or to the keywords of `LLM`."""

import argparse
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from baton.launch.rules import Arity, Entry
from baton.launch.table import FLAGS, SERVER_FLAGS, SHARED_FLAGS, SHORT_FLAGS
from baton.launch.words import Given, from_keyword, json_object, merged, split_line
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import COMMAND_SETTINGS, LLMSettings
from baton.runtime.settings.options import OPTIONS, Option, options_of
from baton.runtime.settings.section import Section
from baton.runtime.settings.sources import gather_values

_OPTION_OF_FLAG = {flag[2:]: option for option in OPTIONS.values() for flag in option.flags}
_SEVERAL_VALUES = "served-model-name", "api-key"
_ENGINE_KEYS = "config", "engine", "engine_url", "engine_command", "prefill", "decode"
# At their defaults these ask for nothing, so a command that lacks them still takes them.
_IDLE_AT_DEFAULT = (
    *("nnodes", "node_rank", "tensor_parallel_size", "dtype", "max_attempts", "load_format"),
)
_LLM = "LLM"


class WrongCommand(SettingsError):
    """The flag is supported, but by another of Baton's commands."""


@dataclass(slots=True)
class Translation:
    """What a launch line comes to, in Baton's own terms."""

    arguments: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # What other programs' flags imply.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    ignored: list[str] = field(default_factory=list)

    @property
    def notice(self) -> str | None:
        listed = ", ".join(dict.fromkeys(self.ignored))
        return f"these have no effect in Baton: {listed}" if listed else None

    def under(self, own: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the implied settings to `own`, in which None is unset. Baton's own flags win."""
        result = dict(own)
        for key, implied in self.settings.items():
            if (given := own.get(key)) is None:
                result[key] = implied
            elif isinstance(implied, dict) and isinstance(given, dict | str):
                if isinstance(given, str):
                    given = json_object(OPTIONS[key].flag[2:], given)
                result[key] = merged(implied, given)
        return result


def translate_arguments(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str],
    cls: type[Section],
    environ: Mapping[str, str],
) -> Translation:
    """`parser` must already have the command's own flags."""
    actions = parser._option_string_actions
    own = {flag[2:]: action for flag, action in actions.items() if flag.startswith("--")}
    takes_model = any(action.dest == "MODEL" for action in parser._actions)

    def arity_of(name: str) -> Arity | None:
        if name == "api-key" and not takes_model:
            return "one"  # Or a model's name that was put after the key would become a second key.
        if name in own and name not in _SEVERAL_VALUES:
            return "none" if own[name].nargs == 0 else "one"
        return find_arity(name)

    # A flag that was left to argparse would move to the end, and so override a later spelling.
    own_short = {f[1:]: n for n, a in own.items() for f in a.option_strings if f[1] != "-"}
    line = split_line(arguments, arity_of, takes_model, {**SHORT_FLAGS, **own_short})
    result, command = Translation(), parser.prog.rpartition(" ")[2]
    flags = _without_server_flags(line.flags, cls, environ, result)
    for given in flags:
        if given.name in own:
            if own[given.name].nargs != 0 and not given.values:
                raise SettingsError(f"--{given.name} needs a value")
            result.arguments += [f"--{given.name}={v}" for v in given.values] or [f"--{given.name}"]
        else:
            apply_flag(given, f"--{given.name}", flags, command, cls, result)
    result.arguments += line.rest
    return result


def translate_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Translation]:
    """Returns Baton's own keywords. Those that nobody has are among them, to be refused later."""
    own_keys = {option.key for option in options_of(LLMSettings)}
    flags = {key: from_keyword(key, value, find_arity) for key, value in keywords.items()}
    own, result = {}, Translation()
    for key, given in flags.items():
        if key in own_keys or not FLAGS.find(key.replace("_", "-")):
            own[key] = keywords[key]
        elif given:
            apply_flag(given, key, filter(None, flags.values()), _LLM, LLMSettings, result)
    if any(not name.startswith("HF_") for name in result.variables):
        raise SettingsError("otlp_traces_endpoint is for Baton's services; an LLM makes no traces")
    return result.under(own), result


def find_arity(name: str) -> Arity | None:
    """Knows the table's flags, and the settings of all of Baton's commands."""
    if name in _SEVERAL_VALUES:
        return "several"
    if option := _option_of(name):
        return "none" if option.is_switch else "one"
    return entry.arity if (entry := FLAGS.find(name)) else None


def apply_flag(
    given: Given,
    shown: str,
    line: Iterable[Given],
    command: str,
    cls: type[Section],
    result: Translation,
) -> None:
    """Adds to `result` what a flag means for a command that lacks it. Errors call it `shown`."""
    if option := _option_of(given.name):
        changes: Mapping[str, Any] = {option.key: given.value}
    else:
        entry = FLAGS.find(given.name)
        assert entry
        changes = _convert(entry, given, shown, {each.name: each.value for each in line})
        result.ignored += [shown] * (entry.rule.outcome == "ignored")
    keys = {option.key for option in options_of(cls)}
    for key, value in changes.items():
        if key.isupper():
            result.variables[key] = value
        elif key in keys:
            result.settings = merged(result.settings, {key: value})
        elif key == "command":
            if command not in value:
                raise _wrong_command(shown, value)
        elif key not in _IDLE_AT_DEFAULT or str(value) != str(OPTIONS[key].default):
            having = (n for n, each in COMMAND_SETTINGS.items() if OPTIONS[key] in options_of(each))
            raise _wrong_command(shown, [name for name in having if name != "doctor"])


def _convert(entry: Entry, given: Given, shown: str, line: Mapping[str, str]) -> Mapping[str, Any]:
    rule, is_off = entry.rule, given.name != entry.name and given.name.startswith("no-")
    if entry.arity in ("one", "several") and not given.values and "*" not in entry.name:
        raise SettingsError(f"{shown} needs a value")
    if rule.outcome == "refused" and not is_off and given.value not in entry.passing:
        shown += f" {given.value:.80}" if entry.passing else ""
        raise SettingsError(f"{shown} is not supported. {rule.text}")
    try:
        return rule.convert(given.value, line) if rule.convert else {}
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{shown} cannot be {given.value:.200}: {error}") from None


def _without_server_flags(
    flags: list[Given], cls: type[Section], environ: Mapping[str, str], result: Translation
) -> list[Given]:
    """With `--engine vllm` and no server, the engine's flags make the command that starts one."""
    chosen = {each.name.replace("-", "_"): each.value for each in flags if each.values}
    known = gather_values(cls, {key: chosen.get(key) for key in _ENGINE_KEYS}, environ)
    engine = known["engine"].value if "engine" in known else None
    if engine not in ("vllm", "llamacpp"):
        return flags
    foreign = [each for each in flags if not _option_of(each.name) and _is_for_server(each)]
    if engine == "llamacpp" or known.keys() & {"engine_url", "engine_command"}:
        if foreign:
            problem = f"--{foreign[0].name} is for the engine"
            raise SettingsError(f"{problem}; with --engine {engine}, set it on the server")
        return flags
    alone = {"decode": "1", "prefill": "0"}
    if any(key in known and str(known[key].value) != count for key, count in alone.items()):
        raise SettingsError("several vLLM servers need a GPU each; say which in --engine-command")
    moved = [each for each in flags if each in foreign or each.setting in SERVER_FLAGS]
    passed = [each for each in flags if each in moved or each.setting in SHARED_FLAGS]
    words = (word for each in passed for word in (f"--{each.name}", *each.values))
    result.settings["engine_command"] = f"vllm serve {{model}} {shlex.join(words)}".strip()
    return [each for each in flags if each not in moved]


def _is_for_server(given: Given) -> bool:
    return (entry := FLAGS.find(given.name)) is not None and entry.rule.is_for_server


def _option_of(name: str) -> Option | None:
    option = _OPTION_OF_FLAG.get(name.removeprefix("no-"))
    return option if option and (option.is_switch or not name.startswith("no-")) else None


def _wrong_command(shown: str, commands: Iterable[str]) -> WrongCommand:
    return WrongCommand(f"{shown} is for {' or '.join(f'`baton {name}`' for name in commands)}")
