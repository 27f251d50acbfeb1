"""An encoder as a service to one event loop: batches in, vectors out."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from baton.engine.change_notifier import ChangeNotifier
from baton.engine.models.encoder import EncoderSpec
from baton.engine.step_thread import StepRunner, StepThread
from baton.runtime.blocks import BlockHash
from baton.runtime.embeddings import EncoderInput, Vectors
from baton.runtime.errors import EngineError, RequestError, one_line
from baton.runtime.events.reports import WorkerLoad
from baton.runtime.timing import Timing
from baton.task_worker.encoders.batcher import Batcher, PendingInputs

log = logging.getLogger(__name__)

STEP_TOKENS = 1024  # Enough for efficient products, and few enough to stay in the cache.
_REPORT_GAP_S = 0.1  # No router plans by this load. It is only shown.
_SLOWEST_PRODUCTS_PER_MS = 2e6  # A layer is taken for stuck only well below this rate.


@dataclass(slots=True)
class _Result:
    vectors: Vectors
    done: asyncio.Future[None]
    num_filled: int = 0


class EncoderEngine:
    def __init__(
        self, model: StepRunner[Sequence[EncoderInput], Vectors], recipe: EncoderSpec
    ) -> None:
        self.step_thread, self._recipe = StepThread(model), recipe
        self._batcher = Batcher(STEP_TOKENS)
        self._results: dict[PendingInputs, _Result] = {}
        self._running: set[PendingInputs] = set()
        self._num_steps = 0
        self._has_work, self.notifier = asyncio.Event(), ChangeNotifier(_REPORT_GAP_S)

    async def encode(self, inputs: Sequence[EncoderInput]) -> Vectors:
        """A row for each input. Cancelling this drops those that have not begun."""
        self._check(inputs)
        ticket, done = PendingInputs(inputs), asyncio.get_running_loop().create_future()
        vectors = np.empty((len(inputs), self._recipe.card.dimensions), np.float32)
        self._results[ticket] = _Result(vectors, done)
        self._batcher.add(ticket)
        self._has_work.set()
        self.notifier.note_change()
        try:
            await done
        finally:
            self._batcher.remove(ticket)
            del self._results[ticket]
            self.notifier.note_change()
        if not np.isfinite(vectors).all():
            raise EngineError("the model's output is not finite; check its weights")
        return vectors

    async def run(self) -> NoReturn:
        try:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                while self._batcher:
                    await self._step(self._batcher.take())
        finally:
            self.step_thread.close()

    async def _step(self, taken: Sequence[tuple[PendingInputs, int]]) -> None:
        inputs = [ticket.inputs[index] for ticket, index in taken]
        self._running = {ticket for ticket, _ in taken}
        rows: Vectors | None = None
        try:
            rows = await self.step_thread.run(inputs, self._layer_ms(inputs))
        except Exception as error:  # Such as a lack of memory. Later steps may well succeed.
            log.exception("a step failed")
            problem = one_line(error)
        self._running, self._num_steps = set(), self._num_steps + 1
        self.notifier.note_change()
        for place, (ticket, index) in enumerate(taken):
            if not (result := self._results.get(ticket)) or result.done.done():
                continue
            if rows is None:
                result.done.set_exception(EngineError(problem))
                continue
            result.vectors[index] = rows[place]
            result.num_filled += 1
            if result.num_filled == len(ticket.inputs):
                result.done.set_result(None)

    def _layer_ms(self, inputs: Sequence[EncoderInput]) -> float:
        shape, lengths = self._recipe.shape, [len(each.tokens) for each in inputs]
        products = sum(n * (shape.layer_weights + 2 * n * shape.hidden_size) for n in lengths)
        return products / _SLOWEST_PRODUCTS_PER_MS

    def _check(self, inputs: Sequence[EncoderInput]) -> None:
        """A bad input would fail the whole step, and so other requests too."""
        limit, vocab_size = self._recipe.max_tokens, self._recipe.shape.vocab_size
        if not inputs or not all(0 < len(each.tokens) <= limit for each in inputs):
            raise RequestError(f"there must be inputs, each of 1 to {limit} tokens")
        if np.concatenate([each.tokens for each in inputs]).max() >= vocab_size:
            raise RequestError(f"this model's token ids are 0 to {vocab_size - 1}")

    def load(self) -> WorkerLoad:
        running = len(self._running & self._results.keys())
        return WorkerLoad(running, len(self._results) - running, steps=self._num_steps)

    # What a router would plan by. An encoder keeps no KV.

    def timing(self) -> Timing:
        return Timing(0, 0, 0, 0, 0, 0, STEP_TOKENS)

    def cached_hashes(self) -> list[BlockHash]:
        return []

    def take_cache_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        return [], []
