"""Drives a scheduler without a model, on a fake KV memory in which every read is checked."""

from collections import Counter
from dataclasses import replace
from itertools import chain
from random import Random

from baton.engine.block_pool import BlockPool
from baton.engine.cache.spec import PLAIN, CacheSpec
from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence, State
from baton.kernels.pages import PageCounts
from baton.runtime.blocks import block_hashes
from baton.runtime.resume_points import ResumeRule, checkpoint_hash, window_hash

BLOCK = 4
ROOT = b"root"
WINDOW = 7
WINDOWED = CacheSpec(ResumeRule(2), PageCounts(window_block=2), step_blocks=2)
RECURRENT = CacheSpec(ResumeRule(0, True), PageCounts(state=3, log_row=1), step_blocks=2)
BOTH = CacheSpec(ResumeRule(2, True), PageCounts(2, 3, 1), step_blocks=2)


def sequence_of(tokens, request=None, fetches_kv=False):
    """Without a request, the sequence is a prefill for another worker."""
    tokens = list(tokens)
    return Sequence(tokens, BLOCK, ROOT, block_hashes(ROOT, tokens, BLOCK), request, fetches_kv)


def next_token(tokens):
    return sum(position * token for position, token in enumerate(tokens, 1)) % 3


def undisturbed(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens))
    return tokens


