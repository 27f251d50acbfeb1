"""The kernels that count tokens, and that read each row of logits once, a chunk to a program.

For each row, the scan leaves four arrays in scratch memory, all as floats:

- the logits after penalties, masks and biases, if a filter or logprobs will need them;
- the largest of each group of those, so that a search reads only the groups that matter;
- room for a list of such groups;
- each chunk's largest logit, its total weight, and its winner with that one's score.
"""

import triton
import triton.language as tl

from baton.kernels.triton.sampling.table import RECORD

GROUP = tl.constexpr(64)
CHUNK = tl.constexpr(64 * 64)  # So that a chunk's maxima form one group.
CHUNK_SCRATCH = tl.constexpr(CHUNK.value + 2 * GROUP.value + 32)
RECORD_WORDS = tl.constexpr(RECORD.itemsize // 4)
INFINITY, NO_ID = tl.constexpr(float("inf")), tl.constexpr(2**31 - 1)
(
    _LOGIT_ROW, _KEY, TEMPERATURE, TOP_P, MIN_P, TOP_K, TOKEN,
    _SLOT, _REPETITION, _PRESENCE, _FREQUENCY, _GUESSES_AT, _NUM_GUESSES,
    _MASK_AT, _BIASES_AT, _NUM_BIASES,
) = (tl.constexpr(field[1] // 4) for field in (RECORD.fields or {}).values())  # fmt: skip


@triton.jit
def load_float(word):
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def scratch_of(scratch, row, num_chunks):
    values = scratch + row.to(tl.int64) * num_chunks * CHUNK_SCRATCH
    maxima = values + num_chunks * CHUNK
    return values, maxima, maxima + num_chunks * GROUP, maxima + 2 * num_chunks * GROUP


@triton.jit
def is_filtered(record):
    has_floor = (load_float(record + TOP_P) < 1) | (load_float(record + MIN_P) > 0)
    return (load_float(record + TEMPERATURE) > 0) & (has_floor | (tl.load(record + TOP_K) > 0))


@triton.jit
def weigh(x, best, temperature):
    return tl.exp2((x - best) * (1.4426950408889634 / temperature))


@triton.jit
def waiting_times(tokens, record):
    """Each token's exponential waiting time, from the bits of `random_words`."""
    words = tokens.to(tl.uint32)
    for half in tl.static_range(2):
        words ^= tl.load(record + _KEY + half).to(tl.uint32, bitcast=True)
        words = (words ^ (words >> 16)) * 0x21F0AAAD
        words = (words ^ (words >> 15)) * 0x735A2D97
        words ^= words >> 15
    # Short times win, and 1 - u would round them away, so they come from the logarithm's series.
    u = (words.to(tl.float32) + 0.5) * 2.0**-32
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    rest = ((words ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    return tl.where(u < 1 / 16, series, -tl.log(rest))


@triton.jit
def first_largest(x, tokens):
    largest = tl.max(x)
    return largest, tl.min(tl.where(x == largest, tokens, NO_ID))


@triton.jit(do_not_specialize=["start", "size"])
def count_tokens(table, start, size, counts, counts_stride, BLOCK: tl.constexpr):
    entries = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_entry = entries < size
    tokens = tl.load(table + start + entries, is_entry, 0)
    owners = tl.load(table + start + size + entries, is_entry, 0)
    # A draft may have fewer logits than the model that generated these.
    is_known = is_entry & (tokens < counts_stride)
    places = counts + (owners >> 1).to(tl.int64) * counts_stride + tokens
    tl.atomic_or(places, 1, is_known & (owners % 2 == 1), sem="relaxed")
    tl.atomic_add(places, 2, is_known & (owners % 2 == 0), sem="relaxed")


@triton.jit
def _penalize(x, tokens, seen, table, record):
    guess = tl.load(record + _GUESSES_AT)
    end = guess + tl.load(record + _NUM_GUESSES)
    while guess < end:
        seen += tl.where(tokens == tl.load(table + guess), 2, 0)
        guess += 1
    factor = load_float(record + _REPETITION)
    if factor != 1:  # An approximate quotient would break ties differently from the host.
        x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, factor), x * factor), x)
    term = load_float(record + _FREQUENCY) * (seen >> 1).to(tl.float32)
    return tl.where(seen > 1, x - (load_float(record + _PRESENCE) + term), x)


@triton.jit
def _add_biases(x, tokens, values, biases, num_biases):
    """Registers cannot be indexed, so the chunk goes through memory."""
    tl.store(values + tokens, x)
    tl.debug_barrier()
    done = 0
    while done < num_biases:
        entries = done + tl.arange(0, 512)
        biased = tl.load(biases + entries, entries < num_biases, NO_ID)
        is_own = (biased >= 0) & (biased // CHUNK == tl.program_id(0))
        terms = tl.load(biases + num_biases + entries, is_own, 0).to(tl.float32, bitcast=True)
        sums = tl.load(values + biased, is_own, 0.0) + terms
        tl.store(values + biased, tl.where(terms == -INFINITY, terms, sums), is_own)
        done += 512
    tl.debug_barrier()
    return tl.load(values + tokens)


@triton.jit(do_not_specialize=["width", "start", "is_scored"])
def scan_logits(logits, stride, width, table, start, is_scored, counts, counts_stride, scratch):
    chunk, row, num_chunks = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    record = table + start + row * RECORD_WORDS
    values, maxima, _, parts = scratch_of(scratch, row, num_chunks)
    groups = chunk * GROUP + tl.arange(0, GROUP)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    # Masking by the stride keeps the loads wide, whatever the width of the slice.
    own = logits + tl.load(record + _LOGIT_ROW).to(tl.int64) * stride
    x = tl.load(own + tokens, tokens < stride, 0.0).to(tl.float32)

    slot, mask_at = tl.load(record + _SLOT), tl.load(record + _MASK_AT)
    num_biases, temperature = tl.load(record + _NUM_BIASES), load_float(record + TEMPERATURE)
    if slot >= 0:
        seen = tl.load(counts + slot.to(tl.int64) * counts_stride + tokens)
        x = _penalize(x, tokens, seen, table, record)
    if num_biases > 0:
        x = _add_biases(x, tokens, values, table + tl.load(record + _BIASES_AT), num_biases)
    if mask_at >= 0:
        pairs, is_real = table + mask_at + 2 * groups[:, None], groups[:, None] * GROUP < width
        low = tl.load(pairs, is_real, 0)
        high = tl.load(pairs + 1, groups[:, None] * GROUP + 32 < width, 0)
        bits = tl.where(tokens % GROUP < 32, low, high) >> (tokens % 32)
        x = tl.where(bits & 1 != 0, x, -INFINITY)
    # A maximum would skip a NaN, so it becomes the other value that fails a row.
    x = tl.where(tokens < width, tl.where(x == x, x, INFINITY), -INFINITY)

    group_maxima = tl.max(x, 1)
    peak = tl.max(group_maxima)
    if is_filtered(record) | (is_scored != 0):
        tl.store(values + tokens, x)
        tl.store(maxima + groups, group_maxima)
    total, score, winner = 0.0, 1.0, chunk * CHUNK
    if temperature == 0:
        winner = tl.min(tl.where(x == peak, tokens, NO_ID))
    elif tl.abs(peak) < INFINITY:
        weights = weigh(x, peak, temperature)
        total = tl.sum(weights)
        if is_scored == 0:
            score, winner = first_largest(weights / waiting_times(tokens, record), tokens)
    tl.store(parts + chunk, peak)
    tl.store(parts + num_chunks + chunk, total)
    tl.store(parts + 2 * num_chunks + chunk, score)
    tl.store(parts + 3 * num_chunks + chunk, (winner - chunk * CHUNK).to(tl.float32))


@triton.jit
def merge_chunks(parts, num_chunks, temperature, CHUNKS: tl.constexpr):
    """A row's largest logit, its total weight, and the token that wins if no filter applies."""
    chunks = tl.arange(0, CHUNKS)
    is_chunk = chunks < num_chunks
    peaks = tl.load(parts + chunks, is_chunk, -INFINITY)
    totals = tl.load(parts + num_chunks + chunks, is_chunk, 0.0)
    scores = tl.load(parts + 2 * num_chunks + chunks, is_chunk, 0.0)
    winners = tl.load(parts + 3 * num_chunks + chunks, is_chunk, 0.0).to(tl.int32)
    best = tl.max(peaks)
    factors = tl.where(peaks == best, 1.0, 0.0)
    if (temperature > 0) & (tl.abs(best) < INFINITY):
        factors = weigh(peaks, best, temperature)
    _, winner = first_largest(scores * factors, chunks * CHUNK + winners)
    return best, tl.sum(totals * factors), winner
