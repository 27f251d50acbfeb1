"""Parses command-line flags into settings, and turns settings back into flags for a child."""

import argparse
import os
from itertools import groupby
from typing import Any, get_origin

from pydantic import BaseModel

from baton.runtime.settings.commands import SERVICE_SETTINGS, ServiceSettings
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.runtime.settings.options import Option, options_of
from baton.runtime.settings.router import PolicySettings
from baton.runtime.settings.section import Section
from baton.runtime.settings.sources import SettingsT, load_settings

SETTINGS_EPILOG = "Each flag is also a BATON_* variable and a --config key: see docs/settings.md."


def command_of(parser: argparse.ArgumentParser) -> str:
    return parser.prog.split()[-1]


def parse_settings(parser: argparse.ArgumentParser, arguments: list[str]) -> ServiceSettings:
    """Parses the command line of a service, such as `baton frontend`. `parser` must be empty."""
    command = command_of(parser)
    parser.usage = f"%(prog)s{' [MODEL]' * (command == 'serve')} [options]"
    parser.epilog = SETTINGS_EPILOG
    if command == "serve":
        parser.add_argument("MODEL", nargs="?", help=f"Same as --model. Default: {DEFAULT_MODEL}.")
    return parse_command(parser, arguments, SERVICE_SETTINGS[command])[0]


def parse_command(
    parser: argparse.ArgumentParser, arguments: list[str], cls: type[SettingsT]
) -> tuple[SettingsT, argparse.Namespace]:
    """Adds the flags of `cls` to `parser`. Returns the settings, and all parsed arguments."""
    _add_flags(parser, cls)
    args, unknown = parser.parse_known_args(arguments)
    if unknown:
        problem = f"unrecognized arguments: {' '.join(unknown)}"
        takes_model_as_flag = "model" in args and "MODEL" not in args
        if takes_model_as_flag and args.model is None and not unknown[0].startswith("-"):
            problem += "; a model is given with --model"
        elif "engine" in args or "http_port" in args:
            problem += " (docs/guides/migrating.md has the flags of vLLM and Dynamo)"
        parser.error(problem)
    if (model := getattr(args, "MODEL", None)) is not None:
        if args.model not in (None, model):
            parser.error(f"two models were given, {model} and {args.model}")
        args.model = model
    return load_settings(cls, vars(args), os.environ), args


def _add_flags(parser: argparse.ArgumentParser, cls: type[Section]) -> None:
    parser.allow_abbrev = False  # An abbreviation would break when a later flag shares it.
    for section, options in groupby(options_of(cls), key=lambda option: option.section):
        group = parser.add_argument_group(section.title)
        for option in options:
            default = shown_default(option)
            text = f"{option.help} Default: {default}." if default else option.help
            kind: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            if not option.is_switch:
                kind = {
                    "action": "append" if get_origin(option.field.annotation) is tuple else "store",
                    "metavar": "|".join(option.choices) or option.flag.rpartition("-")[2].upper(),
                }
            group.add_argument(*option.flags, dest=option.key, help=text, **kind)


def to_flags(settings: ServiceSettings) -> list[str]:
    """Returns the flags that give a service these settings. Secrets are left out."""
    arguments: list[str] = []
    pinned = settings.pinned_policy if isinstance(settings, PolicySettings) else frozenset[str]()
    for option in options_of(type(settings)):
        value = option.value(settings)
        if settings.config:
            # Even a default is passed, to override the file. The policy is the exception, because
            # a flag would stop the child from reloading that key.
            is_needed = option.key in pinned or not option.is_policy
        else:
            is_needed = value != option.field.default
        if is_needed and option.is_switch:
            arguments.append(option.flag if value else f"--no-{option.flag[2:]}")
        elif is_needed and value is not None and not option.is_secret:
            values = value if isinstance(value, tuple) else [value]
            arguments += [f"{option.flag}={_as_text(each)}" for each in values]
    return arguments


def to_secret_variables(settings: ServiceSettings) -> dict[str, str]:
    """Returns the secrets as variables, because any user can read a process's arguments."""
    secrets = {o.variable: o.value(settings) for o in options_of(type(settings)) if o.is_secret}
    return {name: ",".join(v) if isinstance(v, tuple) else v for name, v in secrets.items() if v}


def shown_default(option: Option) -> str:
    default = option.field.default
    return "" if default in (None, ()) or option.is_switch else _as_text(default)


def _as_text(value: object) -> str:
    return value.model_dump_json() if isinstance(value, BaseModel) else str(value)
