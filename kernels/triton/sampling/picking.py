"""The kernels that finish a scanned row with its token or its logprobs, and the launch of all.

Top-p needs no threshold. A token is in the nucleus if the heavier ones weigh less than `top_p` of
the total, and the winner among all tokens usually is. If it is not, no lighter one is either, so
the heavier ones race again with the same waiting times. That gives the reference's token, after
1 - ln(top_p) checks on average.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from baton.kernels.sampling import LEAST_EXPONENT
from baton.kernels.triton.sampling import scan
from baton.kernels.triton.sampling.scan import (
    INFINITY,
    MIN_P,
    RECORD_WORDS,
    TEMPERATURE,
    TOKEN,
    TOP_K,
    TOP_P,
    is_filtered,
    load_float,
    merge_chunks,
    scratch_of,
)
from baton.kernels.triton.sampling.shortlists import (
    kth_largest,
    next_likeliest,
    shortlist,
    weight_above,
    winner_above,
)
from baton.kernels.triton.sampling.table import PackedTable

SLAB_ROWS = 256  # Scratch memory is for this many rows at a time.
_SCAN_WARPS, _PICK_WARPS, _TILE_GROUPS = 8, 16, 128
_COUNT_BLOCK = 256
_LEAST_EXPONENT = tl.constexpr(LEAST_EXPONENT)


class SamplingWork(NamedTuple):
    logits: torch.Tensor  # The first columns of a contiguous tensor. They are not changed.
    table: PackedTable
    words: torch.Tensor  # The table's, on the device.
    counts: torch.Tensor  # [slot, token], in whole chunks. The table's cleared slots are zero.
    results: torch.Tensor


@triton.jit
def _filter(token, best, total, record, values, maxima, listed, num_chunks, TILE: tl.constexpr):
    """Given the winner among all tokens, return the winner among those that the filters keep."""
    temperature, top_k = load_float(record + TEMPERATURE), tl.load(record + TOP_K)
    top_p, min_p = load_float(record + TOP_P), load_float(record + MIN_P)
    floor = best + _LEAST_EXPONENT * temperature
    if top_k > 0:
        # The k likeliest tokens are in the k groups with the largest maxima.
        floor = kth_largest(maxima, None, num_chunks, top_k, floor, best, 32)
        count = shortlist(maxima, listed, num_chunks, floor, True)
        floor = kth_largest(values, listed, count, top_k, floor, best, TILE)
        if top_p < 1:
            total = weight_above(values, listed, count, floor, True, best, temperature, TILE)
    if min_p > 0:
        floor = tl.maximum(floor, best + temperature * tl.log(min_p))

    logit = tl.load(values + token)
    is_open = (logit < floor) | ((top_p < 1) & (logit < best))
    while is_open:
        is_below = logit < floor
        bar = tl.maximum(logit, floor)
        count = shortlist(maxima, listed, num_chunks, bar, is_below)
        if logit >= floor:
            heavier = weight_above(values, listed, count, bar, False, best, temperature, TILE)
            is_open = heavier >= top_p * total
        if is_open:
            token = winner_above(
                values, listed, count, bar, is_below, best, temperature, record, TILE
            )
            logit = tl.load(values + token, token >= 0, best)
            is_open = (top_p < 1) & (logit < best)
    return token


@triton.jit(do_not_specialize=["start", "first", "num_sampled", "num_chunks"])
def _pick_tokens(
    table, start, first, num_sampled, scratch, num_chunks, results,
    CHUNKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    record = table + start + row * RECORD_WORDS
    values, maxima, listed, parts = scratch_of(scratch, row, num_chunks)
    best, total, token = merge_chunks(parts, num_chunks, load_float(record + TEMPERATURE), CHUNKS)
    if tl.abs(best) == INFINITY:
        token = -1
    elif is_filtered(record):
        token = _filter(token, best, total, record, values, maxima, listed, num_chunks, TILE)
    forced = tl.load(record + TOKEN)
    token = tl.where((forced >= 0) & (token >= 0), forced, token)
    tl.store(results + first + row, tl.maximum(token, 0))
    tl.store(results + num_sampled + first + row, token)


@triton.jit
def _store_float(word, value):
    tl.store(word, value.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["start", "scores_at", "num_alternatives", "width", "num_chunks"])
def _score_tokens(
    table, start, scores_at, num_alternatives, width, scratch, num_chunks, results,
    CHUNKS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    record = table + start + row * RECORD_WORDS
    score = results + scores_at + row * (2 + 2 * num_alternatives)
    values, maxima, listed, parts = scratch_of(scratch, row, num_chunks)
    best, total, _ = merge_chunks(parts, num_chunks, load_float(record + TEMPERATURE), CHUNKS)
    token, num_wanted = tl.load(record + TOKEN), tl.load(record + TOP_K)
    if token < 0:
        token = tl.load(results + (-1 - token))
    _store_float(score, best)
    _store_float(
        score + 1, tl.load(values + token, token < width, -INFINITY) - best - tl.log(total)
    )
    if num_wanted > 0:
        lowest = best - 256
        floor = kth_largest(maxima, None, num_chunks, num_wanted, lowest, best, 32)
        floor = tl.where(floor > lowest, floor, -INFINITY)
        count = shortlist(maxima, listed, num_chunks, floor, True)
        logit, token, rank = best, -1, 0
        while rank < num_wanted:
            logit, token = next_likeliest(values, listed, count, logit, token, TILE)
            _store_float(score + 2 + rank, logit - best - tl.log(total))
            tl.store(score + 2 + num_alternatives + rank, token)
            rank += 1


def sample(work: SamplingWork) -> None:
    """Count the table's tokens, and write the results of its rows."""
    logits, table, words, counts, results = work
    if table.counted.size:
        grid = (-(-table.counted.size // _COUNT_BLOCK),)
        scan.count_tokens[grid](words, *table.counted, counts, counts.stride(0), _COUNT_BLOCK)
    width, stride, num_sampled = logits.shape[1], logits.stride(0), table.sampled.size
    num_chunks = -(-width // scan.CHUNK.value)
    num_rows = min(max(num_sampled, table.scored.size), SLAB_ROWS)
    size = num_rows * num_chunks * scan.CHUNK_SCRATCH.value
    scratch = torch.empty(size, dtype=torch.float32, device=logits.device)
    shared = scratch, num_chunks, results, max(128, 1 << (stride // scan.CHUNK.value).bit_length())
    for is_scored, section in enumerate((table.sampled, table.scored)):
        for first in range(0, section.size, SLAB_ROWS):
            count = min(SLAB_ROWS, section.size - first)
            start = section.start + first * RECORD_WORDS.value
            scan.scan_logits[num_chunks, count](
                logits, stride, width, words, start, is_scored, counts, counts.stride(0), scratch,
                num_warps=_SCAN_WARPS,
            )  # fmt: skip
            if is_scored:
                scores_at = 2 * num_sampled + first * table.score_words
                _score_tokens[(count,)](
                    words, start, scores_at, table.num_alternatives, width, *shared, 32
                )
            else:
                _pick_tokens[(count,)](
                    words, start, first, num_sampled, *shared, _TILE_GROUPS, num_warps=_PICK_WARPS
                )
