"""Listening to vLLM's KV events over ZeroMQ, and asking again for those that were missed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import zmq
import zmq.asyncio

from baton.runtime.errors import SettingsError
from baton.runtime.settings.kv_cache import KvEventsConfig
from baton.worker.adapters.cache_mirror import CacheMirror

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 5.0


class KvEvents:
    def __init__(
        self, source: KvEventsConfig, mirror: CacheMirror, on_change: Callable[[], None]
    ) -> None:
        self._source, self._mirror, self._on_change = source, mirror, on_change
        self._next = 0

    async def follow(self) -> NoReturn:
        with _connected(zmq.SUB, self._source.endpoint or "") as socket:
            socket.subscribe(self._source.topic)
            await self._catch_up()
            while True:
                number, payload = _batch(await socket.recv_multipart())
                if number > self._next:
                    await self._catch_up()
                self._take(number, payload)
                await asyncio.sleep(0)  # A message that is waiting comes without one.

    async def _catch_up(self) -> None:
        with suppress(TimeoutError):  # The gap is then dealt with as any other.
            async for number, payload in self._replay():
                self._take(number, payload)
                await asyncio.sleep(0)

    async def _replay(self) -> AsyncIterator[tuple[int, bytes]]:
        if not self._source.replay_endpoint:
            return
        # A new socket each time, so that the rest of an answer that was given up is never read.
        with _connected(zmq.DEALER, self._source.replay_endpoint) as socket:
            await socket.send_multipart([b"", self._next.to_bytes(8, "big")])
            while True:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    number, payload = _batch(await socket.recv_multipart())
                if number < 0:
                    return
                yield number, payload

    def _take(self, number: int, payload: bytes) -> None:
        if number < self._next:
            return
        if number > self._next > 0:
            log.warning("KV events %d to %d are lost; forgetting the cache", self._next, number - 1)
            self._mirror.clear()
        self._next = number + 1
        try:
            self._mirror.apply(payload)
        except ValueError as error:
            log.warning("a KV event cannot be read (%.200s); forgetting the cache", error)
            self._mirror.clear()
        self._on_change()


def _batch(frames: list[bytes]) -> tuple[int, bytes]:
    """What comes before the last two frames differs among releases. A replay ends with -1."""
    if len(frames) < 2 or len(frames[-2]) != 8:
        return -1, b""
    return int.from_bytes(frames[-2], "big", signed=True), frames[-1]


@contextmanager
def _connected(kind: int, endpoint: str) -> Iterator[zmq.asyncio.Socket]:
    with zmq.asyncio.Context.instance().socket(kind) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.IPV6, "[" in endpoint)
        try:
            socket.connect(endpoint)
        except zmq.ZMQError as error:
            problem = f"--kv-events-config has {endpoint}, which is no ZeroMQ endpoint"
            raise SettingsError(f"{problem} ({error.strerror})") from error
        yield socket
