"""Loads a model's weights through transformers, and checks and hashes what was loaded."""

import copy
import json
import re
from typing import Any

import torch
import transformers
import xxhash
from transformers import AutoModelForCausalLM, PreTrainedModel

from baton.engine.transformers_backend.architecture import TransformersArchitecture, quietly
from baton.engine.transformers_backend.hooks import IMPLEMENTATION
from baton.runtime.errors import ModelError, one_line
from baton.runtime.model_files.folder import ModelFolder

_REFETCH = "fetch them again, or check config.json"


def choose_dtype(architecture: TransformersArchitecture, requested: str, gpu: int | None) -> str:
    """By default weights stay as saved, unless the hardware would only emulate that type."""
    if requested != "auto":
        return requested
    saved = str(architecture.config.dtype).removeprefix("torch.")
    if saved == "bfloat16":
        on_cpu = gpu is None and torch.cpu._is_avx512_bf16_supported()
        on_gpu = gpu is not None and torch.cuda.get_device_capability(gpu) >= (8, 0)
        return saved if on_cpu or on_gpu else "float32"
    return saved if saved == "float16" and gpu is not None else "float32"


def load_module(
    folder: ModelFolder, architecture: TransformersArchitecture, dtype: str
) -> PreTrainedModel:
    """Load on the CPU. A missing weight is refused, since transformers would make one up."""
    auto: Any = AutoModelForCausalLM  # Its types do not know of `output_loading_info`.
    with quietly():
        try:
            loaded: tuple[PreTrainedModel, dict[str, Any]] = auto.from_pretrained(
                folder.path,
                config=copy.deepcopy(architecture.config),
                dtype=getattr(torch, dtype),
                attn_implementation="eager",
                experts_implementation=architecture.experts_implementation,
                trust_remote_code=False,
                local_files_only=True,
                ignore_mismatched_sizes=True,  # They are reported below, by name.
                output_loading_info=True,
            )
        except Exception as error:  # A damaged file can raise anything.
            problem = f"transformers cannot load {folder.path} ({one_line(error):.200})"
            raise ModelError(f"{problem}; fetch it again") from error
        module, report = loaded
        _require_complete(folder, module, report)
        module.set_attn_implementation(IMPLEMENTATION)
    return module


def _require_complete(folder: ModelFolder, module: PreTrainedModel, report: dict[str, Any]) -> None:
    remedy = "use the config that came with these weights"
    if missing := report["missing_keys"]:
        if any(name.endswith(f".{min(missing)}") for name in report["unexpected_keys"]):
            raise ModelError(
                "transformers cannot read the text model alone out of these weights; "
                "an external engine may run it (--engine vllm or llamacpp)"
            )
        raise ModelError(f"the weights in {folder.path} lack {min(missing)}; {_REFETCH}")
    for name, stored, implied in sorted(report["mismatched_keys"]):
        raise ModelError(
            f"{name} in {folder.path} is {list(stored)}, but config.json implies {list(implied)}; "
            + remedy
        )
    # Other towers and prediction heads may go unused, but not a further layer, bias or scale.
    linears = {name for name, each in module.named_modules() if isinstance(each, torch.nn.Linear)}
    expected = {_without_numbers(name) for name in module.state_dict()}
    if getattr(module.config, "num_nextn_predict_layers", 0):  # Those heads are stored as layers.
        expected = set()
    for name in sorted(report["unexpected_keys"]):
        if _without_numbers(name) in expected or name.rpartition(".")[0] in linears:
            raise ModelError(f"config.json has no place for {name} in {folder.path}; {remedy}")


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def digest_module(folder: ModelFolder, module: PreTrainedModel) -> str:
    """Hash the weights as loaded, the config, and the release whose code gives them meaning."""
    config = json.dumps(folder.json("config.json", keeps_nulls=True), sort_keys=True)
    digest = xxhash.xxh3_128(f"transformers {transformers.__version__} {config}".encode())
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
