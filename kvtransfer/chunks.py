"""KV is copied in chunks. Senders, receivers and tiers share this size limit and timeout."""

from baton.runtime.rpc import heartbeats

_CHUNK_BYTES = 32 << 20
_SLOWEST_BYTES_PER_S = 10e6


def max_blocks_per_chunk(block_bytes: int) -> int:
    return max(1, _CHUNK_BYTES // block_bytes)


def read_timeout_s(block_bytes: int, num_blocks: int) -> float:
    return heartbeats.SILENCE_S + num_blocks * block_bytes / _SLOWEST_BYTES_PER_S
