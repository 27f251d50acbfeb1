"""Names a shard's packed weights by all that decides their bytes, and gets the host's copy."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path

import xxhash

import baton.engine.formats
import baton.engine.models
import baton.kernels
import baton.runtime.model_files
from baton.engine.formats.tensor_index import TensorIndex
from baton.runtime.errors import ModelError, SettingsError
from baton.runtime.host import huge_pages
from baton.runtime.host.registry import HostSlot
from baton.runtime.host.weight_cache import Pack, WeightCache
from baton.runtime.settings.commands import LLMSettings
from baton.runtime.settings.engine import ComputeSection

log = logging.getLogger(__name__)

# The code between a model's files and its panels. In a clone it changes within one version.
_PACKAGES = baton.runtime.model_files, baton.engine.formats, baton.engine.models, baton.kernels


class SharedWeights:
    def __init__(
        self,
        settings: ComputeSection,
        tensors: TensorIndex,
        recipe: tuple[object, ...],
        on_progress: Callable[[float], object],
    ) -> None:
        """`recipe` is every setting and config value that decides what is made of `tensors`."""
        self._cache, self._tensors, self._on_progress = _cache_of(settings), tensors, on_progress
        self._recipe = repr((recipe, tensors.describe(), version("baton-serve"), _code_digest()))
        self._hashing: Future[bytes] | None = None

    @cached_property
    def source_digest(self) -> bytes:
        """A hash of every byte, since neither sizes nor times show that a file is unchanged."""
        return self._hashing.result() if self._hashing else self._tensors.digest()

    def start_hashing(self) -> None:
        """Compute `source_digest` on a thread, while the weights are uploaded to a GPU."""
        thread = ThreadPoolExecutor(1, "hashing")
        self._hashing = thread.submit(self._tensors.digest)
        thread.shutdown(wait=False)

    def expected_name(self, library: Path, num_bytes: int) -> str | None:
        """A name that is equal among the workers that will share a copy, or None if none will.

        It is for planning memory, which comes before any weights are read.
        """
        if not self._cache.max_bytes:
            return None
        if obstacle := self._cache.obstacle(num_bytes):
            log.warning("this worker keeps its own copy of the weights: %s", obstacle)
            self._cache.trim()
            return None
        files = sorted((s.st_dev, s.st_ino, s.st_ctime_ns) for s in self._tensors.file_statuses())
        return self._key(library, (files, self._cache.folder.absolute()))

    def map(self, slot: HostSlot, library: Path, num_bytes: int, pack: Pack) -> memoryview | None:
        """Returns None if the weights must stay in this process's own memory."""

        def pack_unchanged() -> Iterator[memoryview]:
            yield from pack()
            if self._tensors.digest() != self.source_digest:
                raise ModelError("the model's files changed while they were read; start again")

        key = self._key(library, self.source_digest)
        try:
            mapped = self._cache.map(key, num_bytes, pack_unchanged, self._on_progress)
        except OSError as error:
            problem = (
                f"cannot use {self._cache.folder} ({error.strerror}); "
                "change --weight-cache-dir or --weight-cache-size"
            )
            slot.note_unshared()
            with slot.planning_memory() as budget:
                if budget.unreserved_bytes + budget.draining_bytes < 0:
                    raise SettingsError(
                        f"the weights fit in memory only if workers share them, but they {problem}"
                    ) from error
            log.warning("this worker keeps its own copy of the weights: %s", problem)
            return None
        if not huge_pages.lacks_huge_pages(mapped):
            return mapped
        if copy := huge_pages.shared_copy(mapped, partial(slot.open_memory_file, f"baton-{key}")):
            return copy
        if copy := huge_pages.private_copy(mapped):
            log.info("this worker copies the weights, as this system shares no huge pages")
            slot.note_unshared()
        return copy or mapped

    def _key(self, library: Path, source: object) -> str:
        parts = self._recipe, source, xxhash.xxh3_128_digest(library.read_bytes())
        return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def can_share(settings: LLMSettings, num_bytes: int) -> bool:
    """Whether CPU workers on the native path would share weights of this size."""
    is_packed = settings.reads_weights and settings.kernels in ("auto", "native")
    return is_packed and not _cache_of(settings).obstacle(num_bytes)


def _cache_of(settings: ComputeSection) -> WeightCache:
    return WeightCache(settings.weight_cache_dir, settings.weight_cache_size)


@cache
def _code_digest() -> bytes:
    folders = (Path(package.__path__[0]) for package in _PACKAGES)
    files = (file for folder in folders for file in sorted(folder.rglob("*.py")))
    return xxhash.xxh3_128_digest(b"".join(file.read_bytes() for file in files))
