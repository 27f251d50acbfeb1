"""Two workers with pools that are too small, fetching KV from each other while anything fails.

The schedulers, pools and landings are real. The call between them is played move by move.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from baton.engine.cache.spec import PLAIN
from baton.engine.handoff import ReceiveBuffer
from baton.engine.sequence import Sequence, State
from baton.engine.slots import fairness
from baton.runtime.callers import Caller
from baton.runtime.requests import Request, Route, Sampling
from support.schedulers import (
    BLOCK,
    BOTH,
    RECURRENT,
    WINDOWED,
    CheckedWorker,
    sequence_of,
    undisturbed,
)

PROMPTS = st.builds(
    lambda shared, own: [1] * shared + own,
    st.sampled_from([0, 4, 9, 9]),
    st.lists(st.integers(0, 2), min_size=1, max_size=10),
)
# Where blocks come from: nowhere, the peer's cache, the peer's engine, or that after a fetch back.
# "both" takes what the peer has cached, as if from a tier, and then has it compute the rest.
SOURCES = st.sampled_from(["compute", "fetch", "relay", "both", None])
ARRIVALS = st.tuples(st.integers(0, 1), PROMPTS, st.integers(1, 9), SOURCES, st.integers(-1, 1))
CALLERS = Caller("a"), Caller("a"), Caller("a", "user"), Caller("b", "", 3, -1)
PICKS = st.integers(0, 7)


@dataclass(eq=False)
class Transfer:
    receiver: CheckedWorker
    sender: CheckedWorker
    sequence: Sequence
    lease: Sequence
    buffer: ReceiveBuffer
    chunk: list = field(default_factory=list)  # Each a source and a target, once announced.
    targets: list = field(default_factory=list)  # The pool's entries that those pages make up.
    is_resume_point: bool = False
    is_copied: bool = False

    def copy(self):
        for source, target in self.chunk:
            self.receiver.memory[target] = list(self.sender.memory[source])


def pick(choices, number):
    """None or one of them."""
    return [choices[number % len(choices)]] if choices else []


class Traffic(RuleBasedStateMachine):
    DEPTH, SPEC, IS_SHARED, OVERLAPS = 1, PLAIN, False, False

    def __init__(self):
        super().__init__()
        least, spec = self.SPEC.pages_for_one(7), self.SPEC
        larger = least + 1 + 4 * spec.resume_pages
        worker = partial(CheckedWorker, spec=spec, overlaps=self.OVERLAPS)
        self.workers = worker(least), worker(larger, self.DEPTH)
        if self.IS_SHARED:  # Slots run out too, and not only blocks.
            self.workers = self.workers[0], worker(3 * larger, self.DEPTH, slots=2)
        self.sources = {}  # By sequence.
        self.transfers = {}  # By the sequence that receives.
        self.late_reads = []
        self.holders = {}  # For a request that has moved, its paused self.
        self.now_ms = 0

    @initialize(arrivals=st.lists(ARRIVALS, min_size=3, max_size=6))
    def begin_busy(self, arrivals):
        for arrival in arrivals:
            self.request(arrival)

    @rule(arrival=ARRIVALS)
    def request(self, arrival):
        at, prompt, max_tokens, source, priority = arrival
        request = Request("r", prompt, Sampling(), max_tokens, priority=priority)
        self._start(self.workers[at], sequence_of(prompt, request), source, priority)

    @rule(at=st.integers(0, 1), times=st.integers(1, 4))
    def turn(self, at, times):
        for _ in range(times):
            self.workers[at].turn()
            self._settle()

    @rule(times=st.integers(1, 12))
    def go_on(self, times):
        for _ in range(times):
            for transfer in list(self.transfers.values()):
                self._move(transfer)
            for at in 0, 1:
                self.turn(at, 1)

    @precondition(lambda self: self.transfers)
    @rule(number=PICKS, times=st.integers(1, 3))
    def move_a_borrow(self, number, times):
        for transfer in pick(list(self.transfers.values()), number) * times:
            self._move(transfer)

    @precondition(lambda self: self.transfers)
    @rule(
        number=PICKS,
        stage=st.sampled_from(["reading", "confirming", "any"]),
        fault=st.sampled_from(["timeout", "cancel", "sender"]),
    )
    def break_a_borrow(self, number, stage, fault):
        for transfer in pick(list(self.transfers.values()), number):
            for _ in range(8 * (stage != "any")):
                if not transfer.chunk or transfer.is_copied != (stage == "confirming"):
                    self.turn(self.workers.index(transfer.sender), 1)
                    self._move(transfer)
            if fault == "sender":  # The receiver hears of it only with the next message.
                self._remove(transfer.sender, transfer.lease)
            elif fault == "cancel":
                self._remove(transfer.receiver, transfer.sequence)
            elif transfer in self.transfers.values():
                self._end(transfer)
        self._settle()

    @precondition(lambda self: self.late_reads)
    @rule()
    def land_a_late_read(self):
        transfer = self.late_reads.pop(0)
        for target in transfer.targets:  # The sender may have put anything there by now.
            transfer.receiver.scribble(transfer.receiver.pool.pages_of(target))
        transfer.receiver.pool.lift_quarantine(transfer.targets)

    @rule(number=PICKS)
    def cancel(self, number):
        for worker, sequence in pick(self._requests(), number):
            self._remove(worker, sequence)

    @precondition(lambda self: any(worker.steps for worker in self.workers))
    @rule(number=PICKS)
    def fail_a_step(self, number):
        for worker in pick([worker for worker in self.workers if worker.steps], number):
            worker.fail_step()
        self._settle()

    @rule(number=PICKS, is_lost=st.booleans(), num_unheard=st.integers(0, 2), source=SOURCES)
    def hand_over(self, number, is_lost, num_unheard, source):
        """The frontend may not have heard of the last tokens."""
        movable = [(w, s) for w, s in self._requests() if s not in self.holders.values()]
        for worker, old in pick(movable, number):
            output = old.tokens[len(old.request.prompt) :]
            request = replace(old.request, output=output[: max(0, len(output) - num_unheard)])
            new = sequence_of(request.known_tokens(), request)
            if is_lost:
                self._remove(worker, old)
            else:
                worker.scheduler.pause(old)
                worker.scheduler.pause(old)
                self.holders[new], source = old, "fetch"
            self._start(self._peer(worker), new, source, request.priority - 1)

    @invariant()
    def blocks_hold_their_tokens_and_each_hold_has_an_owner(self):
        for worker in self.workers:
            late = (read for read in self.late_reads if read.receiver is worker)
            worker.check(quarantined=[block for read in late for block in read.targets])

    def teardown(self):
        """With no more faults everything finishes, and nothing is held."""
        while self.late_reads:
            self.land_a_late_read()
        for _ in range(10 * len(self._requests())):
            before = [worker.scheduler.num_steps for worker in self.workers]
            self.go_on(12)
            while self.late_reads:
                self.land_a_late_read()
            if not any(worker.live or worker.steps for worker in self.workers):
                break
            if before == [worker.scheduler.num_steps for worker in self.workers]:
                self._pass_deadlines()
        self.go_on(self.DEPTH + 2 * self.OVERLAPS)
        self.blocks_hold_their_tokens_and_each_hold_has_an_owner()
        assert not self.transfers
        for worker in self.workers:
            assert (worker.live, list(worker.scheduler.sequences())) == ([], [])
            assert worker.pool.num_used == 0
            assert not worker.scheduler.fairness._root.children

    def _pass_deadlines(self):
        """Two full pools can wait for each other. Only a queued lease and a pause have a limit."""
        for transfer in list(self.transfers.values()):
            if transfer.lease.state is State.WAITING:
                self._remove(transfer.sender, transfer.lease)
        for worker, sequence in self._requests():
            if sequence.state is State.PAUSED:
                self._remove(worker, sequence)

    def _peer(self, worker):
        return self.workers[worker is self.workers[0]]

    def _requests(self):
        return [(worker, s) for worker in self.workers for s in worker.live if s.request]

    def _start(self, worker, sequence, source, priority=0):
        self.now_ms += 1
        self.sources[sequence], sequence.fetches_kv = source, source is not None
        route = Route(priority=priority, fork_points=[5, 9][: self.now_ms % 3])
        if self.IS_SHARED:
            caller = CALLERS[sum(sequence.tokens) % len(CALLERS)]
            route = replace(route, caller=caller, group=str(self.now_ms // 3))
        sequence.apply_route(route, self.now_ms)
        worker.add(sequence)
        self._settle()

    def _remove(self, worker, sequence):
        if transfer := self.transfers.get(sequence):
            self._hang_up(transfer)
        worker.remove(sequence)
        self._release_holder(worker, sequence)

    def _release_holder(self, worker, sequence):
        if holder := self.holders.pop(sequence, None):
            self._remove(self._peer(worker), holder)

    def _settle(self):
        """What the coroutine that owns each sequence does when it is woken."""
        for worker in self.workers:
            for sequence in list(worker.live):
                if sequence.state is State.RECEIVING and sequence not in self.transfers:
                    self._open(worker, sequence)
                if sequence.is_replying:
                    self._release_holder(worker, sequence)
                if sequence.finish_reason:
                    assert sequence.tokens == undisturbed(sequence.request)
                if sequence.finish_reason or sequence.error:
                    assert sequence.error in (None, "broken") or not sequence.request
                    self._remove(worker, sequence)

    def _open(self, worker, sequence):
        buffer = ReceiveBuffer(sequence, worker.scheduler, wake=lambda: None)
        sender, source, tokens = self._peer(worker), self.sources[sequence], buffer.tokens
        if source in ("fetch", "both"):
            tokens = tokens[: BLOCK * sender.scheduler.cache.find(sequence.reusable_hashes).point]
        lease = sequence_of(tokens)
        self.transfers[sequence] = Transfer(worker, sender, sequence, lease, buffer)
        self._start(sender, lease, "fetch" if source == "relay" else None, sequence.priority)
        assert source != "fetch" or lease.num_uncomputed == 0  # A fetch never waits.

    def _move(self, transfer):
        """The next of a chunk's moves: it is announced, read, and confirmed."""
        if transfer not in self.transfers.values():
            return
        buffer, lease = transfer.buffer, transfer.lease
        if transfer.chunk and not transfer.is_copied:
            transfer.copy()
            transfer.is_copied = True
        elif lease not in transfer.sender.live or buffer.point >= len(lease.hashes):
            self._end(transfer)
        elif transfer.chunk:
            if transfer.is_resume_point:
                buffer.accept_resume_point(len(lease.hashes), lease.num_cached)
            else:
                buffer.accept(len(transfer.chunk), lease.num_cached)
            transfer.chunk, transfer.is_copied = [], False
        elif buffer.num_filled < len(lease.hashes):
            ready = lease.blocks[buffer.num_filled : lease.num_full_blocks][:2]
            transfer.chunk = list(zip(ready, buffer.empty_blocks, strict=False))
            transfer.targets = [target for _, target in transfer.chunk]
        elif lease.num_uncomputed == 0:
            targets, pool = buffer.resume_targets(len(lease.hashes)), transfer.sender.pool
            sources = [page for entry in pool.match(targets) for page in pool.pages_of(entry)]
            transfer.chunk = list(zip(sources, chain(*targets.values()), strict=True))
            transfer.targets, transfer.is_resume_point = [t[0] for t in targets.values()], True
        self._settle()

    def _hang_up(self, transfer):
        del self.transfers[transfer.sequence]
        if transfer.chunk and not transfer.is_copied:
            transfer.receiver.pool.quarantine(transfer.targets)
            self.late_reads.append(transfer)
        self._remove(transfer.sender, transfer.lease)

    def _end(self, transfer):
        self._hang_up(transfer)
        if self.sources[transfer.sequence] == "both" and transfer.buffer.is_open:
            self.sources[transfer.sequence] = "compute"
            self._open(transfer.receiver, transfer.sequence)
        else:
            transfer.buffer.close()


