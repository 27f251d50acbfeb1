"""A model's tensors by name, with a record of those that have been asked for."""

from collections.abc import Collection, Iterator

import numpy as np
import xxhash

from baton.engine.formats.stored import StoredTensor, list_tensors
from baton.kernels.spec import DTYPES
from baton.runtime.errors import ModelError
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles


class TensorIndex:
    def __init__(self, model: ModelFiles) -> None:
        self._path = model.path
        self._config = "the header" if isinstance(model, GgufModel) else "config.json"
        self._all = {tensor.name: tensor for tensor in list_tensors(model)}
        self._found: dict[str, StoredTensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def find(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[str]
    ) -> StoredTensor:
        """Refuses one that is not as expected. With no `shape`, any will do."""
        tensor = self._all.get(name)
        if tensor is None:
            raise ModelError(f"the weights in {self._path} lack {name}; fetch them again")
        if not tensor.shape or tensor.shape != (shape or tensor.shape):
            raise ModelError(
                f"{name} in {tensor.file} is {list(tensor.shape)}, but {self._config} implies "
                f"{list(shape or '?')}; use the config that came with these weights"
            )
        if tensor.dtype not in dtypes:
            raise ModelError(
                f"{name} in {tensor.file} is {tensor.dtype}; use {', '.join(sorted(dtypes))}"
            )
        self._found[name] = tensor
        return tensor

    def differ(self, first: str, second: str) -> bool:
        """Whether both are there as floats of one shape, with other values. This reads them."""
        one, other = self._all.get(first), self._all.get(second)
        if not (one and other and one.shape == other.shape and one.shape):
            return False
        pairs = zip(one.slabs(), other.slabs(), strict=True)
        are_floats = one.dtype in DTYPES and other.dtype in DTYPES
        return are_floats and any((a.astype(b.dtype) != b).any() for a, b in pairs)

    def require_all_found(self, optional: tuple[str, ...]) -> None:
        """A tensor that nothing asked for means that the model is not what its config says."""
        for name in sorted(self._all.keys() - self._found):
            if not name.endswith(optional):
                raise ModelError(
                    f"{self._config} has no place for {name} in {self._all[name].file}; "
                    "use the config that came with these weights"
                )

    def digest(self) -> bytes:
        """Of every byte of those found, however they are split over files. This reads them."""
        digest = xxhash.xxh3_128()
        for name in sorted(self._found):
            digest.update(self._found[name].dtype.encode())
            for slab in self._found[name].slabs():
                digest.update(np.ascontiguousarray(slab).view(np.uint8).data)
        return digest.digest()
