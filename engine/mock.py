"""A back end without weights, for testing everything but the arithmetic.

In place of a token's KV it stores a digest of the sequence up to that token. The next token is
derived from all the digests in the blocks, so a wrong, stale or partial block changes the text.
So does a window block, if the model has them. If it has a recurrent state, each digest goes on from
the one in that state.
"""

import time

import numpy as np
from numpy.typing import NDArray

from baton.engine.backend import Sampled, SamplingInput, Step
from baton.engine.calibration import calibration_steps
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.rows import random_key
from baton.kernels.dtypes import Floats
from baton.kernels.layout import KvMemory, Pages
from baton.kernels.model import ScheduledChunk, StateAccess
from baton.runtime.timing import H100_8B, StepWork

Words = NDArray[np.uint32]


class MockBackend:
    runs_ahead, waited_ms = False, 0.0

    def __init__(self, memory: KvMemory, num_token_ids: int, speedup: float = 1.0) -> None:
        self.memory, self.ranks = memory, RankGroup(memory.layout, memory.num_blocks)
        # Counts whole steps. They take as long as predicted, so none looks like a hang.
        self.progress = 0
        self.expert_share = H100_8B.timing.expert_share
        self.error_rate = 0.0  # As a draft, it gets this share of tokens wrong.
        self._num_token_ids, self._speedup = num_token_ids, speedup
        self._block_size = memory.layout.block_size
        self._words = memory.bytes.view(np.uint32).reshape(memory.num_blocks, -1)
        self._tables = [self._ends_of_tokens(n) for n in range(memory.layout.num_tables)]
        # Three factors for each position. They are odd, so multiplying loses no bits.
        factors = _mix(np.arange(3 * self._tables[0][0].size, dtype=np.uint32)) | np.uint32(1)
        factors = factors.reshape(-1, 3).T.copy()
        self._token_factors, self._front_factors, self._back_factors = factors

    def calibrate(self) -> list[tuple[StepWork, float]]:
        return [(step.work(), self._step_ms(step)) for step in calibration_steps(self.memory)]

    def run(self, step: Step) -> Sampled:
        started = time.perf_counter()
        for chunk in step.chunks:
            self._write(chunk)
        for index, scorer in step.prompt_scorers.items():
            chunk = step.chunks[index]
            logits = [self._logits(chunk.start + n, token) for n, token in enumerate(chunk.tokens)]
            scorer.score_prompt(np.stack(logits), chunk.start)
        sampled = (chunk for chunk in step.chunks if chunk.wants_logits)
        pairs = zip(sampled, step.sampling_inputs, strict=True)
        tokens = [self._sample(*pair) for pair in pairs]
        time.sleep(max(0.0, started + self._step_ms(step) / 1000 - time.perf_counter()))
        self.progress += 1
        return tokens

    def _step_ms(self, step: Step) -> float:
        return H100_8B.timing.step_ms(*step.work()) / self._speedup

    def _ends_of_tokens(self, table: int) -> tuple[Words, Words]:
        """A digest is stored at both ends of its token's bytes, to expose partial copies."""
        layout = self.memory.layout
        used = sum(layout.layer_bytes(n) for n, at in enumerate(layout.places) if at.table == table)
        slots = self._words[:, : used // 4].reshape(len(self._words), self._block_size, -1)
        return slots[..., 0], slots[..., -1]

    def _write(self, chunk: ScheduledChunk) -> None:
        size, start, end = self._block_size, chunk.start, chunk.start + len(chunk.tokens)
        terms = np.array(chunk.tokens, np.uint32) * self._token_factors[start:end] + np.uint32(1)
        if chunk.state:
            digests = self._scan(chunk.state, start, terms)
        else:
            digests = terms.cumsum(dtype=np.uint32)
            if start:
                digests += self._tables[0][0][chunk.blocks[(start - 1) // size], (start - 1) % size]
        for first in range(start - start % size, end, size):
            low, high, index = max(first, start), min(first + size, end), first // size
            window = chunk.window_blocks[index - len(chunk.blocks)] if chunk.window_blocks else ()
            for table, page in enumerate((chunk.blocks[index], *window)):
                (fronts, backs), place = (
                    self._tables[table],
                    (page, slice(low - first, high - first)),
                )
                fronts[place] = backs[place] = digests[low - start : high - start] + table

    def _scan(self, access: StateAccess, start: int, terms: Words) -> Words:
        """The state is the latest digest, at both ends of each page. The log has one term a row."""
        layout, first = self.memory.layout, start - access.num_replayed
        size, page_size = layout.state_offsets[-1], self._words.shape[1]
        edges = np.arange(0, size, page_size)
        marks = np.concatenate([edges, np.minimum(edges + page_size, size) - 1]).astype(np.uint32)
        logged = self._locate(access.log, np.arange(access.num_replayed) * layout.log_offsets[-1])
        digests = np.concatenate([self._words[logged], terms]).cumsum(dtype=np.uint32)
        if access.source:
            found = self._words[self._locate(access.source, marks)] - marks
            digests += found[0] if (found == found[0]).all() else _mix(found).sum(dtype=np.uint32)
        for position, pages in access.saves:
            self._words[self._locate(pages, marks)] = digests[position - first - 1] + marks
        if access.log:
            unsaved = terms[access.saves[-1][0] - start :]
            rows = np.arange(len(unsaved)) * layout.log_offsets[-1]
            self._words[self._locate(access.log, rows)] = unsaved
        return digests[access.num_replayed :]

    def _locate(self, pages: Pages, words: NDArray[np.integer]) -> tuple[NDArray[np.integer], ...]:
        index, offset = np.divmod(words, self._words.shape[1])
        return np.array(pages, np.int64)[index], offset

    def _sample(self, chunk: ScheduledChunk, inputs: SamplingInput) -> list[int]:
        tokens = [self._next_token(chunk, inputs)]
        while inputs.proposals and inputs.proposals[0] == tokens[-1]:
            tokens.append(self._next_token(chunk, inputs := inputs.after_proposal()))
        return tokens

    def _next_token(self, chunk: ScheduledChunk, inputs: SamplingInput) -> int:
        token = self._likeliest_token(chunk, inputs)
        if processor := inputs.logits_processor:
            processor.save_raw_logits(logits := self._logits(len(inputs.tokens), token))
            processor.apply(logits)
            token = int(logits.argmax())
        return inputs.accept(token)

    def _likeliest_token(self, chunk: ScheduledChunk, inputs: SamplingInput) -> int:
        length = chunk.positions.stop - len(inputs.proposals)
        token = self._attend(0, chunk.blocks, 0, range(length))
        skipped = (len(chunk.blocks) - len(chunk.window_blocks)) * self._block_size
        window = range(max(length - self.memory.layout.window_size, 0), length)
        for table, pages in enumerate(zip(*chunk.window_blocks, strict=True), 1):
            token += self._attend(table, pages, skipped, window)
        token ^= token >> 16  # Mix in the high bits, which the modulo below could ignore.
        if inputs.sampling.temperature > 0:
            token += random_key(inputs)
        if self.error_rate and token // self._num_token_ids % 100 < 100 * self.error_rate:
            token += 1
        return token % self._num_token_ids

    def _attend(self, table: int, pages: Pages, first: int, seen: range) -> int:
        """`first` is the position at which the pages start."""
        (fronts, backs), rows = self._tables[table], np.array(pages)
        here, factors = slice(seen.start - first, seen.stop - first), slice(seen.start, seen.stop)
        token = int(fronts[rows].ravel()[here] @ self._front_factors[factors])
        return token + int(backs[rows].ravel()[here] @ self._back_factors[factors])

    def _logits(self, position: int, likeliest: int) -> Floats:
        rng = np.random.default_rng([position, likeliest])
        logits = rng.random(self._num_token_ids, np.float32)
        logits[likeliest] = 5
        return logits


def _mix(words: Words) -> Words:
    """An integer hash: each output bit depends on every input bit."""
    for _ in range(2):
        words = (words ^ (words >> np.uint32(15))) * np.uint32(0x9E3779B1) + np.uint32(1)
    return words ^ (words >> np.uint32(15))
