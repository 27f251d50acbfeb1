"""Parsers and checks for command-line values that are not settings."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

from yarl import URL

from baton.runtime.errors import SettingsError, one_line

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def number(kind: type[float], minimum: float, maximum: float) -> Callable[[str], float]:
    """An argparse `type` for an int or a float within inclusive bounds."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {minimum} to {maximum}")
        return value

    return parse


def flag_adder(group: argparse._ActionsContainer) -> Callable[..., object]:
    """`group.add_argument`, but with the help text as its second argument."""
    return lambda flag, text, **options: group.add_argument(flag, help=text, **options)


def parse_url(text: str) -> URL:
    """Parse `--url`. The scheme is optional, and a trailing `/v1` or API route is dropped."""
    text = re.sub(r"/v1((/chat)?/completions)?$", "", text.strip().rstrip("/"))
    try:
        url = URL(text if "://" in text else f"http://{text}")
        host = (url.host or "").encode("idna")  # The resolver would raise on an empty label.
    except ValueError as error:
        raise SettingsError(f"--url is not valid: {one_line(error)}") from error
    if url.scheme not in ("http", "https") or not host or url.query_string or url.fragment:
        raise SettingsError("--url must look like http://127.0.0.1:8000")
    return url


def check_plot(path: Path) -> None:
    """Refuse a `--plot` path that cannot be written, before a long run is wasted on it."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise SettingsError(f"--plot must end in {' or '.join(PLOT_SUFFIXES)}")
    check_folder_exists(path)


def check_folder_exists(output: Path) -> None:
    if not output.parent.is_dir():
        raise SettingsError(f"cannot write {output}: there is no folder {output.parent}")
