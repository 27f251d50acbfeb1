"""A back end without weights, for testing everything around the arithmetic.

In place of KV it stores, for each token, a digest of the sequence up to there. The next token
comes from all the digests read back, so a block that is wrong, stale or cut short changes the text.
"""

import time

import numpy as np
from numpy.typing import NDArray

from baton.engine.backend import SamplingInput, Step, calibration_steps
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.sampler import uniform
from baton.kernels.layout import KvMemory
from baton.kernels.model import ScheduledChunk
from baton.kernels.spec import Floats
from baton.runtime.timing import H100_8B, StepWork

Words = NDArray[np.uint32]


class MockBackend:
    def __init__(self, memory: KvMemory, num_token_ids: int, speedup: float = 1.0) -> None:
        self.memory, self.ranks = memory, RankGroup(memory.layout, memory.num_blocks)
        self.progress = 0  # Steps alone: its predictions are right, so none passes for a hang.
        self._num_token_ids, self._speedup = num_token_ids, speedup
        self._block_size = memory.layout.block_size
        slots = memory.bytes.view(np.uint32).reshape(memory.num_blocks, self._block_size, -1)
        # A digest goes at both ends of its token's share of the block.
        self._fronts, self._backs = slots[..., 0], slots[..., -1]
        # Odd, so that no bit of what they multiply is lost. Three for each position.
        weights = _mix(np.arange(3 * self._fronts.size, dtype=np.uint32)) | np.uint32(1)
        self._of_tokens, self._of_fronts, self._of_backs = weights.reshape(-1, 3).T.copy()

    def calibrate(self) -> list[tuple[StepWork, float]]:
        return [(step.work(), self._step_ms(step)) for step in calibration_steps(self.memory)]

    def run(self, step: Step) -> list[int]:
        started = time.perf_counter()
        for span in step.chunks:
            self._write(span)
        for index, reader in step.prompt_scorers.items():
            span = step.chunks[index]
            logits = [self._logits(span.start + n, token) for n, token in enumerate(span.tokens)]
            reader.score_prompt(np.stack(logits), span.start)
        sampled = (span for span in step.chunks if span.wants_logits)
        tokens = [
            self._next_token(*pair) for pair in zip(sampled, step.sampling_inputs, strict=True)
        ]
        time.sleep(max(0.0, started + self._step_ms(step) / 1000 - time.perf_counter()))
        self.progress += 1
        return tokens

    def _step_ms(self, step: Step) -> float:
        return H100_8B.timing.step_ms(*step.work()) / self._speedup

    def _write(self, span: ScheduledChunk) -> None:
        size, start, end = self._block_size, span.start, span.start + len(span.tokens)
        terms = np.array(span.tokens, np.uint32) * self._of_tokens[start:end] + np.uint32(1)
        digests = terms.cumsum(dtype=np.uint32)
        if start:
            digests += self._fronts[span.blocks[(start - 1) // size], (start - 1) % size]
        for first in range(start - start % size, end, size):
            low, high = max(first, start), min(first + size, end)
            place = span.blocks[first // size], slice(low - first, high - first)
            self._fronts[place] = self._backs[place] = digests[low - start : high - start]

    def _next_token(self, span: ScheduledChunk, draw: SamplingInput) -> int:
        token = self._favourite(span, draw)
        if logits_processor := draw.logits_processor:
            logits_processor.see(logits := self._logits(len(draw.tokens), token))
            logits_processor.shape(logits)
            logits_processor.take(token := int(logits.argmax()))
        return token

    def _favourite(self, span: ScheduledChunk, draw: SamplingInput) -> int:
        length, blocks = span.start + len(span.tokens), np.array(span.blocks)
        token = int(self._fronts[blocks].ravel()[:length] @ self._of_fronts[:length])
        token += int(self._backs[blocks].ravel()[:length] @ self._of_backs[:length])
        token ^= token >> 16  # A product's low bits know nothing of its factors' high bits.
        if draw.sampling.temperature > 0:
            token += int(uniform(draw) * self._num_token_ids)
        return token % self._num_token_ids

    def _logits(self, position: int, favourite: int) -> Floats:
        logits = np.random.default_rng([position, favourite]).random(
            self._num_token_ids, np.float32
        )
        logits[favourite] = 5
        return logits


def _mix(words: Words) -> Words:
    """Spreads each bit of a word over all of them."""
    for _ in range(2):
        words = (words ^ (words >> np.uint32(15))) * np.uint32(0x9E3779B1) + np.uint32(1)
    return words ^ (words >> np.uint32(15))
