"""Logs to standard error, one line per record, with the current request id and trace id."""

import json
import logging
from datetime import UTC, datetime

from baton.runtime.telemetry import tracing

_CONTROL_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}
_CHATTY_LIBRARIES = (
    "opentelemetry.exporter",
    "opentelemetry.sdk._shared_internal",
    "opentelemetry.trace",  # It logs each malformed header, which any client can send.
)


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={value}" for name, value in _ids().items())
        # Messages can quote users' text, which must not fake a log line or control the terminal.
        return printable(super().formatMessage(record) + ids)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
            **_ids(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def printable(text: str) -> str:
    return text.translate(_CONTROL_ESCAPES)


def configure_logging(service: str, level: str, form: str = "text") -> None:
    """In the JSON format, each entry of a record's `extra={"fields": {...}}` becomes a key."""
    text = _TextFormatter(f"%(asctime)s %(levelname)-7s {service}: %(message)s", "%H:%M:%S")
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service) if form == "json" else text)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("baton").setLevel(level.upper())
    logging.getLogger("opentelemetry.util.re").disabled = True  # It quotes secret headers.
    for name in _CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(logging.WARNING if level == "debug" else logging.CRITICAL)


def _ids() -> dict[str, str]:
    scope = tracing.current()
    ids = {"request_id": scope.request_id, "trace_id": scope.trace_id}
    return {name: value for name, value in ids.items() if value}
