"""Each sequence's recurrent state, and the checkpoints that it leaves in the prefix cache."""

from dataclasses import dataclass, field

from baton.engine.block_pool import BlockPool
from baton.engine.cache.spec import CacheSpec
from baton.engine.sequence import Sequence
from baton.kernels.model import StateAccess
from baton.runtime.blocks import BlockHash
from baton.runtime.resume_points import checkpoint_hash


@dataclass(slots=True)
class _Held:
    checkpoint: int | None  # If set, the next step reads this, and not `own`.
    own: int | None = None  # What each step writes.
    incoming: int | None = None  # What a fetch writes.
    saving: dict[int, int] = field(default_factory=dict)  # The step's checkpoints, by point.
    log: list[int] = field(default_factory=list)
    num_logged: int = 0  # Accepted proposals, by which the state lags behind the KV.
    rolling: list[BlockHash] = field(default_factory=list)  # The reply's last checkpoints.
    following: "_Held | None" = None  # For a step that is queued behind the one in flight.


class StateCache:
    """A checkpoint is only a cache, so none is saved unless the pool has room for it."""

    def __init__(self, pool: BlockPool, spec: CacheSpec) -> None:
        self._pool, self._size, self._row_size = pool, spec.pages.state, spec.pages.log_row
        self._held: dict[Sequence, _Held] = {}

    def pages_to_admit(self, sequence: Sequence, point: int, fetches: bool) -> int:
        return self._size * (1 + fetches) * (point * sequence.block_size < len(sequence.tokens))

    def admit(self, sequence: Sequence, checkpoint: int | None, fetches: bool) -> None:
        held = self._held[sequence] = _Held(checkpoint)
        if sequence.num_uncomputed:
            held.own = self._pool.allocate_one(self._size)
            held.incoming = self._pool.allocate_one(self._size) if fetches else None

    def incoming(self, sequence: Sequence) -> list[int]:
        return _present(self._held[sequence].incoming)

    def accept_incoming(self, sequence: Sequence) -> None:
        """The state at the sequence's new point has arrived. A later one may follow."""
        held, name = self._held[sequence], _name_at(sequence, sequence.num_full_blocks)
        assert held.incoming is not None
        self._pool.release(_present(held.checkpoint))
        held.checkpoint, held.incoming = self._pool.publish(held.incoming, name), None
        if sequence.num_full_blocks < len(sequence.reusable_hashes):
            held.incoming = self._allocate_if_room()

    def drop_incoming(self, sequence: Sequence) -> None:
        self._pool.release(self.incoming(sequence))
        self._held[sequence].incoming = None

    def begin_step(self, sequence: Sequence, num_tokens: int) -> None:
        held, end = self._held[sequence], sequence.num_computed + num_tokens
        held.saving = self._checkpoints_in(sequence, sequence.num_computed - held.num_logged, end)

    def begin_following_step(self, sequence: Sequence, num_tokens: int, num_in_flight: int) -> None:
        """If the step in flight ends at a checkpoint, the following one must write elsewhere."""
        held, start = self._held[sequence], sequence.num_computed + num_in_flight
        point, rest = divmod(start, sequence.block_size)
        will_reply = sequence.is_replying or start == len(sequence.tokens)
        is_wanted = rest == 0 and (point in sequence.forks or will_reply)
        following = held.following = _Held(None, held.own)
        if is_wanted and self._can_spare(self._size):
            following.checkpoint, following.own = held.own, self._pool.allocate_one(self._size)
        following.saving = self._checkpoints_in(sequence, start, start + num_tokens)

    def make_room_to_log(self, sequence: Sequence, num_rows: int) -> int:
        """Returns how many proposals the log can take."""
        log = self._held[sequence].log
        if self._can_spare(missing := num_rows * self._row_size - len(log)):
            log += self._pool.allocate(missing)
        return len(log) // self._row_size

    def access(self, sequence: Sequence, start: int, num_tokens: int) -> StateAccess:
        """For the sequence's newest step."""
        held, pages_of = self._held[sequence], self._pool.pages_of
        held = held.following or held
        assert held.own is not None
        source = pages_of(held.own if held.checkpoint is None else held.checkpoint)
        saves = [(n * sequence.block_size, pages_of(entry)) for n, entry in held.saving.items()]
        saves.append((start + num_tokens, pages_of(held.own)))
        return StateAccess(source if start else (), saves, tuple(held.log), held.num_logged)

    def end_step(self, sequence: Sequence, num_accepted: int) -> None:
        """Publish the step's checkpoints. The sequence has its new tokens by now."""
        held = self._held[sequence]
        self._pool.release(_present(held.checkpoint))
        for point, entry in held.saving.items():
            self._pool.release([self._publish(sequence, point, entry)])
        if held.saving or held.checkpoint is not None:  # An earlier fork serves more prompts.
            forks = sorted(each for each in sequence.forks if 0 < each <= sequence.num_full_blocks)
            for point in reversed(forks):
                self._pool.reorder(_name_at(sequence, point), evict_first=False)
        held.checkpoint, held.saving, held.num_logged = None, {}, num_accepted
        self._pool.release(held.log[num_accepted * self._row_size :])
        del held.log[num_accepted * self._row_size :]
        point, rest = divmod(sequence.num_computed - num_accepted, sequence.block_size)
        if following := held.following:
            if following.checkpoint is not None:
                held.checkpoint = self._publish(sequence, point, following.checkpoint)
            held.own, held.saving, held.following = following.own, following.saving, None
            return
        goes_on = sequence.num_uncomputed > 0 and not sequence.finish_reason
        is_wanted = rest == 0 and (point in sequence.forks or sequence.is_replying)
        if is_wanted and (not goes_on or self._can_spare(self._size)):
            assert held.own is not None
            held.checkpoint = self._publish(sequence, point, held.own)
            held.own = self._pool.allocate_one(self._size) if goes_on else None

    def take(self, sequence: Sequence) -> list[int]:
        """Forget the sequence, and return the entries to release."""
        held = self._held.pop(sequence)
        whole = _present(held.checkpoint, held.own, held.incoming)
        if following := held.following:
            whole += {*_present(following.own), *following.saving.values()}.difference(whole)
        return [*whole, *held.saving.values(), *held.log]

    def _checkpoints_in(self, sequence: Sequence, start: int, end: int) -> dict[int, int]:
        """Allocate those that fall inside a step. One at its end needs no copy."""
        first, last = start // sequence.block_size + 1, (end - 1) // sequence.block_size
        if first > last:
            return {}
        wanted, saving = {*sequence.forks, last} if sequence.is_replying else sequence.forks, {}
        for point in sorted(each for each in wanted if first <= each <= last):
            is_new = _name_at(sequence, point) not in self._pool
            if is_new and (entry := self._allocate_if_room()) is not None:
                saving[point] = entry
        return saving

    def _publish(self, sequence: Sequence, point: int, entry: int) -> int:
        """A reply's checkpoint replaces its earlier ones.

        The one just before stays until there is need of its pages, because the frontend may move or
        stop the reply at a token that is behind this worker.
        """
        name, rolling = _name_at(sequence, point), self._held[sequence].rolling
        if point not in sequence.forks and name not in self._pool:
            rolling.append(name)
            if len(rolling) > 2:
                self._pool.discard(rolling.pop(0))
            if len(rolling) == 2:
                self._pool.reorder(rolling[0], evict_first=True)
        return self._pool.publish(entry, name)

    def _can_spare(self, num_pages: int) -> bool:
        """Pages that stay pinned into the next step must not cause a preemption there."""
        return self._pool.can_allocate(num_pages + self._size)

    def _allocate_if_room(self) -> int | None:
        has_room = self._pool.can_allocate(self._size)
        return self._pool.allocate_one(self._size) if has_room else None


def _name_at(sequence: Sequence, point: int) -> BlockHash:
    return checkpoint_hash(sequence.hashes[point - 1])


def _present(*entries: int | None) -> list[int]:
    return [each for each in entries if each is not None]
