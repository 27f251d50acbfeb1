"""The queue of one request's outputs, between its worker's link and the task that replies."""

import asyncio
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from baton.runtime.errors import EngineError, RequestError, Unavailable
from baton.runtime.requests import Output

# This bounds the time that the event loop spends on a client that has fallen far behind.
_MAX_ITEMS_PER_READ = 128


class WorkerLost(Unavailable):
    """The worker died, froze or got stuck. Another worker can continue the request."""


class Moved(Unavailable):
    """The worker paused the request, and keeps its KV blocks until the stream is closed."""


class ProcessedOutput(Protocol):
    @property
    def finish_reason(self) -> str | None: ...


Item = TypeVar("Item", bound=ProcessedOutput)


class OutputStream(Generic[Item]):
    """An unbounded queue with one reader, so a slow client delays no other request.

    `process` runs on each output as it arrives, and not when it is read. Token latencies in the
    metrics therefore do not depend on how fast the client reads.
    """

    def __init__(self, num_tokens: int, process: Callable[[Output], Item]) -> None:
        self.num_tokens = num_tokens  # The most that the request can reach, with its input.
        self.is_acknowledged = False  # Whether the worker has confirmed that it got the request.
        self.has_ended = False
        self._process, self._loop = process, asyncio.get_running_loop()
        self._items: list[Item] = []
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None  # This is cheaper than an Event.

    def put(self, output: Output) -> None:
        if self.has_ended:  # After a stop string, the worker generates until it is cancelled.
            return
        if not (output.tokens or output.finish_reason or output.error is not None):
            self.is_acknowledged = True
            return
        try:
            if output.error is not None:
                kind = RequestError if output.is_refusal else EngineError
                raise kind(f"the worker could not finish this request: {output.error}")
            item = self._process(output)
        except Exception as error:  # It must fail this request only, and not the whole link.
            self.fail(error)
        else:
            self.has_ended = item.finish_reason is not None
            self._items.append(item)
            self._wake_reader()

    def fail(self, error: Exception) -> None:
        """End the stream. The reader gets the error after the items that are already queued."""
        if not self.has_ended:
            self.has_ended, self._error = True, error
            self._wake_reader()

    async def read(self) -> list[Item]:
        """Wait for at least one item, and return those that are ready."""
        if not (self._items or self._error):
            self._waiter = self._loop.create_future()
            await self._waiter
        if items := self._items[:_MAX_ITEMS_PER_READ]:
            del self._items[:_MAX_ITEMS_PER_READ]
            return items
        assert self._error
        raise self._error

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
