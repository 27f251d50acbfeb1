"""The sampling kernels in PyTorch, to check them and to replace them if they fail. It sorts."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from baton.kernels.device_memory import upload
from baton.kernels.sampling import LEAST_EXPONENT, random_words
from baton.kernels.triton.sampling.picking import SamplingWork
from baton.kernels.triton.sampling.table import NONE

_SLAB_LOGITS = 1 << 22  # This bounds the memory, which is about 60 bytes for each.


def sample(work: SamplingWork) -> None:
    table, step = work.table, max(1, _SLAB_LOGITS // work.logits.shape[1])
    _count(work)
    sampled, scored = table.records(table.sampled), table.records(table.scored)
    valid, tokens, scores = work.results.tensor_split([len(sampled), 2 * len(sampled)])
    for first in range(0, len(sampled), step):
        tokens[first : first + step] = _pick(work, sampled[first : first + step])
    valid.copy_(tokens.clamp(min=0))
    scores = scores.view(len(scored), table.score_words)
    for first in range(0, len(scored), step):
        _score(work, scored[first : first + step], scores[first : first + step])


def _count(work: SamplingWork) -> None:
    (start, size), stride = work.table.counted, work.counts.shape[1]
    if not size:
        return
    tokens, owners = work.words[start : start + 2 * size].long().view(2, size)
    counts, is_known = work.counts.view(-1), tokens < stride
    places = (owners >> 1) * stride + tokens * is_known
    # A prompt is counted first, and only once.
    counts.scatter_reduce_(0, places, (is_known & (owners % 2 == 1)).int(), "amax")
    counts.index_add_(0, places, 2 * (is_known & (owners % 2 == 0)).int())


def _column(work: SamplingWork, numbers: NDArray[Any]) -> torch.Tensor:
    wide = numbers.astype(np.float32 if numbers.dtype.kind == "f" else np.int64)
    return upload(wide, work.logits.device)[:, None]


def _edit(work: SamplingWork, x: torch.Tensor, record: Any) -> None:
    """Apply one row's penalties, biases and mask, in place."""
    words, width = work.words, len(x)
    if record["slot"] != NONE:
        seen = work.counts[record["slot"], :width]
        for guess in words[record["guesses_at"] :][: record["num_guesses"]]:
            seen = seen + 2 * (torch.arange(width, device=x.device) == guess)
        factor = torch.full_like(x, record["repetition_penalty"])
        x.copy_(torch.where(seen > 0, torch.where(x > 0, x / factor, x * factor), x))
        terms = float(record["presence_penalty"]) + float(record["frequency_penalty"]) * (seen >> 1)
        x -= terms * (seen > 1)
    if count := int(record["num_biases"]):
        tokens, bits = words[record["biases_at"] :][: 2 * count].view(2, count)
        biases = x.new_zeros(width + 1)  # The last is for ids that the model lacks.
        biases[tokens.clamp(-1, width)] = bits.view(torch.float32)
        x.add_(biases[:-1]).masked_fill_(biases[:-1].isneginf(), -torch.inf)
    if record["mask_at"] != NONE:
        ids = torch.arange(width, device=x.device)
        x.masked_fill_(words[record["mask_at"] :][ids // 32] >> ids % 32 & 1 == 0, -torch.inf)


def _pick(work: SamplingWork, records: NDArray[Any]) -> torch.Tensor:
    names = "logit_row", "temperature", "top_p", "min_p", "top_k", "token"
    rows, temperature, top_p, min_p, top_k, forced = (_column(work, records[n]) for n in names)
    x, width = work.logits[rows[:, 0]].float(), work.logits.shape[1]
    for row, record in zip(x, records, strict=True):
        _edit(work, row, record)
    best, tokens = x.max(dim=1, keepdim=True)
    if records["temperature"].any():
        x -= best
        least, floor = LEAST_EXPONENT * temperature, min_p

        def weigh(logits: torch.Tensor) -> torch.Tensor:
            return torch.where(logits >= least, (logits / temperature).exp(), 0)

        if (records["top_p"] < 1).any() or records["top_k"].any():
            ranked = x.sort(dim=1, descending=True).values
            count = torch.where(top_k > 0, top_k, width).clamp(max=width)
            least = least.maximum(ranked.gather(1, count - 1))
            heaviest = weigh(ranked)
            sums = heaviest.cumsum(1, dtype=torch.float64)
            last = (sums < top_p * sums[:, -1:]).sum(1, keepdim=True).clamp(max=width - 1)
            floor = floor.maximum(heaviest.gather(1, last) * (top_p < 1))
        weights = weigh(x)
        weights *= weights >= floor
        keys = (_column(work, half) for half in (records["key"] % 2**32, records["key"] >> 32))
        words = random_words(torch.arange(width, device=x.device), *keys)
        times = -torch.log1p(-(words.double() + 0.5) / 2**32)
        scores, winners = (weights / times).max(dim=1, keepdim=True)
        tokens = torch.where(temperature > 0, torch.where(scores > 0, winners, NONE), tokens)
    is_found = best.isfinite() & (tokens != NONE)
    return torch.where(is_found, torch.where(forced == NONE, tokens, forced), NONE)[:, 0]


def _score(work: SamplingWork, records: NDArray[Any], scores: torch.Tensor) -> None:
    x = work.logits[_column(work, records["logit_row"])[:, 0]].float()
    tokens, count, width = _column(work, records["token"]), work.table.num_alternatives, x.shape[1]
    tokens = torch.where(tokens < 0, work.results[(~tokens).clamp(min=0)], tokens)
    top = x.argsort(dim=1, descending=True, stable=True)[:, :count]
    logprobs = x.log_softmax(1)
    own = torch.where(tokens < width, logprobs.gather(1, tokens.clamp(max=width - 1)), -torch.inf)
    floats = torch.cat([x.amax(1, keepdim=True), own, logprobs.gather(1, top)], dim=1)
    scores.copy_(torch.cat([floats.view(torch.int32), top.int()], dim=1))
