"""Settings as command-line flags, in both directions."""

import argparse
import os
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from baton.runtime.config import Option, load_settings, options_of
from baton.runtime.settings import DEFAULT_MODEL, Settings


def parse_settings(parser: argparse.ArgumentParser, arguments: list[str]) -> Settings:
    """`parser` is empty, and its `prog` ends with the command's name."""
    command = parser.prog.split()[-1]
    parser.allow_abbrev = False  # An abbreviation would break when a later flag shares it.
    parser.usage = f"%(prog)s{' [MODEL]' * (command == 'serve')} [options]"
    parser.epilog = "Each flag is also a BATON_* variable and a --config key: see docs/settings.md."
    if command == "serve":
        parser.add_argument("MODEL", nargs="?", help=f"As --model. Default: {DEFAULT_MODEL}.")
    parser.add_argument("--config", metavar="FILE", help="Read settings from a TOML file.")
    options = options_of(command)
    groups = {o.doc.section: None for o in options}
    for section in groups:
        group = parser.add_argument_group(section.title)
        for option in (o for o in options if o.doc.section == section):
            group.add_argument(
                option.flag,
                *option.doc.aliases,
                dest=option.key,
                action="append" if get_origin(option.field.annotation) is tuple else "store",
                metavar="|".join(choices(option)) or option.flag.rpartition("-")[2].upper(),
                help=" ".join(filter(None, [option.doc.text, _default_sentence(option)])),
            )
    flags = vars(parser.parse_args(arguments))
    if model := flags.get("MODEL"):
        if flags["model"] not in (None, model):
            parser.error(f"two models were given, {model} and {flags['model']}")
        flags["model"] = model
    config = flags["config"] or os.environ.get("BATON_CONFIG")
    return load_settings(command, flags, os.environ, Path(config).expanduser() if config else None)


def to_flags(command: str, settings: Settings) -> list[str]:
    """The arguments that give `command` these settings, but for defaults and secrets."""
    arguments: list[str] = []
    for option in options_of(command):
        value = option.value(settings)
        if value != option.field.default and not option.doc.is_secret:
            values = value if isinstance(value, tuple) else [value]
            arguments += [f"{option.flag}={each}" for each in values]
    return arguments


def to_secret_variables(command: str, settings: Settings) -> dict[str, str]:
    """Every user of a machine can read a process's arguments, but not its environment."""
    secrets = (option for option in options_of(command) if option.doc.is_secret)
    return {option.variable: option.value(settings) or "" for option in secrets}


def choices(option: Option) -> tuple[Any, ...]:
    annotation = option.field.annotation
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _default_sentence(option: Option) -> str | None:
    return None if option.field.default in (None, ()) else f"Default: {option.field.default}."
