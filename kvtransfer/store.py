"""The seam under a tier: somewhere to keep blocks' bytes by name."""

from collections.abc import Sequence
from typing import Protocol

from baton.runtime.blocks import BlockHash


class BlockStore(Protocol):
    """Only a cache: any block may turn out to be gone. Calls block, and may overlap."""

    name: str
    overhead_bytes: int  # What it adds to each block.
    guessed_bytes_per_ms: float

    def inventory(self) -> dict[BlockHash, int]:
        """What it holds from earlier runs, least recently used first, with the bytes taken."""

    def write(self, name: BlockHash, block: memoryview) -> bool: ...

    def read(self, name: BlockHash, into: memoryview) -> bool:
        """If this fails, `into` may hold anything."""

    def mark_used(self, names: Sequence[BlockHash]) -> None:
        """For the order of a later inventory."""

    def delete(self, name: BlockHash) -> None: ...


class HostStore:
    """This process's own memory, which is worth having below a pool that is on a device."""

    name = "host"
    overhead_bytes = 0
    guessed_bytes_per_ms = 5e6

    def __init__(self) -> None:
        self._blocks: dict[BlockHash, bytes] = {}

    def inventory(self) -> dict[BlockHash, int]:
        return {}

    def write(self, name: BlockHash, block: memoryview) -> bool:
        self._blocks[name] = bytes(block)
        return True

    def read(self, name: BlockHash, into: memoryview) -> bool:
        if block := self._blocks.get(name):
            into[:] = block
        return block is not None

    def mark_used(self, names: Sequence[BlockHash]) -> None:
        pass

    def delete(self, name: BlockHash) -> None:
        self._blocks.pop(name, None)
