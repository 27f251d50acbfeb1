"""Runs an async service on an event loop in its own thread, for synchronous callers."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

Service = TypeVar("Service")
Result = TypeVar("Result")


class BackgroundLoop(Generic[Service]):
    def __init__(self, serving: AbstractAsyncContextManager[Service]) -> None:
        """Enters `serving` on the new loop and waits for that. Raises the error if it fails."""
        started = Future[Service]()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[serving, started], daemon=True)
        self._thread.start()
        self.service = started.result()

    def submit(self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Runs a coroutine on the loop. Cancelling the future cancels the coroutine."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            if threading.current_thread() is not self._thread:  # A finalizer can run there.
                self._thread.join()

    def _run(self, serving: AbstractAsyncContextManager[Service], started: Future[Service]) -> None:
        async def serve() -> None:
            async with serving as service:
                started.set_result(service)
                await self._stop.wait()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            try:
                runner.run(serve())
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)
