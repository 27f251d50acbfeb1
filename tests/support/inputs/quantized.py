"""GPTQ, AWQ and bitsandbytes checkpoints, packed bit by bit."""

import json

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from support.models import edit_json, save_model

NF4 = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0]
NF4 += [0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.723, 1]


def words(codes, bits, places=None):
    """Along the last axis. The n-th field of a word, from the lowest, holds code `places[n]`."""
    fields = codes.astype(np.int64).reshape(len(codes), -1, 32 // bits) % 2**bits
    packed = sum(fields[..., at] << bits * n for n, at in enumerate(places or range(32 // bits)))
    return packed.astype(np.uint32).view(np.int32)


def grouped(rng, shape, bits, size, is_scattered):
    """Random codes, zero points and scales, each input's group, and the weights that they make."""
    outputs, inputs = shape
    groups = np.arange(inputs) // (inputs if size == -1 else size)
    groups = rng.permutation(groups) if is_scattered else groups
    codes, per_group = rng.integers(0, 2**bits, shape), (outputs, groups.max() + 1)
    zeros = 2 ** (bits - 1) + rng.integers(-1, 2, per_group)
    scales = np.float16(rng.uniform(2, 5, per_group) * inputs**-0.5 / 2**bits)
    return codes, zeros, scales, groups, (codes - zeros[:, groups]) * np.float64(scales)[:, groups]


def gptq(rng, shape, bits, group_size, desc_act=False, checkpoint_format="gptq", **_):
    codes, zeros, scales, groups, weights = grouped(rng, shape, bits, group_size, desc_act)
    zeros = words(zeros.T - (checkpoint_format == "gptq"), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
    return parts | {"g_idx": np.int32(groups)}, weights


def awq(rng, shape, group_size, **_):
    codes, zeros, scales, _, weights = grouped(rng, shape, 4, group_size, is_scattered=False)
    codes, zeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": codes, "qzeros": zeros, "scales": scales.T}, weights


def bitsandbytes(rng, shape, bnb_4bit_use_double_quant=False, **_):
    codes = rng.integers(0, 16, shape[0] * shape[1])
    sizes = np.float32(rng.uniform(1, 3, len(codes) // 64) * shape[1] ** -0.5)
    state, parts = {"quant_type": "nf4", "blocksize": 64, "shape": shape}, {"absmax": sizes}
    if bnb_4bit_use_double_quant:
        state |= {"nested_blocksize": 16, "nested_offset": float(sizes.mean())}
        picks, levels = (
            rng.integers(0, 256, len(sizes), np.uint8),
            np.linspace(-1, 1, 256, dtype="f"),
        )
        scales = np.float32(rng.uniform(0.2, 0.4, -(-len(sizes) // 16)) * sizes.mean())
        parts = {"absmax": picks, "nested_quant_map": levels, "nested_absmax": scales}
        sizes = levels[picks] * scales.repeat(16)[: len(sizes)] + sizes.mean()
    parts["quant_map"] = np.float32(NF4)
    parts["quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    parts = {f"weight.{name}": part for name, part in parts.items()}
    parts["weight"] = np.uint8(codes[::2] << 4 | codes[1::2])[:, None]
    return parts, (np.take(NF4, codes) * sizes.repeat(64)).reshape(shape)


def config(pack, **values):
    return pack, {"quant_method": pack.__name__, **values}


SCHEMES = {
    "gptq": config(gptq, bits=4, group_size=32),
    "gptq, act-order": config(gptq, bits=4, group_size=64, desc_act=True),
    "gptq, 8 bits by row": config(gptq, bits=8, group_size=-1),
    "gptq v2, 2 bits": config(gptq, bits=2, group_size=32, checkpoint_format="gptq_v2"),
    "awq": config(awq, bits=4, group_size=32, version="GEMM", zero_point=True),
    "bitsandbytes": config(bitsandbytes, load_in_4bit=True),
    "bitsandbytes, nested": config(bitsandbytes, load_in_4bit=True, bnb_4bit_use_double_quant=True),
}


def quantize(folder, scheme, family="qwen2", **changes):
    """Returns the same model with float weights."""
    (pack, values), rng = SCHEMES[scheme], np.random.default_rng(0)
    sizes = {"hidden_size": 96, "n_inner" if family == "gpt2" else "intermediate_size": 160}
    oracle = save_model(folder, family, **sizes | changes)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in oracle.named_parameters():
        if weight.dim() == 2 and (".layers." in name or ".h." in name):
            by_output = weight.data.T if family == "gpt2" else weight.data
            parts, weights = pack(rng, tuple(by_output.shape), **values)
            by_output[:] = torch.tensor(weights)
            del tensors[name]
            tensors |= {name.removesuffix("weight") + n: p.copy("C") for n, p in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=values)
    return oracle
