"""The cost model: what one prompt would take on each worker, in milliseconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from baton.router.plan import Candidate, RoutingRequest
from baton.router.worker_view import WorkerView
from baton.runtime.blocks import BlockHash
from baton.runtime.cards import WorkerId
from baton.runtime.requests import PRIORITY_MS
from baton.runtime.settings.router import RouterSettings

Depths = Mapping[WorkerId, int]  # How many of the prompt's leading blocks each worker has.

_LEADERS = 4


@dataclass(slots=True)
class Estimate:
    """One worker's part in any plan."""

    view: WorkerView
    num_whole: int  # The prompt's tokens that can come from elsewhere: whole blocks, not the last.
    num_here: int  # Of those, the ones in its pool.
    # If it computes the prompt:
    holder: WorkerId | None
    num_cached: int
    compute_ms: float
    ready_ms: float
    delay_ms: float
    # If it writes the reply:
    stream_ms: float


class CostModel:
    """For one prompt, and the workers that share one fingerprint."""

    def __init__(
        self,
        settings: RouterSettings,
        prompt: RoutingRequest,
        names: Sequence[BlockHash],
        block_size: int,
        pools: Depths,
        tiers: Mapping[str, Depths],
        now_ms: float,
    ) -> None:
        self._settings, self._prompt, self._now_ms = settings, prompt, now_ms
        self._arrival_ms = now_ms + prompt.priority * PRIORITY_MS  # As queues will count it.
        self._names = names[: (prompt.num_tokens - 1) // block_size]
        self._block_size, self._pools, self._tiers = block_size, pools, tiers
        self._num_whole = (prompt.num_tokens - 1) // block_size * block_size
        self._looks_ahead = settings.mode == "latency"
        self._holders = sorted(pools, key=pools.__getitem__, reverse=True) * self._looks_ahead
        self._ageing = settings.ageing if settings.sorts_queues else 0.0
        self._stream_weight = settings.stream_weight * min(prompt.max_tokens, settings.reply_tokens)

    def shortlist(self, pool: list[WorkerView]) -> list[WorkerView]:
        """Of a large pool, the few that lead on queue, on cache and on streams.

        The full estimate for every one of a hundred workers would take over a millisecond.
        """
        if not self._looks_ahead or len(pool) <= 3 * _LEADERS:
            return pool
        num_tokens, now_ms, names = self._prompt.num_tokens, self._now_ms, self._names

        def done_ms(view: WorkerView) -> float:
            start_ms = view.idle_at_ms if view.idle_at_ms > now_ms else now_ms  # `max` is slow.
            return start_ms + view.timing.token_ms * num_tokens

        soonest = sorted(pool, key=done_ms)  # Ties in the other two go to these.
        depths = {v: v.coming(names, self._pools.get(v.card.id, 0))[0] for v in pool}
        for tier in self._tiers.values():
            depths = {v: max(depth, tier.get(v.card.id, 0)) for v, depth in depths.items()}
        warmest = sorted(soonest, key=depths.__getitem__, reverse=True)
        lightest = sorted(soonest, key=attrgetter("stream_tokens"))
        return list(dict.fromkeys(soonest[:_LEADERS] + warmest[:_LEADERS] + lightest[:_LEADERS]))

    def estimate(self, view: WorkerView) -> Estimate:
        settings, timing, size = self._settings, view.timing, self._block_size
        depth = min(self._pools.get(view.card.id, 0), len(self._names))
        num_here, supplier = depth * size, None
        if self._looks_ahead:
            depth, supplier = view.coming(self._names, depth)
        num_cached, gather_ms, holder = self._gather(view, depth * size)

        decodes = self._prompt.workers[view.card.id] == "decode"
        end = self._prompt.num_tokens if decodes else self._num_whole
        compute_ms = timing.prefill_ms(num_cached, end)
        due_ms, supplied_ms = self._arrival_ms + self._ageing * compute_ms, 0.0
        if supplier:
            due_ms = max(due_ms, supplier.due_ms)
            supplied_ms = supplier.lands_ms - self._now_ms if supplier.lands_ms else 0.0
        wait_ms, num_passed, passed_ms = max(0.0, view.step_end_ms - self._now_ms), 0, 0.0
        for other_due_ms, work_ms in view.queue:
            if other_due_ms <= due_ms:
                wait_ms += work_ms
            else:
                num_passed, passed_ms = num_passed + 1, passed_ms + work_ms
        # Prompts that it passes fill the rest of its last step.
        filling_ms = min(passed_ms, (num_cached - end) % timing.step_tokens * timing.token_ms)
        ready_ms = max(wait_ms, gather_ms, supplied_ms) + compute_ms + filling_ms
        delay_ms = (compute_ms + gather_ms) * settings.interference_weight + compute_ms * num_passed

        stream_ms = 0.0
        if decodes:
            theirs_ms = timing.streams_ms(view.streams, view.stream_tokens)
            ready_ms += theirs_ms * -(-(end - num_cached) // timing.step_tokens)
            delay_ms += settings.stream_weight * view.streams * compute_ms
            # Each of its steps takes as long as the batch does, and slows the others' steps too.
            step_ms = timing.base_ms + theirs_ms + (view.streams + 1) * timing.streams_ms(1, end)
            stream_ms = self._stream_weight * step_ms
        return Estimate(
            view,
            self._num_whole,
            num_here,
            holder,
            num_cached,
            compute_ms,
            ready_ms,
            delay_ms,
            stream_ms,
        )

    def _gather(self, view: WorkerView, start: int) -> tuple[int, float, WorkerId | None]:
        """How far its tiers and then a peer take it, how long they take, and which peer."""
        gather_ms = 0.0
        for tier, token_ms in view.tier_token_ms.items():
            end = min(
                self._tiers.get(tier, {}).get(view.card.id, 0) * self._block_size, self._num_whole
            )
            if end > start and token_ms * (end - start) < view.timing.prefill_ms(start, end):
                start, gather_ms = end, gather_ms + token_ms * (end - start)
        holders = self._holders if view.card.handoff == "blocks" else ()
        if holder := next(filter(view.partners.__contains__, holders), None):
            end = min(self._pools[holder] * self._block_size, self._num_whole)
            if end > start:
                fetch_ms = view.timing.transfer_ms(end - start)
                if fetch_ms < view.timing.prefill_ms(start, end) - view.timing.base_ms:
                    return end, gather_ms + fetch_ms, holder
        return start, gather_ms, None


def aggregated(decode: Estimate) -> Candidate:
    """The plan in which the decode worker computes the prompt."""
    return _candidate(decode, None, decode.ready_ms, decode.delay_ms + decode.stream_ms)


def disaggregated(decode: Estimate, prefill: Estimate, num_tokens: int, now_ms: float) -> Candidate:
    ttft_ms, delay_ms = handoff(decode, prefill, num_tokens, now_ms)
    return _candidate(prefill, decode, ttft_ms, delay_ms)


def handoff(
    decode: Estimate, prefill: Estimate, num_tokens: int, now_ms: float
) -> tuple[float, float]:
    """The time to first token and the delay, with the prompt computed by `prefill`."""
    view, timing, whole = decode.view, decode.view.timing, decode.num_whole
    missing = whole - decode.num_here
    # Reading overlaps computing, but for the last step's blocks.
    last_chunk = min(missing, whole - prefill.num_cached, prefill.view.timing.step_tokens)
    landed_ms = max(prefill.ready_ms + timing.transfer_ms(last_chunk), timing.transfer_ms(missing))
    tail_ms = timing.prefill_ms(whole, num_tokens)
    if view.streams:  # The tail waits for half a step of theirs, and then shares one.
        theirs_ms = timing.streams_ms(view.streams, view.stream_tokens)
        tail_ms += (timing.base_ms + theirs_ms) / 2 + theirs_ms
    # The same holds for full steps, while the decode worker is computing prompts of its own.
    backlog_ms = max(0.0, view.idle_at_ms - now_ms - landed_ms)
    ttft_ms = landed_ms + min(backlog_ms, 1.5 * timing.step_tokens * timing.token_ms) + tail_ms
    return ttft_ms, prefill.delay_ms + decode.stream_ms


def _candidate(
    computing: Estimate, decode: Estimate | None, ttft_ms: float, delay_ms: float
) -> Candidate:
    view = computing.view
    return Candidate(
        decode.view.card.id if decode else view.card.id,
        view.card.id if decode else None,
        computing.holder,
        computing.num_cached,
        view.queued_tokens,
        view.stream_tokens,
        view.requests,
        computing.compute_ms,
        ttft_ms,
        delay_ms,
        ttft_ms + delay_ms,
    )
