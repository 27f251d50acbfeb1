"""A request's time as a waterfall. Workers report durations, so no two clocks need agree."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from baton.frontend.history import Record


class Stage(NamedTuple):
    name: str  # As its span is called.
    where: Literal["frontend", "prefill", "decode", "embed"]
    start_ms: float  # Since the request was received.
    duration_ms: float


def stages(record: Record) -> Iterator[Stage]:
    end_ms = record.elapsed_ms() if record.total_ms is None else record.total_ms
    tokenized_ms, routed_ms = record.tokenized_ms, record.routed_ms
    yield Stage("tokenize", "frontend", 0.0, tokenized_ms)
    yield Stage("route", "frontend", tokenized_ms, (routed_ms or end_ms) - tokenized_ms)
    if routed_ms is None:
        return
    if record.embed_worker:
        yield Stage("encode", "embed", routed_ms, end_ms - routed_ms)
        return
    if record.first_token_ms is None:  # The workers' account comes with the first token.
        yield Stage("wait", "frontend", routed_ms, end_ms - routed_ms)
        return
    yield from sorted(_at_workers(record, routed_ms), key=lambda stage: stage.start_ms)
    yield Stage("decode", "decode", record.first_token_ms, end_ms - record.first_token_ms)


def _at_workers(record: Record, start_ms: float) -> Iterator[Stage]:
    prompt = record.prompt
    admitted_ms = start_ms + prompt.queue_ms
    gathered_ms = admitted_ms + prompt.gather_ms
    yield Stage("queue", "decode", start_ms, prompt.queue_ms)
    if prompt.transferred_tokens or prompt.restored_tokens or prompt.fallback:
        yield Stage("gather", "decode", admitted_ms, prompt.gather_ms)
    if record.prefill_worker and prompt.lender_queue_ms:
        began_ms = admitted_ms + prompt.lender_queue_ms
        yield Stage("queue", "prefill", admitted_ms, prompt.lender_queue_ms)
        if prompt.lender_compute_ms:
            yield Stage("prefill", "prefill", began_ms, prompt.lender_compute_ms)
    if prompt.transferred_tokens:
        # The reads are spread over the prefill. Their sum is drawn where the last one ended.
        yield Stage("transfer", "decode", gathered_ms - prompt.transfer_ms, prompt.transfer_ms)
    yield Stage("prefill", "decode", gathered_ms, prompt.compute_ms)
