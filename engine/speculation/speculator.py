"""Chooses each step's proposals, and learns from what became of them."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf
from weakref import WeakKeyDictionary

from baton.engine.sequence import Sequence
from baton.engine.speculation.acceptance import Acceptance
from baton.engine.speculation.prices import Prices, Pricing
from baton.engine.speculation.proposer import Proposal, Proposer, Reply
from baton.runtime.errors import one_line
from baton.runtime.timing import Timing, now_ms

log = logging.getLogger(__name__)

MAX_PROPOSALS = 23
_SAMPLE_SIZE = 16
_CONVINCING_CHANCE = 0.8  # With such a first token, later proposers are not asked.
# A blocking proposer is abandoned after this long. It then rests, as after a failure.
_TIMEOUT_STEPS, _MIN_TIMEOUT_MS, _REST_MS = 16, 1000.0, 30_000.0


@dataclass(slots=True)
class _Record:
    reply: Reply
    acceptances: dict[str, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))
    # The last step's proposals, computed or not, and the number of tokens that they follow.
    proposals: list[Proposal] = field(default_factory=list)
    num_tokens: int = 0
    num_chosen: int = 0
    time_in_plain_steps: float = 1.0  # That step's predicted time, over one without proposals.


class Speculator:
    """`proposers` are asked in order, so the cheap ones go first. Use it on the event loop."""

    def __init__(self, proposers: Iterable[Proposer], max_proposals: int = MAX_PROPOSALS) -> None:
        self._proposers, self._max_proposals = list(proposers), max_proposals
        self._records = WeakKeyDictionary[Sequence, _Record]()
        self._pricing, self._num_samples = Pricing(), 0
        self._sampled_gains: list[tuple[int, float]] = []  # Rows, and the tokens that they gain.
        self.is_blocking = any(proposer.is_blocking for proposer in self._proposers)
        self.total_blocked_ms = 0.0
        self._thread = ThreadPoolExecutor(1, "proposer")
        self._running: Future[None] | None = None
        self._rests_until_ms = -inf

    async def propose(
        self, sequences: list[Sequence], budget: int, timing: Timing
    ) -> Mapping[Sequence, list[int]]:
        """The tokens worth computing after each sequence's last one, at most `budget` in all."""
        records = {sequence: self._record_of(sequence, budget) for sequence in sequences}
        prices, blocked_ms = await self._ask_all(list(records.values()), len(records), timing)
        chosen = _likeliest(records, prices, budget)
        self.total_blocked_ms += blocked_ms
        extra_ms = blocked_ms + prices.row_ms * sum(map(len, chosen.values()))
        for sequence, record in records.items():
            record.num_chosen = len(chosen.get(sequence, ()))
            record.time_in_plain_steps = 1 + extra_ms / prices.plain_step_ms
        return chosen

    async def expected_gain_ms(
        self, sequences: list[Sequence], budget: int, timing: Timing, is_late: bool
    ) -> float:
        """The time that `propose` would save, less that of its rows.

        Each call asks about only a few sequences, in turn, and recalls the answers for the others.
        If it `is_late` for this step, which then gives each first token, the gain is of the rest.
        """
        stride = -(-len(sequences) // _SAMPLE_SIZE)
        self._num_samples += 1
        sample = sequences[self._num_samples % stride :: stride]
        records = [self._record_of(sequence, budget) for sequence in sample]
        prices, _ = await self._ask_all(records, len(sequences), timing)
        gains = [
            chance - prices.of_row(record.num_tokens)
            for record in records
            for chance, _ in _paying(record, prices)[is_late:]
        ]
        self._sampled_gains = [*self._sampled_gains, (len(gains), sum(gains))][-stride:]
        num_rows, gain = map(sum, zip(*self._sampled_gains, strict=True))
        return float(gain * min(1, budget / max(num_rows, 1)) / prices.tokens_per_ms)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _record_of(self, sequence: Sequence, budget: int) -> _Record:
        if not (record := self._records.get(sequence)):
            assert sequence.request
            own = sequence.tokens, sequence.logits_processor, sequence.hidden_states
            reply = Reply(sequence.request, *own)
            record = self._records[sequence] = _Record(reply, num_tokens=len(sequence.tokens) - 1)
        record.reply.max_proposals = min(self._max_proposals, sequence.num_tokens_left - 1, budget)
        return record

    async def _ask_all(
        self, records: list[_Record], num_replies: int, timing: Timing
    ) -> tuple[Prices, float]:
        """Renew the proposals of some of the replies. Also returns the time spent waiting."""
        self._learn(records)
        num_context = sum(record.num_tokens for record in records) * num_replies // len(records)
        prices, blocked_ms = self._pricing.prices(timing, num_replies, num_context), 0.0
        for proposer in self._proposers:
            blocked_ms += await self._ask(proposer, list(filter(_wants_more, records)), prices)
        return prices, blocked_ms

    def _learn(self, records: list[_Record]) -> None:
        """Any number of steps may have passed for a record. Only the first had its proposals."""
        num_stepped, num_new, time = 0, 0, 0.0
        for record in records:
            new = record.reply.tokens[record.num_tokens :]
            for proposal in record.proposals:
                proposal.compare_with(new)
            record.proposals, record.num_tokens = [], len(record.reply.tokens)
            if new:
                num_stepped += 1
                num_new += min(len(new), 1 + record.num_chosen)
                time += record.time_in_plain_steps
            record.num_chosen, record.time_in_plain_steps = 0, 1.0
        if num_stepped:
            self._pricing.observe(num_new / num_stepped, time / num_stepped)

    async def _ask(self, proposer: Proposer, records: list[_Record], prices: Prices) -> float:
        """Add the proposer's proposals to the records. Returns the time spent waiting, in ms."""
        proposals = {each.reply: Proposal(each.acceptances[proposer.name]) for each in records}
        blocked_ms = 0.0
        if not proposer.is_blocking:
            proposer.propose(proposals, prices)
        elif proposals:
            began_ms = now_ms()
            has_finished = await self._run_blocking(proposer, proposals, prices)
            blocked_ms = now_ms() - began_ms
            if not has_finished:  # Its thread may still be adding to the proposals.
                return blocked_ms
        for record in records:
            if (proposal := proposals[record.reply]).tokens:
                record.proposals.append(proposal)
        return blocked_ms

    async def _run_blocking(
        self, proposer: Proposer, proposals: dict[Reply, Proposal], prices: Prices
    ) -> bool:
        """Returns whether it finished. One that fails or hangs costs only its gain."""
        if now_ms() < self._rests_until_ms or (self._running and not self._running.done()):
            return False
        self._running = self._thread.submit(proposer.propose, proposals, prices)
        timeout_ms = max(_TIMEOUT_STEPS * prices.plain_step_ms, _MIN_TIMEOUT_MS)
        try:
            async with asyncio.timeout(timeout_ms / 1000):
                await asyncio.wrap_future(self._running)
        except Exception as error:
            problem = "it took too long" if isinstance(error, TimeoutError) else one_line(error)
            log.warning("the %s is not used for %g s: %s", proposer.name, _REST_MS / 1000, problem)
            self._rests_until_ms = now_ms() + _REST_MS
            return False
        return True


def _wants_more(record: _Record) -> bool:
    is_convinced = record.proposals and record.proposals[-1].chances[0] >= _CONVINCING_CHANCE
    return record.reply.max_proposals > 0 and not is_convinced


def _paying(record: _Record, prices: Prices) -> list[tuple[float, int]]:
    """Of a reply's best proposal, the tokens that pay, each after its chance."""
    if not record.proposals:
        return []
    best = max(record.proposals, key=lambda proposal: sum(proposal.chances))
    price, stops = prices.of_row(record.num_tokens), record.reply.request.stop_token_ids
    rows = zip(best.chances, best.tokens, strict=True)
    # Nothing follows a stop token.
    return list(takewhile(lambda row: row[0] > price and row[1] not in stops, rows))


def _likeliest(
    records: Mapping[Sequence, _Record], prices: Prices, budget: int
) -> dict[Sequence, list[int]]:
    """The tokens that pay. If too many do, the likeliest."""
    rows = [
        (chance, sequence, token)
        for sequence, record in records.items()
        for chance, token in _paying(record, prices)
    ]
    chosen = defaultdict(list)
    # The sort is stable, so each reply keeps a prefix of its proposal.
    for _, sequence, token in sorted(rows, key=lambda row: -row[0])[:budget]:
        chosen[sequence].append(token)
    return chosen
