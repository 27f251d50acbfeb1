"""Writes a random-weight Llama with the shape of Qwen2.5-1.5B and the default model's tokenizer."""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from baton.kernels.dtypes import DTYPES, Tensor
from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.model import DEFAULT_MODEL

HIDDEN, MLP, KV, LAYERS, VOCABULARY = 1536, 8960, 256, 28, 151_936
MATRICES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (MLP, HIDDEN),
    "mlp.up_proj": (MLP, HIDDEN),
    "mlp.down_proj": (HIDDEN, MLP),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, small = parser.parse_args().folder, find_model(DEFAULT_MODEL, weights=False)
    folder.mkdir(parents=True, exist_ok=True)
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.copy(small.path / name, folder)
    shape = {"hidden_size": HIDDEN, "intermediate_size": MLP, "num_hidden_layers": LAYERS}
    shape |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    config = json.loads((small.path / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | shape))

    rng, ones = np.random.default_rng(0), np.ones(HIDDEN, DTYPES["bfloat16"])

    def matrix(rows: int, columns: int) -> Tensor:
        return ((rng.random((rows, columns), np.float32) - 0.5) * 0.07).astype(ones.dtype)

    tensors = {"embed_tokens": matrix(VOCABULARY, HIDDEN), "norm": ones}
    # llama-server fails a reply that is not UTF-8, so no piece of a character may be the likeliest.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = tokenizer.decode_batch([[n] for n in range(tokenizer.get_vocab_size())])
    tensors["embed_tokens"][[n for n, text in enumerate(texts) if "\ufffd" in text]] *= ones[0] / 16
    for layer in range(LAYERS):
        tensors |= {f"layers.{layer}.{name}": matrix(*size) for name, size in MATRICES.items()}
        tensors |= {
            f"layers.{layer}.{name}_layernorm": ones for name in ("input", "post_attention")
        }
    named = {f"model.{name}.weight": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors")


if __name__ == "__main__":
    main()
