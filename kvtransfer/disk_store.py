"""Blocks on disk: `FOLDER/v1/SLOT/NAME.kv`, each a header and then the block's bytes.

Nothing is synced. A file that a crash has torn fails its checksum, which only means a recompute.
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
# A mark, the format's and the layout's versions, the block's name, and XXH3-64 of its bytes.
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
        return {name: size for _, name, size in sorted(found)}

    def write(self, name: BlockHash, block: memoryview) -> bool:
        try:
            make_private_folder(self._folder)  # It may have been cleared.
            with self._path(name).open("wb") as file:
                make_private(file.name, file.fileno())
                file.writelines([_header(name, block), block])
        except OSError as error:
            if not self._is_failing:
                log.warning("blocks are not being saved in %s: %s", self._folder, error.strerror)
            self._is_failing = True
            self.delete(name)
            return False
        self._is_failing = False
        return True

    def read(self, name: BlockHash, into: memoryview) -> bool:
        with suppress(OSError), self._path(name).open("rb") as file:
            header = file.read(_HEADER.size)
            if file.readinto(into) == len(into) and header == _header(name, into):
                return True
        log.warning("%s is missing or damaged, so its block will be computed", self._path(name))
        return False

    def mark_used(self, names: Sequence[BlockHash]) -> None:
        for when_ns, name in enumerate(names, start=time.time_ns()):
            with suppress(OSError):
                os.utime(self._path(name), ns=(when_ns, when_ns))

    def delete(self, name: BlockHash) -> None:
        with suppress(OSError):
            self._path(name).unlink()

    def _path(self, name: BlockHash) -> Path:
        return self._folder / f"{name.hex()}.kv"


@contextmanager
def open_disk_store(folder: Path, role: str) -> Iterator[DiskStore]:
    """Workers may be given one folder. Each locks a slot in it, which its successor inherits."""
    for number in count():
        slot = folder / f"v{FORMAT_VERSION}" / f"{role}-{number}"
        try:
            for each in slot.parent, slot:  # KV gives its prompt away.
                make_private_folder(each)
            lock = os.open(slot, os.O_RDONLY)
        except OSError as error:
            raise SettingsError(
                f"cannot use {folder} for the disk tier ({error.strerror}); "
                "give a --disk-cache-dir that this user can write"
            ) from error
        try:
            if _try_lock(lock):
                yield DiskStore(slot)
                return
        finally:
            os.close(lock)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise SettingsError("--disk-cache-dir must be on a disk that has file locks") from error
    return True


def _header(name: BlockHash, block: memoryview) -> bytes:
    checksum = xxhash.xxh3_64_intdigest(block)
    return _HEADER.pack(b"BATON KV", FORMAT_VERSION, LAYOUT_VERSION, name, checksum)
