"""A service on an event loop of its own, for callers that block or already have a loop."""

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
        """Returns once the service is up, and raises what stopped it from starting."""
        started = Future[Service]()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=[serving, started], daemon=True)
        self._thread.start()
        self.service = started.result()

    def submit(self, job: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Cancelling the future cancels the job."""
        return asyncio.run_coroutine_threadsafe(job, self._loop)

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            if threading.current_thread() is not self._thread:  # A finalizer may run anywhere.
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
