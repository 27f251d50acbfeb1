"""Values that commands take outside the settings."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

import httpx

from baton.runtime.errors import SettingsError, one_line

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def number(kind: type[float], least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least} to {most}")
        return value

    return parse


def parse_url(text: str) -> httpx.URL:
    """It takes a URL as people have it at hand: without the scheme, or as an API's base."""
    text = re.sub(r"/v1((/chat)?/completions)?$", "", text.strip().rstrip("/"))
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise SettingsError(f"--url is not valid: {one_line(error)}") from error
    is_http = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535
    if not is_http or url.query or url.fragment:
        raise SettingsError("--url must be like http://127.0.0.1:8000")
    return url


def check_plot(path: Path) -> None:
    """Before the work, which may take long."""
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise SettingsError(f"--plot must end in {' or '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise SettingsError(f"cannot write {path}: there is no folder {path.parent}")
