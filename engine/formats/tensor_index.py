"""Looks up a model's tensors by name, checks them, and records which ones are in use."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import xxhash

from baton.engine.formats.tensor_files import StoredTensor, list_tensors
from baton.kernels.spec import DTYPES
from baton.runtime.errors import ModelError
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles


class TensorIndex:
    def __init__(self, model: ModelFiles, rename: Callable[[str], str] = str) -> None:
        """`rename` maps a name in the files to the name by which it is looked up."""
        self._path = model.path
        self._config = "the header" if isinstance(model, GgufModel) else "config.json"
        self._all = {rename(tensor.name): tensor for tensor in list_tensors(model)}
        self._found: dict[str, StoredTensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def find(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Collection[str]
    ) -> StoredTensor:
        """Raise if the tensor is missing, or has another dtype or shape. None allows any shape."""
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
        """Read both tensors, and say whether they are floats of one shape with unequal values."""
        one, other = self._all.get(first), self._all.get(second)
        if not (one and other and one.shape == other.shape and one.shape):
            return False
        pairs = zip(one.slabs(), other.slabs(), strict=True)
        are_floats = one.dtype in DTYPES and other.dtype in DTYPES
        return are_floats and any((a.astype(b.dtype) != b).any() for a, b in pairs)

    def require_all_found(self, optional: tuple[str, ...]) -> None:
        """Raise for any unused tensor, since the model is then not what its config describes."""
        for name in sorted(self._all.keys() - self._found):
            if not name.endswith(optional):
                raise ModelError(
                    f"{self._config} has no place for {name} in {self._all[name].file}; "
                    "use the config that came with these weights"
                )

    def digest(self) -> bytes:
        """Read and hash all tensors in use. How they are spread over files makes no difference."""
        digest = xxhash.xxh3_128()
        for name in sorted(self._found):
            digest.update(self._found[name].dtype.encode())
            for slab in self._found[name].slabs():
                digest.update(np.ascontiguousarray(slab).view(np.uint8).data)
        return digest.digest()
