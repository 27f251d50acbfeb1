"""The families that Baton runs."""

from collections.abc import Callable, Mapping
from typing import Any

from baton.engine.models.family import Architecture
from baton.engine.models.llama import Llama
from baton.runtime.errors import ModelError
from baton.runtime.model_folder import ModelFolder

FAMILIES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {"LlamaForCausalLM": Llama}


def read_architecture(folder: ModelFolder) -> Architecture:
    config = folder.json("config.json")
    named = config.get("architectures") or config.get("model_type", "(unnamed)")
    name = str(named[0] if isinstance(named, list) else named)
    if name == "llama":
        name = "LlamaForCausalLM"
    if name not in FAMILIES:
        raise ModelError(
            f"the architecture {name} is not supported; choose a model that is "
            + " or ".join(FAMILIES)
        )
    if "quantization_config" in config:
        raise ModelError("quantized checkpoints are not supported; use the unquantized model")
    return FAMILIES[name](config)
