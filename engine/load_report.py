"""Summarizes a scheduler's state as the `WorkerLoad` that routers use."""

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import State
from baton.runtime.events.reports import PendingPrefill, WorkerLoad
from baton.runtime.timing import Timing


def measure_load(
    scheduler: Scheduler, timing: Timing, now_ms: float, step_end_ms: float
) -> WorkerLoad:
    queue, num_streams, stream_tokens, num_replies, reply_tokens = [], 0, 0, 0, 0
    for sequence in scheduler.sequences():
        end = len(sequence.tokens)
        if sequence.request:
            num_streams += 1
            stream_tokens += sequence.request.num_known
        if sequence.is_replying and sequence.num_uncomputed == 1:  # If more, it was preempted.
            num_replies, reply_tokens = num_replies + 1, reply_tokens + end
            continue
        start = sequence.num_computed
        if sequence.state is not State.RUNNING:
            start = max(start, min(sequence.num_expected, end))
        work_ms = timing.prefill_ms(start + scheduler.num_in_step(sequence), end)
        queue.append(PendingPrefill(sequence.id, sequence.due_ms - now_ms, work_ms, end - start))
    pool = scheduler.pool
    return WorkerLoad(
        running=scheduler.num_admitted,
        waiting=scheduler.num_waiting,
        free_blocks=pool.num_free,
        cached_blocks=pool.num_cached,
        used_blocks=pool.num_used,
        quarantined_blocks=pool.num_quarantined,
        steps=scheduler.num_steps,
        preemptions=scheduler.num_preemptions,
        streams=num_streams,
        stream_tokens=stream_tokens,
        step_left_ms=max(0.0, step_end_ms - now_ms),
        queue=tuple(queue),
        replies=num_replies,
        reply_tokens=reply_tokens,
        demand=scheduler.demand,
    )
