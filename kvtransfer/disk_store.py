"""The disk tier's store: one file for each KV block, at `FOLDER/v1/SLOT/HASH.kv`.

A file holds, in little-endian order:

  8 bytes   `BATON KV`
  4 bytes   the version of this format
  4 bytes   the version of the KV layout
  16 bytes  the block hash
  8 bytes   the XXH3-64 checksum of the block
  the rest  the block

The store is only a cache, so files are never synced, and the folder can be cleared at any time. A
file that is missing, damaged or of another version is logged, and its block is computed again. A
full disk is logged once, and blocks go unsaved until there is room. Hashes depend on the model's
fingerprint, so another model's blocks are never used, and age out. Files are private to the user,
and are not encrypted.
"""

import fcntl
import logging
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import xxhash

from baton.kernels.layout import LAYOUT_VERSION
from baton.runtime.blocks import BlockHash
from baton.runtime.errors import SettingsError
from baton.runtime.host.private_files import make_private, make_private_folder

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sII16sQ")
_FILE_NAME = re.compile(r"([0-9a-f]{32})\.kv")


class DiskStore:
    name = "disk"
    overhead_bytes = _HEADER.size
    guessed_bytes_per_ms = 1e6

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._is_failing = False

    def inventory(self) -> dict[BlockHash, int]:
        found = []
        for path in self._folder.iterdir():
            if match := _FILE_NAME.fullmatch(path.name):
                with suppress(OSError):
                    make_private(path)
                    status = path.stat()
                    found.append((status.st_mtime_ns, bytes.fromhex(match[1]), status.st_size))
        return {block_hash: size for _, block_hash, size in sorted(found)}

    def write(self, block_hash: BlockHash, block: memoryview) -> bool:
        try:
            make_private_folder(self._folder)  # The user may have deleted it.
            with self._path(block_hash).open("wb") as file:
                make_private(file.name, file.fileno())
                file.writelines([_header(block_hash, block), block])
        except OSError as error:
            if not self._is_failing:
                log.warning("blocks are not being saved in %s: %s", self._folder, error.strerror)
            self._is_failing = True
            self.delete(block_hash)
            return False
        self._is_failing = False
        return True

    def read(self, block_hash: BlockHash, into: memoryview) -> bool:
        with suppress(OSError), self._path(block_hash).open("rb") as file:
            header = file.read(_HEADER.size)
            if file.readinto(into) == len(into) and header == _header(block_hash, into):
                return True
        log.warning(
            "%s is missing or damaged, so its block will be computed", self._path(block_hash)
        )
        return False

    def mark_used(self, hashes: Sequence[BlockHash]) -> None:
        for when_ns, block_hash in enumerate(hashes, start=time.time_ns()):
            with suppress(OSError):
                os.utime(self._path(block_hash), ns=(when_ns, when_ns))

    def delete(self, block_hash: BlockHash) -> None:
        with suppress(OSError):
            self._path(block_hash).unlink()

    def _path(self, block_hash: BlockHash) -> Path:
        return self._folder / f"{block_hash.hex()}.kv"


@contextmanager
def open_disk_store(folder: Path, role: str) -> Iterator[DiskStore]:
    """Locks the first free slot in `folder`, such as `v1/decode-0`, and yields its store.

    Slots let workers share a folder. After a restart, a worker of the same role takes the slot.
    """
    for number in count():
        slot = folder / f"v{FORMAT_VERSION}" / f"{role}-{number}"
        try:
            for each in slot.parent, slot:  # A prompt can be recovered from its KV.
                make_private_folder(each)
            lock = os.open(slot, os.O_RDONLY)
        except OSError as error:
            raise SettingsError(
                f"cannot use {folder} for the disk tier ({error.strerror}); "
                "give a --disk-cache-dir that this user can write"
            ) from error
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            continue  # Another worker has this slot.
        except OSError as error:
            raise SettingsError("--disk-cache-dir must be on a disk that has file locks") from error
        else:
            yield DiskStore(slot)
            return
        finally:
            os.close(lock)


def _header(block_hash: BlockHash, block: memoryview) -> bytes:
    checksum = xxhash.xxh3_64_intdigest(block)
    return _HEADER.pack(b"BATON KV", FORMAT_VERSION, LAYOUT_VERSION, block_hash, checksum)
