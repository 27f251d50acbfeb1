"""Reading tensors from a folder of safetensors files."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from baton.kernels.spec import DTYPES, INT8_BYTES_PER_WEIGHT, Tensor
from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_folder import LFS_POINTER, ModelFolder, lfs_pointer_error

_STORED_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True, slots=True)
class _Entry:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # As safetensors names it.


class Checkpoint:
    def __init__(
        self, folder: ModelFolder, dtype: str, on_progress: Callable[[float], object]
    ) -> None:
        """Matrices come as `dtype`, or with "auto" as saved. Progress runs from 0 to 1."""
        self._folder = folder
        self._entries = {name: entry for file in _files(folder) for name, entry in _list(file)}
        self._dtype, self._converted_to = dtype, DTYPES.get(dtype)
        self._on_progress = on_progress
        self._num_weights = sum(math.prod(entry.shape) for entry in self._entries.values())
        self._num_read = 0
        self._found: set[str] = set()
        self._digests: dict[str, bytes] = {}
        self._dtypes: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def loaded_bytes(self, quantization: str) -> int:
        """What the weights will take in memory."""
        file_bytes = sum(file.stat().st_size for file in {e.file for e in self._entries.values()})
        return bytes_in_memory(self._num_weights, file_bytes, self._dtype, quantization)

    @property
    def matrix_dtypes(self) -> str:
        """Of the matrices read so far."""
        return "+".join(sorted(self._dtypes))

    def digest(self) -> bytes:
        """Of every byte of the tensors read so far, however they are split over files."""
        return xxhash.xxh3_128_digest(b"".join(self._digests[n] for n in sorted(self._digests)))

    def require_all_read(self, optional: tuple[str, ...]) -> None:
        """A tensor that nothing asked for means that the model is not what its config says."""
        for name in sorted(self._entries.keys() - self._found):
            if not name.endswith(optional):
                raise ModelError(
                    f"config.json has no place for {name} in {self._entries[name].file}; "
                    "use the config that came with these weights"
                )

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        tensor = self._read(name, (rows, columns))
        if self._converted_to is not None:
            with np.errstate(over="ignore"):
                tensor = tensor.astype(self._converted_to, copy=False)
            if tensor.dtype == np.float16 and np.isinf(tensor).any():
                raise ModelError(f"{name} has values too large for float16; use --dtype auto")
        self._dtypes.add(tensor.dtype.name)
        return tensor

    def vector(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,))

    def _find(self, name: str, shape: tuple[int, ...]) -> _Entry:
        entry = self._entries.get(name)
        if entry is None:
            raise ModelError(f"the weights in {self._folder.path} lack {name}; fetch them again")
        if entry.shape != shape:
            raise ModelError(
                f"{name} in {entry.file} is {list(entry.shape)}, but config.json implies "
                f"{list(shape)}; use the config that came with these weights"
            )
        if entry.dtype not in _STORED_DTYPES:
            raise ModelError(f"{name} in {entry.file} is {entry.dtype}; use BF16, F16 or F32")
        self._found.add(name)
        return entry

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        entry = self._find(name, shape)
        # Opened for each tensor, so that pages already read do not stay mapped.
        with safe_open(entry.file, "np") as file:
            tensor: Tensor = file.get_tensor(name)
        self._digests[name] = xxhash.xxh3_128_digest(tensor.view(np.uint8).data)
        self._num_read += tensor.size
        self._on_progress(self._num_read / self._num_weights)
        return tensor


class Outline(Checkpoint):
    """Refuses what a `Checkpoint` would from the files' headers, and gives empty tensors."""

    def __init__(self, folder: ModelFolder, dtype: str) -> None:
        super().__init__(folder, dtype, on_progress=lambda _: None)

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self._find(name, shape)
        return np.empty((0,) * len(shape), np.float32)


def bytes_in_memory(num_weights: int, file_bytes: int, dtype: str, quantization: str) -> int:
    if quantization == "int8":
        return round(num_weights * INT8_BYTES_PER_WEIGHT)
    return num_weights * DTYPES[dtype].itemsize if dtype in DTYPES else file_bytes


def _files(folder: ModelFolder) -> list[Path]:
    if (single := folder.path / "model.safetensors").exists():
        return [single]
    shards = folder.json(_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(
            f"{folder.path} has neither model.safetensors nor {_INDEX}; "
            "give a model whose weights are in safetensors format"
        )
    return [folder.path / name for name in sorted({str(name) for name in shards.values()})]


def _list(path: Path) -> list[tuple[str, _Entry]]:
    try:
        with path.open("rb") as raw:
            if raw.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                raise lfs_pointer_error(path)
        with safe_open(path, "np") as file:
            parts = [(name, file.get_slice(name)) for name in file.keys()]  # noqa: SIM118
            return [(n, _Entry(path, tuple(p.get_shape()), p.get_dtype())) for n, p in parts]
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); fetch it again") from error
    except SafetensorError as error:
        problem = one_line(error)
        raise ModelError(f"{path} is cut short or damaged ({problem}); fetch it again") from error
