import json
import subprocess
import sys

SCRIPT = r"""
import logging, sys
from baton.runtime.telemetry.logs import configure_logging
from baton.runtime.telemetry.tracing import Tracer
configure_logging("test", "info", sys.argv[1])
log = logging.getLogger("baton")
log.info("got %s", "é\nERROR \x1b[2J")
with Tracer().serving("work", "abc", {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}):
    log.info("inside")
if sys.argv[1] == "json":
    log.error("failed", exc_info=ValueError("two\nlines"))
"""


def logged(form):
    command = [sys.executable, "-P", "-c", SCRIPT, form]
    return subprocess.run(command, capture_output=True, text=True).stderr.splitlines()


def test_users_text_cannot_forge_a_line_or_drive_the_terminal():
    assert [line[9:] for line in logged("text")] == [
        "INFO    test: got é\\nERROR \\x1b[2J",
        f"INFO    test: inside request_id=abc trace_id={'1' * 32}",
    ]


def test_json_is_one_object_to_a_line():
    outside, inside, failure = map(json.loads, logged("json"))
    assert outside["message"] == "got é\nERROR \x1b[2J"
    assert "request_id" not in outside
    assert (inside["request_id"], inside["trace_id"]) == ("abc", "1" * 32)
    assert (failure["level"], failure["exception"]) == ("error", "ValueError: two\nlines")
