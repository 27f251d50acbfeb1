"""An encoder's checkpoint, as float32 tensors under the names that all of its families share."""

import re
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_files import WEIGHT_FORMATS
from baton.runtime.model_folder import refuse_lfs_pointer

Pair = tuple[Tensor, Tensor]  # A weight and its bias.


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder, self._digest = folder, xxhash.xxh3_128()
        patterns = [each for entry, each in WEIGHT_FORMATS.items() if (folder / entry).exists()]
        if not patterns:
            raise ModelError(f"{folder} has no weights; it needs {' or '.join(WEIGHT_FORMATS)}")
        files = sorted(folder.glob(patterns[0]))
        self._tensors = {name: tensor for file in files for name, tensor in _read(file).items()}

    def take(self, name: str, *shape: int) -> Tensor:
        if not isinstance(tensor := self._tensors.pop(name, None), Tensor):
            raise ModelError(f"the weights in {self._folder} lack {name}")
        if tensor.shape != shape or not tensor.is_floating_point():
            raise ModelError(
                f"{name} in {self._folder} is {list(tensor.shape)} of {tensor.dtype}, "
                f"but config.json calls for {list(shape)} floats"
            )
        # A copy, since the file is mapped and may be replaced while it is served.
        tensor = tensor.detach().to(torch.float32, copy=True).contiguous()
        self._digest.update(tensor.numpy().data)
        return tensor

    def pair(self, name: str, *shape: int) -> Pair:
        return self.take(f"{name}.weight", *shape), self.take(f"{name}.bias", shape[0])

    def digest(self) -> str:
        """Of what has been taken."""
        return self._digest.hexdigest()


def _read(file: Path) -> dict[str, Tensor]:
    try:
        refuse_lfs_pointer(file)
        is_pickled = file.suffix == ".bin"
        tensors = torch.load(file, "cpu", weights_only=True) if is_pickled else load_file(file)
        return {_plain(name): tensor for name, tensor in tensors.items()}
    except ModelError:
        raise
    except Exception as error:  # Neither reader keeps to one kind.
        raise ModelError(f"{file} is damaged ({one_line(error)}); fetch it again") from error


def _plain(name: str) -> str:
    """The first BERT checkpoints call a norm's weight and bias gamma and beta."""
    name = re.sub(r"^(bert|roberta)\.", "", name)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
