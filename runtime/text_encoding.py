"""Reading text files as editors and shells really save them."""

import codecs
from pathlib import Path

from baton.runtime.errors import SetupError


def read_text(path: Path, failure: type[SetupError]) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), failure)
    except OSError as error:
        raise failure(f"cannot read {path}: {error.strerror}") from error


def decode_text(raw: bytes, name: str, failure: type[SetupError]) -> str:
    """UTF-8, or UTF-16 with a byte-order mark, with any kind of line end."""
    if raw.startswith(b"\x1f\x8b"):
        raise failure(f"{name} is compressed; unpack it with gunzip")
    try:
        text = raw.decode("utf-16" if is_utf16(raw) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise failure(f"{name}, line {line}: this is not UTF-8; save it as UTF-8") from error
    if "\0" in text:
        raise failure(f"{name} holds NUL bytes; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_utf16(raw: bytes) -> bool:
    return raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
