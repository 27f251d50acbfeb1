"""A back end without weights, for testing everything around the arithmetic.

In place of KV it stores, for each token, a digest of the sequence up to there. The next token
comes from all the digests read back, so a block that is wrong, stale or cut short changes the text.
"""

import time

import numpy as np
from numpy.typing import NDArray

from baton.engine.backend import Draw, Step, calibration_steps
from baton.engine.sampler import uniform
from baton.kernels.layout import KvMemory
from baton.kernels.model import Span
from baton.runtime.timing import H100_8B, Work

Words = NDArray[np.uint32]


class MockBackend:
    def __init__(self, memory: KvMemory, num_token_ids: int, speedup: float = 1.0) -> None:
        self.memory = memory
        self._num_token_ids, self._speedup = num_token_ids, speedup
        self._block_size = memory.layout.block_size
        slots = memory.bytes.view(np.uint32).reshape(memory.num_blocks, self._block_size, -1)
        # A digest goes at both ends of its token's share of the block.
        self._fronts, self._backs = slots[..., 0], slots[..., -1]

    def calibrate(self) -> list[tuple[Work, float]]:
        return [(step.work(), self._step_ms(step)) for step in calibration_steps(self.memory)]

    def run(self, step: Step) -> list[int]:
        started = time.perf_counter()
        for span in step.spans:
            self._write(span)
        sampled = (span for span in step.spans if span.wants_logits)
        tokens = [self._next_token(*pair) for pair in zip(sampled, step.draws, strict=True)]
        time.sleep(max(0.0, started + self._step_ms(step) / 1000 - time.perf_counter()))
        return tokens

    def _step_ms(self, step: Step) -> float:
        return H100_8B.timing.step_ms(*step.work()) / self._speedup

    def _write(self, span: Span) -> None:
        positions = np.arange(span.start, span.start + len(span.tokens), dtype=np.uint32)
        digests = _mix(_mix(positions) + np.array(span.tokens, np.uint32)).cumsum(dtype=np.uint32)
        if span.start:
            block, slot = divmod(span.start - 1, self._block_size)
            digests += self._fronts[span.blocks[block], slot]
        places = np.array(span.blocks)[positions // self._block_size], positions % self._block_size
        self._fronts[places] = self._backs[places] = digests

    def _next_token(self, span: Span, draw: Draw) -> int:
        length, blocks = span.start + len(span.tokens), np.array(span.blocks)
        stored = (_mix(self._fronts[blocks]) + self._backs[blocks]).ravel()[:length]
        token = int(_mix(stored + np.arange(length, dtype=np.uint32)).sum())
        if draw.sampling.temperature > 0:
            token += int(uniform(draw) * self._num_token_ids)
        return token % self._num_token_ids


def _mix(words: Words) -> Words:
    """Spreads each bit of a word over all of them."""
    for _ in range(2):
        words = (words ^ (words >> np.uint32(15))) * np.uint32(0x9E3779B1) + np.uint32(1)
    return words ^ (words >> np.uint32(15))
