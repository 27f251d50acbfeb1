"""An encoder's checkpoint, as float32 arrays under the names that all of its families share."""

import re

import numpy as np
import xxhash

from baton.engine.formats.stored import list_tensors
from baton.runtime.errors import ModelError
from baton.runtime.model_files.locate import ModelFiles
from baton.task_worker.encoders.ops import Array, Pair

_FLOATS = "float32", "float16", "bfloat16", "float64", "F64"
_HEADS = "classifier.", "qa_outputs."


class Weights:
    def __init__(self, files: ModelFiles) -> None:
        self._folder, self._digest = files.path, xxhash.xxh3_128()
        self._tensors = {_plain(tensor.name): tensor for tensor in list_tensors(files)}

    def take(self, name: str, *shape: int) -> Array:
        if (tensor := self._tensors.pop(name, None)) is None:
            raise ModelError(f"the weights in {self._folder} lack {name}")
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            raise ModelError(
                f"{name} in {self._folder} is {list(tensor.shape)} of {tensor.dtype}, "
                f"but config.json calls for {list(shape)} floats"
            )
        # A copy, since the file may be mapped, and be replaced while it is served.
        array = np.array(tensor.whole(), np.float32, order="C")
        self._digest.update(array.data)
        return array

    def pair(self, name: str, *shape: int) -> Pair:
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[0])

    def refuse_head(self) -> None:
        """For a model that is taken to embed only because its config names no other task."""
        for name in self._tensors:
            if name.startswith(_HEADS):
                raise ModelError(
                    f"the weights in {self._folder} have the head {name:.80}, so they are no "
                    "embedding model's; for a reranker, name its `architectures` in config.json"
                )

    def digest(self) -> str:
        """Of what has been taken."""
        return self._digest.hexdigest()


def _plain(name: str) -> str:
    """The first BERT checkpoints call a norm's weight and bias gamma and beta."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
