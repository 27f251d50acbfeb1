"""The decoder families that Baton runs, and `read_architecture`, which picks one for a model."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from baton.engine.formats.checkpoint import read_quant_method
from baton.engine.models.encoder import refuse_encoder
from baton.engine.models.family import Architecture
from baton.engine.models.gguf import gguf_architecture
from baton.engine.models.gpt2 import gpt2
from baton.engine.models.llama import llama, mistral, qwen2, qwen3
from baton.engine.models.opt import opt
from baton.engine.models.tasks import require_generator
from baton.runtime.errors import ModelError
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles

# Keyed by the name in `architectures`. Each function is named after its `model_type`.
FAMILIES: dict[str, Callable[[Mapping[str, Any]], Architecture]] = {
    "LlamaForCausalLM": llama,
    "MistralForCausalLM": mistral,
    "Qwen2ForCausalLM": qwen2,
    "Qwen3ForCausalLM": qwen3,
    "OPTForCausalLM": opt,
    "GPT2LMHeadModel": gpt2,
}


def read_architecture(model: ModelFiles) -> Architecture:
    refuse_encoder(model)
    require_generator(model)
    architecture = gguf_architecture(model) if isinstance(model, GgufModel) else _of_folder(model)
    spec, source = architecture.spec, model.path
    if spec.num_heads % spec.num_kv_heads:
        raise ModelError(f"{source} has {spec.num_heads} heads over {spec.num_kv_heads} KV heads")
    if not spec.head_dim:
        raise ModelError(
            f"{source} has {spec.num_heads} heads, but a hidden size of {spec.hidden_size}"
        )
    return architecture


def _of_folder(folder: ModelFolder) -> Architecture:
    # A null sliding_window differs from an absent one.
    config = folder.json("config.json", keeps_nulls=True)
    named = config.get("architectures") or config.get("model_type") or "(unnamed)"
    name = str(named[0] if isinstance(named, list) else named)
    by_type = {family.__name__: family for family in FAMILIES.values()}
    if (family := (FAMILIES | by_type).get(name)) is None:
        raise ModelError(
            f"the architecture {name:.80} is not supported; choose a model that is "
            + " or ".join(FAMILIES)
        )
    return replace(family(config), quant_method=read_quant_method(config))
