"""The input and output of a batch: JSON Lines in the format of OpenAI's Batch API."""

import codecs
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any, Self

from pydantic_core import from_json

from baton.runtime.errors import SettingsError
from baton.runtime.host.private_files import private_opener
from baton.runtime.text_encoding import decode_text, is_utf16

Json = dict[str, Any]
ModelName = str | None  # None: the only one that the server has.

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
_PREFIX = "batch_req_"
_VERSION = 1  # Of results, and of how their ids are made.


@dataclass(frozen=True, slots=True)
class Line:
    id: str  # From its content and the flags, so that a result is known wherever it is moved.
    number: int
    custom_id: Any
    route: str = ""
    body: Json | None = None
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class Origin:
    """What gave a result. In a file, all of one model's results have the same."""

    url: str | None  # None: a model that `baton run` loaded.
    model_version: str | None  # None: the server does not say.

    def __str__(self) -> str:
        model = f"version {self.model_version}" if self.model_version else "a model"
        return f"{model} at {self.url}" if self.url else f"{model} loaded here"

    def to_fields(self) -> Json:
        return {"origin": asdict(self)}

    @classmethod
    def of(cls, record: Json) -> Self | None:
        if not isinstance(fields := record.get("origin"), dict):
            return None
        url, version = fields.get("url"), fields.get("model_version")
        return cls(str(url) if url else None, str(version) if version else None)


def read_lines(content: bytes, name: str, flags: Json) -> list[Line]:
    """Blank lines are skipped. One that is no request has a `problem`.

    `flags` are all that shapes a result besides its line.
    """
    salt = json.dumps(flags, sort_keys=True).encode()
    lines, seen, repeats = [], set[str](), dict[bytes, int]()
    for number, raw in enumerate(_as_utf8(content, name).splitlines(), 1):
        if raw := raw.removeprefix(codecs.BOM_UTF8).strip():  # Files may have been joined.
            repeats[raw] = repeats.get(raw, 0) + 1
            digest = blake2b(b"%s %d %s" % (salt, repeats[raw], raw), digest_size=12)
            id_ = _PREFIX + digest.hexdigest()
            lines.append(_read_line(raw, id_, number, seen))
    return lines


def _as_utf8(content: bytes, name: str) -> bytes:
    """A stray byte in UTF-8 spoils only its own line, so that is left to be found there."""
    if is_utf16(content) or b"\0" in content[:64]:
        return decode_text(content, name, SettingsError).encode()
    return content


def _read_line(raw: bytes, id_: str, number: int, seen: set[str]) -> Line:
    try:
        raw.decode()
        fields = from_json(raw, allow_inf_nan=False)
    except UnicodeDecodeError:
        return Line(id_, number, None, problem="it is not UTF-8")
    except ValueError as error:
        return Line(id_, number, None, problem=f"it is not JSON on one line ({error})")
    if not isinstance(fields, dict):
        return Line(id_, number, None, problem="it is not a JSON object")
    custom_id, body, route = fields.get("custom_id"), fields.get("body"), fields.get("url")
    problem = None
    if type(custom_id) not in (str, int):
        custom_id, problem = None, "it needs a custom_id, as text or a whole number"
    elif str(custom_id) in seen:
        problem = "an earlier line has the same custom_id"
    elif route not in ROUTES or fields.get("method") not in (None, "POST"):
        problem = f"its method must be POST, and its url one of {', '.join(ROUTES)}"
    elif not isinstance(body, dict):
        problem = "its body must be an object"
    elif not _is_finite(body):
        problem = "its body has a number that is too large"
    seen.add(str(custom_id))
    return Line(id_, number, custom_id, str(route), body, problem)


def _is_finite(body: Json) -> bool:
    """1e999 is JSON, but is read as infinity, which is not."""
    try:
        json.dumps(body, allow_nan=False)
    except ValueError:
        return False
    return True


def model_name(body: Json | None) -> ModelName:
    return name if body and isinstance(name := body.get("model"), str) else None


def result(line: Line, status: int, request_id: str | None, body: Any) -> Json:
    response = {"status_code": status, "request_id": request_id, "body": body}
    return _record(line, response, None)


def failure(line: Line, code: str, message: str) -> Json:
    error = {"code": code, "message": f"line {line.number}: {message}"}
    return _record(line, None, error)


def _record(line: Line, response: Json | None, error: Json | None) -> Json:
    outcome = {"response": response, "error": error, "version": _VERSION}
    return {"id": line.id, "custom_id": line.custom_id} | outcome


def to_line(record: Json) -> str:
    return json.dumps(record) + "\n"  # In ASCII, since some readers split lines at U+2028 too.


def read_successes(output: Path, lines: list[Line]) -> dict[str, Json]:
    """The records of the lines that have succeeded, by id.

    Raises `SettingsError` rather than drop a success that is not this input's, or another's file.
    """
    ids, kept = {line.id for line in lines}, dict[str, Json]()
    for record in _earlier_records(output):
        if not record.get("error"):
            if record["id"] not in ids:
                raise SettingsError(
                    f"{output} has a result for custom_id {record.get('custom_id')!r}, whose line "
                    "has changed or gone, or was run with another model or other flags; "
                    "give another --output, or remove that result"
                )
            kept[record["id"]] = record
    return kept


def resume(output: Path, lines: list[Line]) -> set[str]:
    """The ids of the lines that have succeeded. Other records of an earlier run are taken out."""
    kept = read_successes(output, lines)
    target = output.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    with open(draft, "w", opener=private_opener) as file:
        file.writelines(map(to_line, kept.values()))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(target)
    return set(kept)


def _earlier_records(output: Path) -> Iterator[Json]:
    start = to_line({"id": _PREFIX}).encode()[:-3]
    for raw in _as_utf8(output.read_bytes(), str(output)).splitlines(keepends=True):
        if not (text := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        try:
            record = json.loads(text)
        except ValueError:
            if not raw.endswith(b"\n") and start.startswith(text[: len(start)]):
                return  # The run was killed as it wrote this.
            record = None
        if not (isinstance(record, dict) and str(record.get("id")).startswith(_PREFIX)):
            raise SettingsError(
                f"{output} holds something other than results; give another --output"
            )
        if (version := record.get("version")) != _VERSION:
            raise SettingsError(
                f"{output} has format version {version!r:.20}, and this release reads {_VERSION}; "
                "upgrade Baton, or give another --output"
            )
        yield record
