"""GGUF versions of tiny models, written by the `gguf` package as llama.cpp's converter would."""

import json

import gguf
import numpy as np
import torch

from support.models import BOS, EOS, TEMPLATE, byte_level_tokenizer

# Where each type's float16 factors lie in a block. The package cannot make these types.
_FACTORS = {"Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}
_FACTORS["IQ4_NL"] = (0,)
TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", *_FACTORS]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}  # For any type.


def encoded(weights, name):
    """Where the package cannot quantize, these are random blocks of about the same size."""
    type_ = gguf.GGMLQuantizationType[name]
    if name not in _FACTORS:
        return gguf.quantize(weights, type_)
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[type_]
    rng = np.random.default_rng(abs(weights[0]).argmax())
    blocks = rng.integers(0, 256, (weights.size // block_weights, block_bytes), np.uint8)

    def scaled(factor):
        for at, share in zip(
            _FACTORS[name], (1, {"Q2_K": 1.5, "Q4_K": 7.5}.get(name, 15.5)), strict=False
        ):
            factors = rng.uniform(0.5, 1.5, (len(blocks), 1)) * factor * share
            blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
        return blocks.reshape(len(weights), -1)

    return scaled(weights.std() / gguf.dequantize(scaled(1), type_).std())


def tokenizer_keys(tokenizer=None, pre="gpt-2"):
    content = json.loads((tokenizer or byte_level_tokenizer()).to_str())
    tokens = sorted(content["model"]["vocab"], key=content["model"]["vocab"].get)
    controls = {token["content"] for token in content["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [3 if token in controls else 1 for token in tokens],
        "merges": [" ".join(pair) for pair in content["model"]["merges"]],
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "add_bos_token": True,
    }
    return {f"tokenizer.ggml.{k}": v for k, v in keys.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }


def write(path, kind, keys, tensors=(), **options):
    """A key that is None is left out. A tensor is its name, its data and its type."""
    writer = gguf.GGUFWriter(path, kind, **options)
    for key, value in keys.items():
        if value is not None:
            type_ = gguf.GGUFValueType.get_type(value)
            if type_ == gguf.GGUFValueType.INT32 and value >= 0:
                type_ = gguf.GGUFValueType.UINT32
            writer.add_key_value(key.format(kind), value, type_)
    for name, data, type_ in tensors:
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[type_])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def convert(oracle, path, types=("F32",), keys=None, more=(), **options):
    """Matrices take the types in turn. `oracle` is left with the weights that the file has."""
    config = oracle.config
    kind = {"mistral": "llama"}.get(config.model_type, config.model_type)
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names, tensors, turn = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), [], 0
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, parameter in oracle.named_parameters():
        stored, type_ = parameter.data, "F32"
        if kind == "gpt2" and stored.dim() == 2 and ".c_" in name:
            stored = stored.T
        rows = torch.arange(len(stored))
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            rows = rows.view(-1, 2, head_dim // 2).mT.flatten()
        data = stored[rows].numpy()
        if stored.dim() == 2:
            type_, turn = types[turn % len(types)], turn + 1
            data = encoded(data, type_)
            stored[rows] = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[type_]))
        tensors.append((names.get_name(name, (".weight", ".bias")), data, type_))
    own = {
        "{}.block_count": config.num_hidden_layers,
        "{}.context_length": config.max_position_embeddings,
        "{}.embedding_length": config.hidden_size,
        "{}.feed_forward_length": getattr(config, "intermediate_size", None) or config.n_inner,
        "{}.attention.head_count": config.num_attention_heads,
        "{}.attention.head_count_kv": getattr(config, "num_key_value_heads", None),
        "{}.attention.key_length": head_dim,
        "{}.attention.layer_norm_rms_epsilon": getattr(config, "rms_norm_eps", None),
        "{}.rope.freq_base": getattr(config, "rope_parameters", {}).get("rope_theta"),
    }
    return write(path, kind, own | tokenizer_keys() | (keys or {}), [*tensors, *more], **options)
