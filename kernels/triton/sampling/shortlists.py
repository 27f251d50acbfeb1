"""Searches that one program makes in a row, reading only the groups on a shortlist.

Each takes the row's `values`, the `listed` groups and their `count`, and reads `TILE` at a time.
"""

import triton
import triton.language as tl

from baton.kernels.triton.sampling.scan import (
    GROUP,
    INFINITY,
    NO_ID,
    first_largest,
    waiting_times,
    weigh,
)


@triton.jit
def _exceeds(x, floor, is_floor_kept):
    return tl.where(is_floor_kept, x >= floor, x > floor)


@triton.jit
def shortlist(maxima, listed, num_chunks, floor, is_floor_kept):
    """List the groups that have a logit above `floor`, in order, and return their number."""
    count, done, num_groups = 0, 0, num_chunks * GROUP
    tl.debug_barrier()  # Other threads may still be reading the last list.
    while done < num_groups:
        groups = done + tl.arange(0, 2048)
        largest = tl.load(maxima + groups, groups < num_groups, 0.0)
        is_listed = (groups < num_groups) & _exceeds(largest, floor, is_floor_kept)
        places = count + tl.cumsum(is_listed.to(tl.int32), 0)
        tl.store(listed + places - 1, groups.to(tl.float32), is_listed)
        count, done = tl.max(places), done + 2048
    tl.debug_barrier()
    return count


@triton.jit
def _read(values, listed, count, done, TILE: tl.constexpr):
    """The next logits and their tokens. With no list, the groups are the first `count`."""
    groups = done + tl.arange(0, TILE)[:, None]
    is_listed = groups < count
    if listed is not None:
        groups = tl.load(listed + groups, is_listed, 0.0).to(tl.int32)
    tokens = groups * GROUP + tl.arange(0, GROUP)[None, :]
    return tl.load(values + tokens, is_listed, -INFINITY), tl.where(is_listed, tokens, NO_ID)


@triton.jit
def kth_largest(values, listed, count, k, low, high, TILE: tl.constexpr):
    """Bisect for it, or for `low` if it is lower. Both bounds jump to the nearest value."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((low < middle) & (middle < high), middle, low)
        num_above, next_above, next_below, done = 0, high, low, 0
        while done < count:
            x, _ = _read(values, listed, count, done, TILE)
            num_above += tl.sum((x > middle).to(tl.int32))
            next_above = tl.minimum(next_above, tl.min(tl.where(x > middle, x, high)))
            next_below = tl.maximum(next_below, tl.max(tl.where(x > middle, low, x)))
            done += TILE
        low = tl.where(num_above >= k, next_above, low)
        high = tl.where(num_above >= k, high, next_below)
    return low


@triton.jit
def weight_above(
    values, listed, count, floor, is_floor_kept, best, temperature, TILE: tl.constexpr
):
    sums, done = tl.zeros([TILE, GROUP], tl.float32), 0
    while done < count:
        x, _ = _read(values, listed, count, done, TILE)
        sums += tl.where(_exceeds(x, floor, is_floor_kept), weigh(x, best, temperature), 0.0)
        done += TILE
    return tl.sum(sums)


@triton.jit
def winner_above(
    values, listed, count, floor, is_floor_kept, best, temperature, record, TILE: tl.constexpr
):
    """The token above `floor` with the most weight for its waiting time, or -1 if there is none."""
    best_score, winner, done = 0.0, -1, 0
    while done < count:
        x, tokens = _read(values, listed, count, done, TILE)
        scores = weigh(x, best, temperature) / waiting_times(tokens, record)
        is_kept = _exceeds(x, floor, is_floor_kept)
        score, token = first_largest(tl.where(is_kept, scores, 0.0), tokens)
        winner = tl.where(score > best_score, token, winner)
        best_score, done = tl.maximum(best_score, score), done + TILE
    return winner


@triton.jit
def next_likeliest(values, listed, count, last_logit, last_token, TILE: tl.constexpr):
    """The logit and token that follow the last ones, by falling logit and then by rising id."""
    next_logit, next_token, done = last_logit, NO_ID, 0
    while done < count:
        x, tokens = _read(values, listed, count, done, TILE)
        is_left = _exceeds(-x, -last_logit, tokens > last_token)
        logit, token = first_largest(
            tl.where(is_left, x, -INFINITY), tl.where(is_left, tokens, NO_ID)
        )
        is_next = (next_token == NO_ID) | (logit > next_logit)
        next_logit = tl.where(is_next, logit, next_logit)
        next_token, done = tl.where(is_next, token, next_token), done + TILE
    return next_logit, next_token
