"""Running an embedding or rerank request on an embed worker.

Embed workers keep no KV cache, so the router is not involved. The whole request goes to the worker
with the fewest outstanding tokens from this frontend. If that worker dies or freezes, the request
starts again on another, within `--max-attempts` and `--failover-timeout`. A draining worker
finishes the requests that it has.

A new request gets a 429 if every worker already has `--max-queued` requests waiting (the value at
the frontend's start). A request of over 4,096 tokens also gets a 429 if it would take every worker
past 2,097,152 outstanding tokens.
"""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from baton.frontend.cluster.output_stream import OutputStream
from baton.frontend.cluster.versions import LinkedWorker
from baton.frontend.dispatch.failover import Attempt, RequestRunner
from baton.frontend.telemetry.monitor import RequestMonitor
from baton.frontend.text.encoder_inputs import MAX_TOKENS
from baton.runtime.cards import WorkerId
from baton.runtime.embeddings import EncoderInput, Vectors, vectors_from_wire
from baton.runtime.errors import Overloaded
from baton.runtime.requests import Output

_MAX_TOKENS_PER_WORKER = 2 * MAX_TOKENS
_SMALL_REQUEST_TOKENS = 4096  # Up to this size, that limit does not refuse a request.


class EmbeddingOutput(NamedTuple):
    vectors: Vectors
    finish_reason: str = "stop"


class EmbedWorkerLoads:
    """The requests and tokens that this frontend has sent to each worker and still waits for."""

    def __init__(self, max_queued: int) -> None:
        self._max_queued = max_queued
        self._requests, self._tokens = Counter[WorkerId](), Counter[WorkerId]()

    def with_room(self, workers: list[LinkedWorker], num_tokens: int) -> list[LinkedWorker]:
        """The workers that can admit a new request. Raises `Overloaded` if there are none."""
        workers = [each for each in workers if self._requests[each.card.id] <= self._max_queued]
        if not workers:
            raise Overloaded(f"every embed worker has {self._max_queued} waiting (--max-queued)", 1)
        if num_tokens > _SMALL_REQUEST_TOKENS:
            max_load = _MAX_TOKENS_PER_WORKER - num_tokens
            workers = [each for each in workers if self._tokens[each.card.id] <= max_load]
        if not workers:
            problem = f"no embed worker may hold over {_MAX_TOKENS_PER_WORKER:,} tokens; try again"
            raise Overloaded(problem, 5)
        return workers

    def least_loaded(self, workers: list[LinkedWorker]) -> LinkedWorker:
        # Ties are broken at random, or every frontend would pick the same idle worker.
        return min(workers, key=lambda each: (self._tokens[each.card.id], random.random()))

    @contextmanager
    def counting(self, worker: WorkerId, num_tokens: int) -> Iterator[None]:
        self._requests[worker] += 1
        self._tokens[worker] += num_tokens
        try:
            yield
        finally:
            self._requests[worker] -= 1
            self._tokens[worker] -= num_tokens
            if not self._requests[worker]:
                del self._requests[worker], self._tokens[worker]


@dataclass
class EmbeddingRunner(RequestRunner[list[EncoderInput], Attempt, EmbeddingOutput]):
    loads: EmbedWorkerLoads

    async def select_worker(self) -> Attempt | None:
        version, lengths = self.prepared.version, [len(x.tokens) for x in self.prepared.inputs]
        self.record.prompt_tokens, longest = sum(lengths), max(lengths)
        workers = [
            worker
            for worker in version.serving_workers()
            if worker.card.model.max_model_len >= longest and worker.link.is_responsive
        ]
        if len(workers) < self.min_workers:
            return None
        if not self.is_retry:
            workers = self.loads.with_room(workers, self.record.prompt_tokens)
        return Attempt(version, self.loads.least_loaded(workers))

    @contextmanager
    def start(
        self, attempt: Attempt, monitor: RequestMonitor
    ) -> Iterator[OutputStream[EmbeddingOutput]]:
        worker, inputs = attempt.worker, self.prepared.inputs

        def process(output: Output) -> EmbeddingOutput:
            monitor.encoded()
            return EmbeddingOutput(vectors_from_wire(output.vectors, len(inputs)))

        monitor.sent_to_encoder(worker.card.id)
        request_id = f"{self.record.id}.{self.record.attempts}"
        with (
            self.loads.counting(worker.card.id, self.record.prompt_tokens),
            worker.link.embed(request_id, inputs, process, self.is_retry) as stream,
        ):
            yield stream