def _pages_needed(chunk):
    """All that a device reads or writes for the chunk."""
    yield from chunk.blocks[: -(-chunk.positions.stop // BLOCK)]
    skipped = len(chunk.blocks) - len(chunk.window_blocks)
    first = max(chunk.start + 1 - WINDOW, 0) // BLOCK - skipped
    yield from chain(*chunk.window_blocks[max(first, 0) :])
    if access := chunk.state:
        yield from chain(access.source, access.log, *(pages for _, pages in access.saves))


class CheckedWorker:
    """Each slot of its memory holds the prefix that was computed into it.

    A page of a window block, a state or a log has that after a label, so none passes for another.
    With `overlaps`, most steps have another queued behind them. A step computes only as it ends.
    """

    BUDGET = 6

    def __init__(self, num_blocks, depth=1, spec=PLAIN, slots=4, overlaps=False):
        self.pool, self._rng = BlockPool(num_blocks), Random(0)
        self.scheduler = Scheduler(self.pool, slots, self.BUDGET, depth, spec=spec)
        self.memory = [[None] * BLOCK for _ in range(num_blocks)]
        self.live, self.steps, self._reported, self._depth = [], [], set(), depth
        self._slots, self._overlaps = slots, overlaps
        self._following, self._fed = [], []

    def add(self, sequence):
        self.live.append(sequence)
        self.scheduler.add(sequence)

    def remove(self, sequence):
        """Removes the sequence twice, which must be harmless."""
        if sequence in self.live:
            self.live.remove(sequence)
        self.scheduler.remove(sequence)
        self.scheduler.remove(sequence)

    def turn(self):
        """Begin a step or end one, so that other events also fall in the middle of steps."""
        if (len(self.steps) < self._depth and self._begin_step()) or not self.steps:
            return
        step, sampled = self.steps.pop(0), []
        for index, chunk in enumerate(step.chunks):
            if chunk.token_source is not None:
                chunk = replace(chunk, tokens=[self._fed[chunk.token_source]])
            tokens = self._read(chunk.blocks, chunk.start) + list(chunk.tokens)
            for at in range(chunk.start, len(tokens)):
                self.memory[chunk.blocks[at // BLOCK]][at % BLOCK] = tokens[: at + 1]
            self._slide_window(chunk, tokens)
            self._advance_state(chunk, tokens)
            if chunk.wants_logits and index not in step.wasted:
                end = len(tokens) + 1 - chunk.num_logit_rows
                while end < len(tokens) and tokens[end] == next_token(tokens[:end]):
                    end += 1
                accepted = tokens[len(tokens) + 1 - chunk.num_logit_rows : end]
                sampled.append([*accepted, next_token(tokens[:end])])
        assert len(sampled) == len(step.sampling_inputs)
        self._fed = [tokens[0] for tokens in sampled]
        self.scheduler.complete(sampled)

    def fail_step(self):
        """Fails the oldest step, which leaves garbage in the slots that it was to write."""
        chunks, self._following = [*self.steps.pop(0).chunks, *self._following], []
        for chunk in chunks:
            for at in range(chunk.start, chunk.start + len(chunk.tokens)):
                self.memory[chunk.blocks[at // BLOCK]][at % BLOCK] = None
            for _, pages in chunk.state.saves if chunk.state else ():
                self.scribble(pages)
        self.scheduler.fail("broken")

    def scribble(self, pages):
        for page in pages:
            self.memory[page] = [None] * BLOCK

    def check(self, quarantined):
        for each in self.live:
            assert self._read(each.blocks, each.num_computed) == each.tokens[: each.num_computed]
            if each.request:
                assert each.tokens == undisturbed(each.request)[: len(each.tokens)]
        for name in self.pool.hashes():
            self._check_entry(name, self.pool.pages_of(*self.pool.match([name])))

        lookahead = self.scheduler._lookahead
        ahead = *lookahead.counts, *lookahead._wasted
        owners = {*self.live, *self.scheduler.sequences_in_flight(), *ahead}
        held = Counter(entry for each in owners for entry in self._held_by(each))
        held += Counter(quarantined)
        assert Counter(dict(enumerate(self.pool._ref_counts))) == held
        used = [page for entry in held for page in self.pool.pages_of(entry)]
        used += lookahead._withheld_pages
        assert self.pool.num_used == len(used) == len(set(used) - set(self.pool._free))
        for chunk in chain(self._following, *(step.chunks for step in self.steps)):
            assert set(used).issuperset(_pages_needed(chunk))
        assert self.pool.num_quarantined == sum(len(self.pool.pages_of(n)) for n in quarantined)

        stored, removed = self.pool.take_changes()
        self._reported = self._reported - set(removed) | set(stored)
        assert self._reported == set(self.pool.hashes())

    def _held_by(self, sequence):
        cache, held = self.scheduler.cache, list(sequence.blocks)
        if window := cache._windows and cache._windows._held.get(sequence):
            most = cache.rule.window_blocks + cache.spec.window_blocks_ahead
            assert len(window.entries) <= most + cache.spec.step_blocks * self._overlaps
            held += window.entries
        if state := cache._states and cache._states._held.get(sequence):
            whole = (n for n in (state.checkpoint, state.own, state.incoming) if n is not None)
            held += [*whole, *state.saving.values(), *state.log]
            if following := state.following:
                held += {following.own, *following.saving.values()} - {state.own}
        return held

    def _check_entry(self, name, pages):
        last = [self.memory[page][-1] for page in pages]
        if isinstance(last[0], list):
            assert [block_hashes(ROOT, tokens, BLOCK)[-1] for tokens in last] == [name]
            return
        kind, _, tokens = last[0]
        assert last == [(kind, n, tokens) for n in range(len(pages))]
        assert len(tokens) % BLOCK == 0
        name_of = {"window": window_hash, "state": checkpoint_hash}[kind]
        assert name_of(block_hashes(ROOT, tokens, BLOCK)[-1]) == name

    def _slide_window(self, chunk, tokens):
        first = len(chunk.blocks) - len(chunk.window_blocks)
        seen = range(max(chunk.start + 1 - WINDOW, 0), len(tokens))
        for at in seen if self.scheduler.cache.rule.window_blocks else ():
            assert at // BLOCK >= first
            for n, page in enumerate(chunk.window_blocks[at // BLOCK - first]):
                if at >= chunk.start:
                    self.memory[page][at % BLOCK] = "window", n, tokens[: at + 1]
                assert self.memory[page][at % BLOCK] == ("window", n, tokens[: at + 1])

    def _advance_state(self, chunk, tokens):
        access = chunk.state
        assert bool(access) == self.scheduler.cache.rule.has_state
        if not access:
            return
        first = chunk.start - access.num_replayed
        found = [self.memory[page][-1] for page in access.source]
        assert found == [("state", n, tokens[:first]) for n in range(3 * (first > 0))]
        for row in range(access.num_replayed):
            assert self.memory[access.log[row]][-1] == ("log", tokens[: first + row + 1])
        for position, pages in access.saves:
            assert first < position <= len(tokens)
            for n, page in enumerate(pages):
                self.memory[page] = [("state", n, tokens[:position])] * BLOCK
        for row, at in enumerate(range(access.saves[-1][0], len(tokens))):
            self.memory[access.log[row]] = [("log", tokens[: at + 1])] * BLOCK

    def _begin_step(self):
        running = {s: s.blocks for s in self.live if s.request and s.state is State.RUNNING}
        paused = {s for s in self.live if s.state is State.PAUSED}
        lent = {s: s.blocks[: s.num_full_blocks] for s in self.live if s in paused or not s.request}
        stepping = set(self.scheduler.sequences_in_flight())
        step = self.scheduler.schedule()
        assert bool(step and step.is_queued) == bool(self._following)
        step = replace(step, chunks=self._following) if self._following else step
        is_followed = step and self._overlaps and self._rng.random() < 0.8
        following = is_followed and self.scheduler.schedule_ahead()
        # A device has its own copy of the block tables.
        queued = following.chunks if following else []
        self._following = [replace(chunk, blocks=chunk.blocks[:]) for chunk in queued]
        if step and not (following or step.is_queued):
            step = self.scheduler.add_proposals(self._guesses())
        self.steps += [step] * bool(step)
        for chunks in step.chunks if step else [], self._following:
            assert sum(len(chunk.tokens) for chunk in chunks) <= self.BUDGET
            assert not any(self.pool.holds_in_quarantine(chunk.blocks) for chunk in chunks)
        assert paused.isdisjoint(set(self.scheduler.sequences_in_flight()) - stepping)
        assert all(sequence.blocks[: len(blocks)] == blocks for sequence, blocks in lent.items())
        # One that was preempted has a new list of blocks, even if it is running again.
        spared = [s.priority for s, blocks in running.items() if s.blocks is blocks]
        preempted = [s.priority for s, blocks in running.items() if s.blocks is not blocks]
        is_one_group = not any(sequence.group for sequence in self.live)
        assert not (spared and preempted and is_one_group) or max(spared) <= min(preempted)
        assert sum(sequence.state is State.RUNNING for sequence in self.live) <= self._slots
        return step

    def _guesses(self):
        """Up to five tokens for each reply, of which some are right."""
        (replies, budget), guesses = self.scheduler.open_to_proposals(), {}
        for each in replies:
            count = min(self._rng.randrange(6), each.num_tokens_left - 1, budget)
            right = undisturbed(each.request)[len(each.tokens) :][:count]
            guesses[each] = [token + (self._rng.random() < 0.3) for token in right]
            budget -= count
        return guesses

    def _read(self, blocks, length):
        prefixes = [self.memory[blocks[at // BLOCK]][at % BLOCK] for at in range(length)]
        tokens = prefixes[-1] if prefixes else []
        assert prefixes == [tokens[: at + 1] for at in range(length)]
        return tokens
