"""A child's end of the socket to `baton serve`.

News of its start and its role goes up it, a JSON object a line. When it closes, the supervisor is
gone, however it died, and the child follows.
"""

import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Self

VARIABLE = "_BATON_LIFELINE"
# SIGTERM would begin a drain, and SIGINT may be ignored. This also ends one that is still loading.
STOP_SIGNAL = signal.SIGUSR1
GRACE_S = 3.0  # From that to SIGKILL.
_PR_SET_PDEATHSIG = 1


class Lifeline:
    """Without a supervisor, reports go nowhere."""

    def __init__(self, connection: socket.socket | None) -> None:
        self._connection = connection

    @classmethod
    def inherit(cls) -> Self:
        if (descriptor := os.environ.pop(VARIABLE, None)) is None:
            return cls(None)
        connection = socket.socket(fileno=int(descriptor))
        wake_when_orphaned()
        threading.Thread(target=_die_with, args=[connection], daemon=True).start()
        return cls(connection)

    def report_progress(self, fraction: float) -> None:
        self._send(progress=fraction)

    def report_ready(self) -> None:
        self._send(ready=True)

    def report_role(self, worker_id: str, role: str) -> None:
        self._send(id=worker_id, role=role)

    def report_failure(self, message: str) -> bool:
        """True if a supervisor has taken the message, and will print it."""
        return self._send(failure=message)

    def _send(self, **news: object) -> bool:
        if self._connection:
            with suppress(OSError):
                self._connection.sendall(json.dumps(news).encode() + b"\n")
                return True
        return False


def wake_when_orphaned() -> None:
    """A child that is stopped must wake, to see that its parent has gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def _die_with(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), STOP_SIGNAL)
    time.sleep(GRACE_S)
    os.kill(os.getpid(), signal.SIGKILL)
