"""The embed worker's engine: it batches the inputs of all requests, and runs the encoder."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn, Protocol

import numpy as np

from baton.engine.change_notifier import ChangeNotifier
from baton.engine.step_thread import StepRunner, StepThread
from baton.runtime.blocks import BlockHash
from baton.runtime.cards import ModelCard
from baton.runtime.embeddings import EncoderInput, Vectors
from baton.runtime.errors import EngineError, RequestError, one_line
from baton.runtime.events.reports import WorkerLoad
from baton.runtime.timing import Timing

log = logging.getLogger(__name__)

_REPORT_GAP_S = 0.1  # This load is only displayed, and no router depends on it.
_MIN_MULTIPLIES_PER_MS = 2e6  # A layer counts as stuck only if it is far slower than this.


class Encoder(StepRunner[Sequence[EncoderInput], Vectors], Protocol):
    """A model whose `run` gives a row for each input, and keeps nothing from step to step."""

    step_tokens: int  # A step has at most this many tokens, unless it is a single input.

    def layer_multiplies(self, lengths: Sequence[int]) -> int:
        """A bound on the work between two rises of `progress`, for inputs of these lengths."""


@dataclass(eq=False, slots=True)
class PendingInputs:
    """A request's inputs, and the indices of those that no step has taken yet."""

    inputs: Sequence[EncoderInput]
    remaining: list[int] = field(init=False)  # From the longest to the shortest.

    def __post_init__(self) -> None:
        self.remaining = sorted(range(len(self.inputs)), key=lambda i: -len(self.inputs[i].tokens))


class Batcher:
    """Takes inputs from requests round-robin, so that a large one never blocks a small one."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._queue: deque[PendingInputs] = deque()

    def __bool__(self) -> bool:
        return bool(self._queue)

    def add(self, pending: PendingInputs) -> None:
        self._queue.append(pending)

    def remove(self, pending: PendingInputs) -> None:
        if pending.remaining:
            self._queue.remove(pending)

    def take(self) -> list[tuple[PendingInputs, int]]:
        """The next step's inputs, shortest first. An input larger than the budget runs alone."""
        taken: list[tuple[PendingInputs, int]] = []
        budget = self._step_tokens
        while self._queue:
            pending = self._queue[0]
            budget -= len(pending.inputs[pending.remaining[-1]].tokens)
            if budget < 0 and taken:
                break
            taken.append((self._queue.popleft(), pending.remaining.pop()))
            if pending.remaining:
                self._queue.append(pending)
        return sorted(taken, key=lambda each: len(each[0].inputs[each[1]].tokens))


@dataclass(slots=True)
class _Result:
    vectors: Vectors
    done: asyncio.Future[None]
    num_filled: int = 0


class EncoderEngine:
    def __init__(self, model: Encoder, card: ModelCard) -> None:
        assert card.encoder
        self.step_thread, self._model, self._card = StepThread(model), model, card
        self._dimensions, self._batcher = card.encoder.dimensions, Batcher(model.step_tokens)
        self._results: dict[PendingInputs, _Result] = {}
        self._running: set[PendingInputs] = set()
        self._num_steps = 0
        self._has_work, self.notifier = asyncio.Event(), ChangeNotifier(_REPORT_GAP_S)

    async def encode(self, inputs: Sequence[EncoderInput]) -> Vectors:
        """Return a row for each input. Cancelling drops the inputs that have not started."""
        self._check(inputs)
        pending, done = PendingInputs(inputs), asyncio.get_running_loop().create_future()
        vectors = np.empty((len(inputs), self._dimensions), np.float32)
        self._results[pending] = _Result(vectors, done)
        self._batcher.add(pending)
        self._has_work.set()
        self.notifier.note_change()
        try:
            await done
        finally:
            self._batcher.remove(pending)
            del self._results[pending]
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
        inputs = [pending.inputs[index] for pending, index in taken]
        self._running = {pending for pending, _ in taken}
        rows: Vectors | None = None
        try:
            rows = await self.step_thread.run(inputs, self._layer_ms(inputs))
        except Exception as error:  # For example a MemoryError. Later steps may still succeed.
            log.exception("a step failed")
            problem = one_line(error)
        self._running, self._num_steps = set(), self._num_steps + 1
        self.notifier.note_change()
        for row, (pending, index) in enumerate(taken):
            if not (result := self._results.get(pending)) or result.done.done():
                continue
            if rows is None:
                result.done.set_exception(EngineError(problem))
                continue
            result.vectors[index] = rows[row]
            result.num_filled += 1
            if result.num_filled == len(pending.inputs):
                result.done.set_result(None)

    def _layer_ms(self, inputs: Sequence[EncoderInput]) -> float:
        lengths = [len(each.tokens) for each in inputs]
        return self._model.layer_multiplies(lengths) / _MIN_MULTIPLIES_PER_MS

    def _check(self, inputs: Sequence[EncoderInput]) -> None:
        """Refuse a bad input here, where it cannot fail a step that other requests share."""
        limit, vocab_size = self._card.max_model_len, self._card.vocab_size
        if not inputs or not all(0 < len(each.tokens) <= limit for each in inputs):
            raise RequestError(f"there must be inputs, each of 1 to {limit} tokens")
        if np.concatenate([each.tokens for each in inputs]).max() >= vocab_size:
            raise RequestError(f"this model's token ids are 0 to {vocab_size - 1}")

    def load(self) -> WorkerLoad:
        running = len(self._running & self._results.keys())
        return WorkerLoad(running, len(self._results) - running, steps=self._num_steps)

    # The rest of `EngineStats` is empty, because no KV outlives a step.

    def timing(self) -> Timing:
        return Timing(0, 0, 0, 0, 0, 0, self._model.step_tokens)

    def cached_hashes(self) -> list[BlockHash]:
        return []

    def take_cache_changes(self) -> tuple[list[BlockHash], list[BlockHash]]:
        return [], []
