"""A child's end of the socket to `baton serve`.

News of its start and its status goes up it, a JSON object a line, and an empty one is a heartbeat.
When it closes, the supervisor is gone, however it died, and the child follows.
"""

import asyncio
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

from baton.runtime.cards import Status

VARIABLE = "_BATON_LIFELINE"
LISTENER_VARIABLE = "_BATON_LISTENER"
# SIGTERM would begin a drain, and SIGINT may be ignored. This also ends one that is still loading.
STOP_SIGNAL = signal.SIGUSR1
GRACE_S = 3.0  # From that to SIGKILL.
_HEARTBEAT_S = 0.4  # More often than the supervisor looks.
_PR_SET_PDEATHSIG = 1


class SupervisorChannel:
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

    def report_status(self, worker_id: str, status: Status) -> None:
        self._send(id=worker_id, role=status.role, state=status.state)

    def report_draining(self) -> None:
        self._send(draining=True)

    async def send_heartbeats(self) -> None:
        """From the event loop, since a thread's would go on while the loop hangs."""
        while self._connection:
            with suppress(OSError):  # The socket fills up while the supervisor is suspended.
                self._connection.send(b"{}\n", socket.MSG_DONTWAIT)
            await asyncio.sleep(_HEARTBEAT_S)

    def report_failure(self, message: str) -> bool:
        """True if a supervisor has taken the message, and will print it."""
        return self._send(failure=message)

    def _send(self, **news: object) -> bool:
        if self._connection:
            with suppress(OSError):
                self._connection.sendall(json.dumps(news).encode() + b"\n")
                return True
        return False


def inherit_listener() -> socket.socket | None:
    """The API's port. The supervisor keeps it open, so clients queue while a frontend restarts."""
    if (descriptor := os.environ.pop(LISTENER_VARIABLE, None)) is None:
        return None
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    return listener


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
