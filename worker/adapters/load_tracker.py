"""A server's load and speed, as seen from outside it. No I/O."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from baton.engine.timing_fit import TimingFit, without_freeze
from baton.runtime.events.reports import NO_DEMAND, PendingPrefill, WorkerLoad
from baton.runtime.timing import StepWork
from baton.worker.adapters.dialect import Facts, Gauges

# A server tells neither. These are both engines' default, and an 8B model's.
_STEP_TOKENS, _TOKEN_BYTES = 2048, 128 << 10
_RESERVED_TOKENS = 256  # Most replies are given the whole context, and use little of it.


@dataclass(slots=True, eq=False)
class Entry:
    id: str
    num_tokens: int  # So far.
    cached_tokens: int
    is_stream: bool  # Or it is another worker's prompt.
    since_ms: float  # Of its start, or of its latest token.
    max_tokens: int = 0
    is_remote: bool = False  # Another server computes its prompt.
    is_replying: bool = False
    is_undisturbed: bool = False  # Whether no other prompt has been in hand since then.
    claim: int = field(init=False)  # The room that it is taken to need.

    def __post_init__(self) -> None:
        self.claim = self.num_tokens + min(self.max_tokens, _RESERVED_TOKENS)

    def claim_all(self, num_tokens: int, max_tokens: int) -> None:
        """For a reply that starts again, having proved longer than was guessed."""
        self.num_tokens, self.claim = num_tokens, num_tokens + max_tokens


class LoadTracker:
    """It has no timing until a request has had a token."""

    def __init__(self, facts: Facts) -> None:
        self.fit = TimingFit([], _STEP_TOKENS, _TOKEN_BYTES)
        self.entries: list[Entry] = []
        self.num_entered, self.demand, self.is_calibrated = 0, NO_DEMAND, False
        self._facts, self._gauges, self._num_foreign = facts, Gauges(), 0
        self._prompt_ended_ms = 0.0

    @property
    def num_steps(self) -> int:
        return self._gauges.steps

    @contextmanager
    def holding(self, entry: Entry) -> Iterator[None]:
        is_alone = all(other.is_replying for other in self.entries)
        entry.is_undisturbed = is_alone and len(self.entries) < self._facts.max_num_seqs
        for other in self.entries:
            other.is_undisturbed = False
        self.entries.append(entry)
        self.num_entered += 1
        try:
            yield
        finally:
            self.entries.remove(entry)

    def has_room_for(self, entry: Entry) -> bool:
        """Beside all that came before it."""
        if self._facts.shared_tokens is None:
            return True
        held = self.entries[: self.entries.index(entry) + 1]
        claimed = sum(max(each.claim, each.num_tokens) for each in held)
        return len(held) == 1 or claimed <= self._facts.shared_tokens

    def note_gauges(self, gauges: Gauges, num_own: int) -> None:
        """`num_own` is the most of our requests that they may have counted."""
        self._gauges, self._num_foreign = gauges, max(0, gauges.running + gauges.waiting - num_own)

    def note_tokens(self, entry: Entry, count: int, now_ms: float) -> None:
        took_ms, can_time = now_ms - entry.since_ms, entry.is_undisturbed and not self._num_foreign
        if not entry.is_replying:
            self._prompt_ended_ms = now_ms
            if entry.is_remote:
                self.fit.observe_transfer(entry.num_tokens, took_ms)
            elif can_time or self.num_entered == 1:
                self._time_prompt(entry, took_ms)
        elif entry is self.entries[0] and can_time:  # One reply's gaps stand for all.
            context = sum(each.num_tokens for each in self.entries)
            self._time_step(StepWork(len(self.entries), context, context), took_ms / count)
        entry.since_ms, entry.is_replying = now_ms, True
        entry.num_tokens += count
        entry.is_undisturbed = entry is self.entries[0] and all(e.is_replying for e in self.entries)

    def load(self, now_ms: float, num_cached_blocks: int) -> WorkerLoad:
        facts, gauges, timing, queue = (
            self._facts,
            self._gauges,
            self.fit.timing(),
            list[PendingPrefill](),
        )
        for entry in self.entries:
            if not (entry.is_replying or entry.is_remote):
                start = min(entry.cached_tokens, entry.num_tokens - 1)
                work_ms = timing.prefill_ms(start, entry.num_tokens)
                if not queue:  # Servers take prompts in order, so this one is under way.
                    spent_ms = now_ms - max(entry.since_ms, self._prompt_ended_ms)
                    work_ms = max(work_ms - spent_ms, work_ms / 10)
                queue.append(
                    PendingPrefill(
                        entry.id, entry.since_ms - now_ms, work_ms, entry.num_tokens - start
                    )
                )
        streams = [entry.num_tokens for entry in self.entries if entry.is_stream]
        replies = [entry.num_tokens for entry in self.entries if entry.is_replying]
        num_requests = len(self.entries) + self._num_foreign
        waiting = min(num_requests, max(gauges.waiting, num_requests - facts.max_num_seqs))
        used = sum(-(-entry.num_tokens // facts.block_size) for entry in self.entries)
        if gauges.used_share is not None:
            used = round(gauges.used_share * facts.num_blocks)
        used = min(used, facts.num_blocks)
        cached = max(0, min(num_cached_blocks, facts.num_blocks) - used)
        return WorkerLoad(
            running=num_requests - waiting,
            waiting=waiting,
            free_blocks=facts.num_blocks - used - cached,
            cached_blocks=cached,
            used_blocks=used,
            steps=gauges.steps,
            preemptions=gauges.preemptions,
            streams=len(streams) + self._num_foreign,
            stream_tokens=sum(streams),
            queue=tuple(queue),
            replies=len(replies),
            reply_tokens=sum(replies),
            demand=self.demand,
        )

    def _time_prompt(self, entry: Entry, took_ms: float) -> None:
        """As its mean step, with the replies that shared it."""
        start, end = min(entry.cached_tokens, entry.num_tokens - 1), entry.num_tokens
        num_steps, middle = -(-(end - start) // _STEP_TOKENS), (start + end + 1) // 2
        count = (end - start) // num_steps
        others = [each.num_tokens for each in self.entries if each is not entry]
        work = StepWork(count + len(others), count * middle + sum(others), middle + sum(others))
        self._time_step(work, took_ms / num_steps)

    def _time_step(self, work: StepWork, took_ms: float) -> None:
        if self.is_calibrated:
            took_ms = without_freeze(took_ms, self.fit.timing().step_ms(*work))
        self.fit.observe_step(work, took_ms)
