"""The variables that secure vLLM's and llama.cpp's servers, which secure Baton's API too.

This keeps someone who moves from those servers from ending up with an open API. If several of them
hold keys, all of the keys work. docs/reference/security.md says when they apply.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

from baton.runtime.errors import SettingsError

_ONE_KEY, _KEY_LIST, _KEY_FILE = "VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"
TLS_VARIABLES = {"ssl_certfile": "LLAMA_ARG_SSL_CERT_FILE", "ssl_keyfile": "LLAMA_ARG_SSL_KEY_FILE"}
KEY_VARIABLES = _ONE_KEY, _KEY_LIST, _KEY_FILE, *TLS_VARIABLES.values()


def api_keys_in(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """Reads each variable as its server does: one key, comma-separated keys, or a key per line."""
    keys = {}
    if text := environ.get(_ONE_KEY):
        keys[_ONE_KEY] = [_without_comma(text, _ONE_KEY)]
    if text := environ.get(_KEY_LIST):
        keys[_KEY_LIST] = text.split(",")
    if path := environ.get(_KEY_FILE):
        try:
            lines = Path(path).read_text("utf-8-sig").split("\n")
        except (OSError, UnicodeDecodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise SettingsError(f"{_KEY_FILE}: cannot read {path}: {reason}") from None
        keys[_KEY_FILE] = [
            _without_comma(line, f"{_KEY_FILE}: {path}, line {number},")
            for number, line in enumerate(lines, start=1)
            if not line.strip().startswith("#")
        ]
    keys = {name: [key.strip() for key in found if key.strip()] for name, found in keys.items()}
    for name in (name for name, found in keys.items() if not found):
        raise SettingsError(f"{name} holds no key; give one, or unset it to serve without a key")
    return keys


def variables_holding(keys: Collection[str], environ: Mapping[str, str]) -> list[str]:
    """Names the variables that supplied `keys`. They may have been set for another program."""
    texts = {name: environ.get(name, "") for name in (_ONE_KEY, _KEY_LIST)}
    return [name for name, text in texts.items() if text.partition(",")[0].strip() in keys]


def _without_comma(key: str, origin: str) -> str:
    if "," in key:
        raise SettingsError(
            f"{origin} has a key with a comma, which Baton would read as two; choose another key"
        )
    return key
