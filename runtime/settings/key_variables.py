"""The variables with which people lock vLLM's and llama.cpp's servers. They lock Baton's too."""

from collections.abc import Collection, Mapping
from pathlib import Path

from baton.runtime.errors import SettingsError
from baton.runtime.text_encoding import read_text

_ONE_KEY, _KEY_LIST, _KEY_FILE = "VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"
TLS_VARIABLES = {"ssl_certfile": "LLAMA_ARG_SSL_CERT_FILE", "ssl_keyfile": "LLAMA_ARG_SSL_KEY_FILE"}
LOCKING_VARIABLES = _ONE_KEY, _KEY_LIST, _KEY_FILE, *TLS_VARIABLES.values()


def api_keys_in(environ: Mapping[str, str]) -> dict[str, list[str]]:
    """By variable, each read as its own server reads it."""
    keys = {}
    if text := environ.get(_ONE_KEY):
        keys[_ONE_KEY] = [_whole(text, _ONE_KEY)]
    if text := environ.get(_KEY_LIST):
        keys[_KEY_LIST] = text.split(",")
    if text := environ.get(_KEY_FILE):
        try:
            lines = [line.strip() for line in read_text(Path(text), SettingsError).split("\n")]
        except SettingsError as error:
            raise SettingsError(f"{_KEY_FILE}: {error}") from error
        keys[_KEY_FILE] = [
            _whole(line, f"{_KEY_FILE}: {text}, line {number},")
            for number, line in enumerate(lines, start=1)
            if not line.startswith("#")
        ]
    keys = {name: [key.strip() for key in found if key.strip()] for name, found in keys.items()}
    for name in (name for name, found in keys.items() if not found):
        raise SettingsError(f"{name} holds no key; give one, or unset it to serve without")
    return keys


def holders_of(keys: Collection[str], environ: Mapping[str, str]) -> list[str]:
    """For the log, since such a variable may have been set for another program."""
    texts = {name: environ.get(name, "") for name in (_ONE_KEY, _KEY_LIST)}
    return [name for name, text in texts.items() if text.partition(",")[0].strip() in keys]


def _whole(key: str, origin: str) -> str:
    if "," in key:
        raise SettingsError(
            f"{origin} has a key with a comma, which Baton would take for two; choose another key"
        )
    return key
