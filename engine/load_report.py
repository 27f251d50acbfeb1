"""Summarizes a scheduler's state as the `WorkerLoad` that routers use."""

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import State
from baton.engine.slots.fairness import TURN_TOKENS
from baton.runtime.events.reports import PendingPrefill, WorkerLoad
from baton.runtime.reply_lengths import outlook, steps_to_next_end
from baton.runtime.timing import NO_SPECULATION, Speculation, Timing

_KEPT_PER_STEP = 0.995  # A long memory, so that one reply that copies text does not set the mean.


class SpeculationMeter:
    """Averages what speculation did in the recent steps that had replies."""

    def __init__(self) -> None:
        self._totals = 0, 0, 0.0
        self._sums = [0.0] * 5

    def observe(self, num_replies: int, scheduler: Scheduler, total_draft_ms: float) -> None:
        before = self._totals
        self._totals = scheduler.num_proposed, scheduler.num_accepted, total_draft_ms
        new = 1, num_replies, *(now - then for now, then in zip(self._totals, before, strict=True))
        self._sums = [_KEPT_PER_STEP * s + n for s, n in zip(self._sums, new, strict=True)]

    def recent(self) -> Speculation:
        steps, replies, proposed, accepted, draft_ms = self._sums
        if not steps:
            return NO_SPECULATION
        return Speculation(proposed / replies, accepted / replies, draft_ms / steps)


def measure_load(
    scheduler: Scheduler,
    timing: Timing,
    now_ms: float,
    step_end_ms: float,
    speculation: Speculation = NO_SPECULATION,
) -> WorkerLoad:
    queue, num_streams, stream_tokens, num_replies, reply_tokens = [], 0, 0, 0, 0
    fairness, planned_tokens, admitted_work_ms = scheduler.fairness, 0, 0.0
    sequences = list(scheduler.sequences())
    running = [each for each in sequences if each.request and each.state is State.RUNNING]
    lengths = [(each.reply, each.num_generated) for each in running]
    pool = scheduler.pool
    is_crowded = not pool.can_allocate(pool.num_used)
    # The outlook is rough, and is worth its error only in a long wait for a slot or for room.
    is_full = not scheduler.has_free_slot or (is_crowded and scheduler.num_waiting > 1)
    outlook_tokens = outlook(lengths) if is_full else 0
    for sequence in sequences:
        end = len(sequence.tokens)
        if sequence.request:
            num_streams += 1
            stream_tokens += sequence.request.num_known
            planned_tokens += sequence.reply.planned_tokens(sequence.num_generated, outlook_tokens)
        if sequence.is_replying and sequence.num_uncomputed == 1:  # If more, it was preempted.
            num_replies, reply_tokens = num_replies + 1, reply_tokens + end
            continue
        start = sequence.num_computed
        if sequence.state is not State.RUNNING:
            start = max(start, min(sequence.num_expected, end))
        # A queued step may already hold the reply's first token, which is past the prompt's end.
        work_ms = timing.prefill_ms(min(start + scheduler.num_in_step(sequence), end), end)
        admitted_work_ms += work_ms * (sequence.state is State.RUNNING)
        due_ms, is_bulk = sequence.due_ms - now_ms, fairness.is_bulk(sequence)
        queue.append(PendingPrefill(sequence.id, due_ms, work_ms, end - start, is_bulk))
    end_steps = steps_to_next_end(lengths)
    slot_steps = min([end_steps, *(fairness.steps_to_yield(each, is_crowded) for each in running)])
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
        proposed=scheduler.num_proposed,
        accepted=scheduler.num_accepted,
        speculation=speculation,
        ended_replies=scheduler.ended.count,
        ended_tokens=scheduler.ended.tokens,
        planned_tokens=planned_tokens,
        outlook_tokens=outlook_tokens,
        next_slot_steps=int(slot_steps),
        turn_tokens=0 if is_crowded else TURN_TOKENS,
        admitted_work_ms=admitted_work_ms,
    )
