"""One supervised service: starting it, restarting it, and making sure that it ends."""

import asyncio
import codecs
import json
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from baton import lifeline
from baton.flags import to_flags, to_secret_variables
from baton.runtime.errors import SetupError
from baton.runtime.settings import Settings

log = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 30.0


class Child:
    def __init__(self, command: str, settings: Settings) -> None:
        self.command = command
        self.progress = 0.0  # Of its start-up, from 0 to 1.
        self.ready = asyncio.Event()
        self._settings = settings
        self._held_output: list[str] | None = []
        self._running: asyncio.subprocess.Process | None = None
        self._is_retired = False

    def release_output(self) -> None:
        """Until this, its log is held back, so that a failure to start is one clear line."""
        held, self._held_output = self._held_output, None
        self._show("".join(held or ()))

    async def retire(self) -> None:
        """Let it drain, and never start it again."""
        self._is_retired = True
        if process := self._running:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    async def supervise(self) -> None:
        """Raises `SetupError` if the first start fails. After that it restarts, with back-off."""
        pause_s = _FIRST_PAUSE_S
        while not self._is_retired:
            started = time.monotonic()
            problem = await self._run_once()
            if self._is_retired:
                return
            if not self.ready.is_set():
                raise SetupError(problem)
            has_drained = self._running is not None and self._running.returncode == 0
            if has_drained or time.monotonic() - started > 2 * _LONGEST_PAUSE_S:
                pause_s = _FIRST_PAUSE_S
            level = logging.INFO if has_drained else logging.WARNING
            log.log(level, "%s; starting it again in %g s", problem, pause_s)
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _run_once(self) -> str:
        """Returns why it ended."""
        failure, name = None, ""
        ours, theirs = socket.socketpair()
        lines, writer = await asyncio.open_unix_connection(sock=ours)
        with closing(writer):
            async with self._process(theirs) as process:
                self._running = process
                async for line in lines:
                    news = json.loads(line)
                    self.progress = news.get("progress", 1.0)
                    failure = news.get("failure")
                    if role := news.get("role"):  # Its successor must fill the same place.
                        self.command = f"{role}-worker"
                        name = f" {news['id']}"
                    if news.get("ready"):
                        self.ready.set()
                status = await process.wait()
        if failure is None:
            self.release_output()  # It crashed, and its log is all there is to go on.
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return failure or f"the {self.command}{name} with pid {process.pid} {how}"

    @asynccontextmanager
    async def _process(self, its_end: socket.socket) -> AsyncIterator[asyncio.subprocess.Process]:
        secrets = to_secret_variables(self.command, self._settings)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("BATON_")}
        with its_end:
            process = await asyncio.create_subprocess_exec(
                # With -P, a folder in the working directory cannot pass for a package.
                *(sys.executable, "-P", "-m", "baton", self.command),
                *to_flags(self.command, self._settings),
                env=inherited | secrets | {lifeline.VARIABLE: str(its_end.fileno())},
                pass_fds=[its_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C reaches the supervisor alone.
            )
        assert process.stdout is not None
        async with asyncio.TaskGroup() as group:
            group.create_task(self._relay(process.stdout))
            try:
                yield process
            finally:
                await _stop(process)

    async def _relay(self, output: asyncio.StreamReader) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while chunk := await output.read(1 << 16):
            self._show(decoder.decode(chunk))

    def _show(self, text: str) -> None:
        if self._held_output is not None:
            self._held_output.append(text)
        else:
            with suppress(OSError):  # A closed terminal must not take the cluster with it.
                print(text, end="", file=sys.stderr, flush=True)


async def _stop(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.send_signal(lifeline.STOP_SIGNAL)
        try:
            await asyncio.wait_for(process.wait(), lifeline.GRACE_S)
        except TimeoutError:
            process.kill()
            await process.wait()
