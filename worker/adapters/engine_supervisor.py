"""Waiting for a server to be healthy, and starting it if that falls to the worker."""

import asyncio
import logging
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Protocol

from baton.runtime.errors import EngineError, SettingsError, SetupError, Unavailable
from baton.runtime.host.private_files import socket_folder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.settings.key_variables import KEY_VARIABLES
from baton.worker.adapters.dialect import Expected
from baton.worker.adapters.server import UNIX_URL, Loading, Server

log = logging.getLogger(__name__)

_POLL_S = 0.1
_RECOVERY_S = 10.0  # Its streams wait for --failover-timeout, and its replacement must load.
_LAST_LINES = 4


class EngineSupervisor(Protocol):
    async def await_health(self, server: Server) -> None:
        """Raises `SetupError` if it does not come. It may be called again."""


@contextmanager
def keeping(
    settings: KvWorkerSettings, expected: Expected
) -> Iterator[tuple[EngineSupervisor, KvWorkerSettings]]:
    """With settings that name the server's URL."""
    if settings.engine_url:
        yield _Adopted(settings.engine_timeout), settings
        return
    command = parse_command(settings.engine_command or "")
    model = _model_for(settings.engine, command, expected)
    command = [word.replace("{model}", model).replace("{worker}", "0") for word in command]
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("BATON_", "_BATON_"))}
    variables = {k: v for k, v in variables.items() if k not in KEY_VARIABLES}  # The API's.
    with socket_folder() as folder:
        events, flags = settings.kv_events_config, {word.partition("=")[0] for word in command}
        # Every user could reach a port, and vLLM's key leaves several of its routes open.
        socket_file = Path(folder, "server.sock")  # llama-server knows one by this ending.
        command += ["--host" if settings.engine == "llamacpp" else "--uds", str(socket_file)]
        if settings.engine == "llamacpp":
            command += ["--metrics"] * ("--metrics" not in flags)
        else:
            variables.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(_free_port()))
            if events.enable_kv_cache_events and "--kv-events-config" not in flags:
                places = {key: f"ipc://{folder}/{key}" for key in ("endpoint", "replay_endpoint")}
                events = events.model_copy(update=places)
                command += ["--kv-events-config", events.model_dump_json()]
        found = {"engine_url": f"{UNIX_URL}{socket_file}", "kv_events_config": events}
        with closing(_Supervised(command, variables, socket_file)) as keeper:
            yield keeper, settings.model_copy(update=found)


def _model_for(engine: str, command: list[str], expected: Expected) -> str:
    if isinstance(expected.files, GgufModel):
        return str(expected.files.path)
    if engine == "llamacpp" and {("-m", "{model}"), ("--model", "{model}")} & {*pairwise(command)}:
        raise SettingsError(
            f"llama-server reads only GGUF, and {expected.source} is not that; "
            "give a .gguf file or a repo:quant as the model"
        )
    return expected.source


class _Adopted:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    async def await_health(self, server: Server) -> None:
        deadline, has_told = time.monotonic() + self._timeout_s, False
        while problem := await _trouble(server):
            if isinstance(problem, Loading):
                if not has_told:
                    log.info("waiting for %s: %s", server.url, problem)
                has_told = True
            elif isinstance(problem, EngineError) or time.monotonic() > deadline:
                raise SettingsError(
                    f"there is no healthy server at --engine-url {server.url} ({problem}); "
                    "start it, or raise --engine-timeout"
                )
            await asyncio.sleep(_POLL_S)


class _Supervised:
    def __init__(self, command: list[str], variables: dict[str, str], socket_file: Path) -> None:
        self._command, self._variables, self._socket_file = command, variables, socket_file
        self._process: subprocess.Popen[bytes] | None = None
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)

    async def await_health(self, server: Server) -> None:
        """A model may take any time to load, but a server that has served must soon recover."""
        deadline = time.monotonic() + _RECOVERY_S
        while self._process and self._process.poll() is None:
            if not (problem := await _trouble(server)):
                return
            if time.monotonic() > deadline:
                group = self._process.pid
                log.warning("the server in process group %d is replaced: %s", group, problem)
                break
            await asyncio.sleep(_POLL_S)
        await asyncio.to_thread(self.close)
        process, relay = self._start()
        while await _trouble(server):
            if process.poll() is not None:
                await asyncio.to_thread(relay.join, 1)
                said = "; ".join(self._last_lines)
                raise SetupError(f"{Path(self._command[0]).name} ended before it served: {said}")
            await asyncio.sleep(_POLL_S)

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.stdin:
            process.stdin.close()
            process.wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], threading.Thread]:
        log.info("starting %s", self._command[0])
        self._last_lines.clear()
        self._socket_file.unlink(missing_ok=True)  # Neither server binds over an old one.
        self._process = process = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("parent_watchdog.py"), *self._command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables,
            start_new_session=True,
        )
        relay = threading.Thread(target=self._relay, args=[process.stdout], daemon=True)
        relay.start()
        return process, relay

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            for line in filter(None, (each.decode(errors="replace").strip() for each in output)):
                self._last_lines.append(line[:200])
                log.debug("engine: %s", line)


async def _trouble(server: Server) -> Exception | None:
    try:
        await server.check_health()
    except (Unavailable, EngineError) as error:
        return error
    except ValueError as error:  # It answered 400.
        return EngineError(str(error))
    return None


def parse_command(command: str) -> list[str]:
    """As a shell would split it, but nothing is expanded other than a leading ~."""
    try:
        words = [os.path.expanduser(word) for word in shlex.split(command)]  # noqa: PTH111
    except ValueError as error:
        raise SettingsError(f"--engine-command cannot be split into words: {error}") from None
    if not shutil.which(program := words[0] if words else ""):
        advice = "put env before it" if "=" in program else "give its path"
        raise SettingsError(
            f"--engine-command starts with {program!r}, which is no program here; {advice}"
        )
    if taken := {word.partition("=")[0] for word in words} & {"--host", "--port", "--uds"}:
        raise SettingsError(f"--engine-command has {min(taken)}; leave that to the worker")
    return words


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
