"""The header of a GGUF model: its metadata, and where its tensors lie. None of it is trusted."""

import math
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from baton.runtime.errors import ModelError
from baton.runtime.model_files.folder import refuse_lfs_pointer

PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)

_MAX_HEADER_BYTES = 64 << 20  # The largest vocabularies take 15 MB.
_MAX_ITEMS = 1 << 22  # In all lists together.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9


class TensorType(NamedTuple):
    name: str
    block_weights: int
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),  # Some Q2_K and Q3_K files have it, for odd sizes.
}
_OTHER_TYPES = {16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 21: "IQ3_S", 22: "IQ2_S"}
_OTHER_TYPES |= {23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4"}


@dataclass(frozen=True, slots=True)
class GgufTensor:
    file: Path
    type: TensorType
    shape: tuple[int, ...]  # As NumPy orders it.
    offset: int

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_weights * self.type.block_bytes


@dataclass(frozen=True, slots=True)
class GgufModel:
    path: Path  # Of the first part, if there are several.
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def read_gguf(path: Path) -> GgufModel:
    """Any part of a split model stands for the whole."""
    first, *others = parts = [_read_part(each) for each in _parts(path)]
    if (count := first.metadata.get("split.count", 1)) not in (0, len(parts)):
        raise ModelError(
            f"{path} is one of {count!r:.20} parts; keep them in one folder, "
            "under names that end like -00001-of-00003.gguf"
        )
    tensors = dict(first.tensors)
    for part in others:
        if repeated := tensors.keys() & part.tensors.keys():
            raise ModelError(f"{part.path} repeats {min(repeated)} of another part; fetch it again")
        tensors |= part.tensors
    return GgufModel(first.path, first.metadata, tensors)


def read_gguf_metadata(path: Path) -> GgufModel:
    """With no tensors, and so of a file with any types."""
    return _read_part(_parts(path)[0], with_tensors=False)


def _parts(path: Path) -> list[Path]:
    if not (match := PART.search(path.name)) or not int(match[2]):
        return [path]
    names = (PART.sub(f"-{n + 1:05}-of-{match[2]}", path.name) for n in range(int(match[2])))
    return [path.with_name(name) for name in names]


def _read_part(path: Path, with_tensors: bool = True) -> GgufModel:
    try:
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            return _Header(path, file).parse(with_tensors)
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); fetch it again") from error


class _Header:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._file_bytes = os.fstat(file.fileno()).st_size
        self._bytes_left = min(self._file_bytes, _MAX_HEADER_BYTES)
        self._items_left = _MAX_ITEMS

    def parse(self, with_tensors: bool) -> GgufModel:
        if self._take(4) != b"GGUF":
            raise ModelError(f"{self._path} is not a GGUF file; fetch it again")
        if (version := self._number("I")) not in (2, 3):
            raise ModelError(
                f"{self._path} is GGUF version {version}; use version 2 or 3, little-endian"
            )
        num_tensors, num_keys = self._count(), self._count()
        metadata = {self._text(): self._value(self._number("I")) for _ in range(num_keys)}
        listed = [self._tensor() for _ in range(num_tensors if with_tensors else 0)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is no size")
        end = start = self._file.tell() + -self._file.tell() % alignment
        tensors = {}
        for offset, name, type_, shape in sorted(listed):
            tensor = GgufTensor(self._path, type_, shape, start + offset)
            if tensor.offset < end or name in tensors:
                raise self._damaged(f"{name} overlaps another tensor")
            if (end := tensor.offset + tensor.num_bytes) > self._file_bytes:
                raise self._damaged(f"{name} ends at byte {end:,} of {self._file_bytes:,}")
            tensors[name] = tensor
        return GgufModel(self._path, metadata, tensors)

    def _tensor(self) -> tuple[int, str, TensorType, tuple[int, ...]]:
        name, num_dimensions = repr(self._text()[:80])[1:-1], self._number("I")
        if not 1 <= num_dimensions <= 4:
            raise self._damaged(f"{name} has {num_dimensions} dimensions")
        shape, code = tuple(self._numbers("Q", num_dimensions)[::-1]), self._number("I")
        if (type_ := TENSOR_TYPES.get(code)) is None:
            raise ModelError(
                f"{name} in {self._path} has the type {_OTHER_TYPES.get(code, code)}, which is not "
                f"supported; choose a file of {', '.join(t.name for t in TENSOR_TYPES.values())}"
            )
        if shape[-1] % type_.block_weights or 0 in shape:
            raise self._damaged(f"{name} is {list(shape)}, which {type_.name} cannot hold")
        return self._number("Q"), name, type_, shape

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1)[0]
        return self._values(self._number("I"), self._count())

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the type {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _text(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        if (count := self._number("Q")) > self._items_left:
            raise self._damaged(f"it claims a list of {count:,}")
        self._items_left -= count
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def _take(self, num_bytes: int) -> bytes:
        self._bytes_left -= num_bytes
        if self._bytes_left < 0:
            raise self._damaged("its header has no end")
        return self._file.read(num_bytes)

    def _damaged(self, problem: str) -> ModelError:
        return ModelError(f"{self._path} is cut short or damaged ({problem}); fetch it again")
