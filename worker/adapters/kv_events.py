"""Subscribes to vLLM's KV events over ZeroMQ, and applies them to a `CacheMirror`.

Missed events are requested from vLLM's replay endpoint. If they are gone, the mirror is cleared,
because it could otherwise list blocks that vLLM has evicted.
"""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import zmq
import zmq.asyncio

from baton.runtime.errors import SettingsError
from baton.runtime.settings.kv_cache import KvEventsConfig
from baton.worker.adapters.cache_mirror import CacheMirror

log = logging.getLogger(__name__)

_REPLAY_TIMEOUT_S = 5.0


class KvEventSubscriber:
    def __init__(
        self, source: KvEventsConfig, mirror: CacheMirror, on_change: Callable[[], None]
    ) -> None:
        self._source, self._mirror, self._on_change = source, mirror, on_change
        self._next_number = 0

    async def follow(self) -> NoReturn:
        with _connected(zmq.SUB, self._source.endpoint or "") as socket:
            socket.subscribe(self._source.topic)
            await self._catch_up()
            while True:
                number, payload = _parse_frames(await socket.recv_multipart())
                if number > self._next_number:
                    await self._catch_up()
                self._apply(number, payload)
                await asyncio.sleep(0)  # `recv` does not yield while messages are waiting.

    async def _catch_up(self) -> None:
        """Replays missed events. If that times out, `_apply` handles the gap that remains."""
        if not self._source.replay_endpoint:
            return
        # Each replay gets a new socket, so that the rest of an abandoned one is never read.
        with suppress(TimeoutError), _connected(zmq.DEALER, self._source.replay_endpoint) as socket:
            await socket.send_multipart([b"", self._next_number.to_bytes(8, "big")])
            while True:
                async with asyncio.timeout(_REPLAY_TIMEOUT_S):
                    number, payload = _parse_frames(await socket.recv_multipart())
                if number < 0:
                    return
                self._apply(number, payload)
                await asyncio.sleep(0)

    def _apply(self, number: int, payload: bytes) -> None:
        if number < self._next_number:
            return
        if number > self._next_number > 0:
            lost = self._next_number, number - 1
            log.warning("KV events %d to %d are lost; clearing the cache mirror", *lost)
            self._mirror.clear()
        self._next_number = number + 1
        try:
            self._mirror.apply(payload)
        except ValueError as error:
            log.warning("a KV event cannot be read (%.200s); clearing the cache mirror", error)
            self._mirror.clear()
        self._on_change()


def _parse_frames(frames: list[bytes]) -> tuple[int, bytes]:
    """Returns a batch's number and payload. The number is -1 at the end of a replay.

    They are the last two frames. The frames before them differ between vLLM releases.
    """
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
            problem = f"--kv-events-config has {endpoint}, which is not a ZeroMQ endpoint"
            raise SettingsError(f"{problem} ({error.strerror})") from error
        yield socket
