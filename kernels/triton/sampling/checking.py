"""Tests the sampling kernels at start-up, which also compiles all that a request can launch."""

from collections.abc import Iterable

import numpy as np
import torch

from baton.kernels.triton.sampling import fallback
from baton.kernels.triton.sampling.sampler import DeviceSampler
from baton.kernels.triton.sampling.table import NO_EDITS, SamplingTable, as_words

_INTERPRETED_WIDTH = 5000  # Two chunks.
# The temperature, top-p, min-p and top-k.
_OPTIONS = (0, 1, 0, 0), (1, 1, 0, 0), (2, 0.3, 0, 0), (3, 0.7, 0.05, 20)


def check_sampler(sampler: DeviceSampler, width: int, dtypes: Iterable[torch.dtype]) -> str | None:
    """If its kernels fail on a model's logits, give it the fallback and return a warning."""
    if not (fault := _fault(sampler, width, dtypes)):
        return None
    sampler.sample = fallback.sample
    return f"the Triton sampler {fault}, so PyTorch samples, more slowly"


def _fault(sampler: DeviceSampler, width: int, dtypes: Iterable[torch.dtype]) -> str | None:
    device = sampler.device
    width = width if device.type == "cuda" else min(width, _INTERPRETED_WIDTH)
    values = np.random.default_rng(0).normal(0, 2, (len(_OPTIONS), width))
    for dtype in dtypes:
        logits = torch.from_numpy(values).to(device, dtype)
        expected, logprobs = _trial(DeviceSampler(device, fallback.sample), logits)
        try:
            actual = _trial(DeviceSampler(device, sampler.sample), logits)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler for an unusual card may raise anything.
            summary = str(error).strip().rpartition("\n")[2][:200]
            return f"does not run ({type(error).__name__}: {summary})"
        if actual[0] != expected or not np.allclose(actual[1], logprobs, atol=1e-3):
            return "does not match the reference"
    return None


def _trial(sampler: DeviceSampler, logits: torch.Tensor) -> tuple[object, np.ndarray]:
    """The first row is greedy, and a penalty, a bias and a mask each remove one of its best."""
    table, width = SamplingTable(), logits.shape[1]
    best = np.resize(logits[0].argsort(descending=True, stable=True)[:4].tolist(), 4).tolist()
    sampler.slots.reserve([0])
    slot = sampler.slots.count(table, 0, best[:2], 1, counts_prompt=True)
    mask = np.packbits(np.arange(width + -width % 32) != best[2], bitorder="little")
    biases = as_words(best[3:]) + np.float32(-50).tobytes()
    edits = table.add_words(mask.tobytes()), table.add_words(biases), 1
    for row, options in enumerate(_OPTIONS):
        key = (row + 1) * 0x9E3779B97F4A7C15 % 2**64
        table.sample(row, (key, *options), (slot, 9, 0.5, 0.5, 0, 0), NO_EDITS if row else edits)
    table.score(1, ~1, min(3, width))
    tokens, scores = sampler.start(logits, table).wait()
    return (tokens, scores.is_finite, scores.alternatives), scores.logprobs