@pytest.mark.parametrize("num_examples", [25, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("depth", "overlaps"), [(1, False), (3, False), (1, True)])
@pytest.mark.parametrize(
    "spec", [PLAIN, WINDOWED, RECURRENT, BOTH], ids=["plain", "windowed", "recurrent", "both"]
)
def test_random_traffic_keeps_every_invariant(spec, depth, overlaps, num_examples):
    machine = type("Machine", (Traffic,), {"DEPTH": depth, "SPEC": spec, "OVERLAPS": overlaps})
    limits = settings(max_examples=num_examples * (1 + (spec is PLAIN)), stateful_step_count=30)
    run_state_machine_as_test(machine, settings=limits)


@pytest.mark.parametrize("num_examples", [25, pytest.param(150, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("spec", "depth", "overlaps"),
    [(PLAIN, 1, False), (BOTH, 3, False), (BOTH, 1, True)],
    ids=["plain", "both", "overlapped"],
)
def test_callers_that_take_slots_from_each_other_keep_every_invariant(
    spec, depth, overlaps, num_examples, monkeypatch
):
    monkeypatch.setattr(fairness, "TURN_TOKENS", 2)
    monkeypatch.setattr(fairness, "SLOT_TOKENS", 1)
    options = {"DEPTH": depth, "SPEC": spec, "IS_SHARED": True, "OVERLAPS": overlaps}
    machine = type("Machine", (Traffic,), options)
    limits = settings(max_examples=num_examples, stateful_step_count=30)
    run_state_machine_as_test(machine, settings=limits)
