"""Splits a request's time into the stages of the console's waterfall.

Workers report durations and not timestamps, so their clocks need not be synchronized.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from baton.frontend.telemetry.history import RequestRecord

Place = Literal["frontend", "prefill", "decode", "embed"]

_SUMMED_AS = {name: name for name in ("tokenize", "route", "pending")}
_SUMMED_AS |= dict.fromkeys(("lost", "moved", "reroute"), "failover")


class WaterfallStage(NamedTuple):
    name: str  # The same as the name of its span, if it has one.
    where: Place
    start_ms: float  # Since the request was received.
    duration_ms: float


def stages(record: RequestRecord) -> Iterator[WaterfallStage]:
    end_ms = record.elapsed_ms() if record.total_ms is None else record.total_ms
    # The attempts that ended before any token, and when each attempt began.
    failed = [handover for handover in record.handovers if not handover.at_token]
    routed_ms = None if failed and not failed[-1].target else record.routed_ms
    starts_ms = [*(each.idle_from_ms for each in failed), routed_ms or end_ms]

    yield from _at_frontend(record, "tokenize", 0.0, record.tokenized_ms)
    yield from _at_frontend(record, "route", record.tokenized_ms, starts_ms[0])
    where: Place = "embed" if record.embed_worker else "decode"
    for handover, next_ms in zip(failed, starts_ms[1:], strict=True):
        yield _between(handover.cause, where, handover.idle_from_ms, handover.left_ms)
        yield _between("reroute", "frontend", handover.left_ms, next_ms)
    if routed_ms is None:
        return
    if record.embed_worker:
        yield _between("encode", "embed", routed_ms, end_ms)
    elif record.first_token_ms is None:  # Workers send their timings with the first token.
        yield _between("wait", "frontend", routed_ms, end_ms)
    else:
        yield from sorted(_at_workers(record, routed_ms), key=lambda stage: stage.start_ms)
        yield from _replying(record, record.first_token_ms, end_ms)


def frontend_ms(record: RequestRecord) -> dict[str, float]:
    """Sums the time before the successful attempt: tokenize, route, pending and failover."""
    sums_ms = dict[str, float]()
    for stage in stages(record):
        if key := _SUMMED_AS.get(stage.name):
            sums_ms[key] = sums_ms.get(key, 0.0) + stage.duration_ms
    if record.routed_ms is None:
        del sums_ms["route"]  # It has not been routed, or never was.
    return sums_ms


def _between(name: str, where: Place, start_ms: float, end_ms: float) -> WaterfallStage:
    return WaterfallStage(name, where, start_ms, end_ms - start_ms)


def _at_frontend(
    record: RequestRecord, name: str, start_ms: float, end_ms: float
) -> Iterator[WaterfallStage]:
    """One stage, split around any waits for a first worker."""
    for began_ms, ended_ms in record.pending_ms:
        if start_ms <= began_ms < end_ms:
            yield _between(name, "frontend", start_ms, began_ms)
            start_ms = min(ended_ms or end_ms, end_ms)
            yield _between("pending", "frontend", began_ms, start_ms)
    yield _between(name, "frontend", start_ms, end_ms)


def _replying(record: RequestRecord, start_ms: float, end_ms: float) -> Iterator[WaterfallStage]:
    # Handovers with no token between them form one pause. The last of them holds its length.
    pauses_ms = {each.idle_from_ms: each.pause_ms for each in record.handovers if each.at_token}
    for began_ms, pause_ms in pauses_ms.items():
        yield _between("decode", "decode", start_ms, began_ms)
        if pause_ms is None:
            yield _between("pause", "decode", began_ms, end_ms)
            return
        yield WaterfallStage("pause", "decode", began_ms, pause_ms)
        start_ms = began_ms + pause_ms
    yield _between("decode", "decode", start_ms, end_ms)


def _at_workers(record: RequestRecord, start_ms: float) -> Iterator[WaterfallStage]:
    prompt = record.prompt
    admitted_ms = start_ms + prompt.queue_ms
    gathered_ms = admitted_ms + prompt.gather_ms
    yield WaterfallStage("queue", "decode", start_ms, prompt.queue_ms)
    if prompt.transferred_tokens or prompt.restored_tokens or prompt.fallback:
        yield WaterfallStage("gather", "decode", admitted_ms, prompt.gather_ms)
    if record.prefill_worker and prompt.sender_queue_ms:
        began_ms = admitted_ms + prompt.sender_queue_ms
        yield WaterfallStage("queue", "prefill", admitted_ms, prompt.sender_queue_ms)
        if prompt.sender_compute_ms:
            yield WaterfallStage("prefill", "prefill", began_ms, prompt.sender_compute_ms)
    if prompt.transferred_tokens:
        # Transfers overlap the prefill. We draw their total as one bar that ends with the last one.
        yield WaterfallStage(
            "transfer", "decode", gathered_ms - prompt.transfer_ms, prompt.transfer_ms
        )
    yield WaterfallStage("prefill", "decode", gathered_ms, prompt.compute_ms)
