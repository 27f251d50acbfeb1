"""`BlockStore`: the storage behind a KV tier, which keeps each block's bytes under its hash."""

from collections.abc import Sequence
from typing import Protocol

from baton.runtime.blocks import BlockHash


class BlockStore(Protocol):
    """A store is only a cache, so any block may be gone. Calls block, and may run concurrently."""

    name: str
    overhead_bytes: int  # Stored with each block, such as a header.
    guessed_bytes_per_ms: float  # The read speed to assume until one has been measured.

    def inventory(self) -> dict[BlockHash, int]:
        """The blocks left from earlier runs and their sizes, least recently used first."""

    def write(self, block_hash: BlockHash, block: memoryview) -> bool:
        """Returns whether the block was stored."""

    def read(self, block_hash: BlockHash, into: memoryview) -> bool:
        """Returns whether the block was read. After a failure, `into` may hold anything."""

    def mark_used(self, hashes: Sequence[BlockHash]) -> None:
        """Records that these blocks were used, in this order, for a later `inventory`."""

    def delete(self, block_hash: BlockHash) -> None: ...


class HostStore:
    """Keeps blocks in this process's memory, which is useful when the pool is on a GPU."""

    name = "host"
    overhead_bytes = 0
    guessed_bytes_per_ms = 5e6

    def __init__(self) -> None:
        self._blocks: dict[BlockHash, bytes] = {}

    def inventory(self) -> dict[BlockHash, int]:
        return {}

    def write(self, block_hash: BlockHash, block: memoryview) -> bool:
        self._blocks[block_hash] = bytes(block)
        return True

    def read(self, block_hash: BlockHash, into: memoryview) -> bool:
        if block := self._blocks.get(block_hash):
            into[:] = block
        return block is not None

    def mark_used(self, hashes: Sequence[BlockHash]) -> None:
        pass

    def delete(self, block_hash: BlockHash) -> None:
        self._blocks.pop(block_hash, None)
