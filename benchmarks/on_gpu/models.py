"""The shapes of the models that are measured, and the sizes of their loads."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, models, pre_tokenizers

from baton.kernels.dtypes import Quantization


@dataclass(frozen=True, slots=True)
class Sizes:
    prompt: int = 2048
    num_prompts: int = 4  # One at a time, and then four times as many at once.
    long_prompt: int = 32_768
    stream_prompt: int = 976  # The context is about 1,000 tokens while steps are timed.
    untimed_steps: int = 8
    timed_steps: int = 40
    profiled_steps: int = 8
    streamed_bytes: int = 1 << 30
    matrix_side: int = 8192
    timeout_s: float = 60  # For each case.

    @classmethod
    def tiny(cls) -> Self:
        return cls(32, 2, 128, 20, 2, 4, 2, 4096, 32, timeout_s=600)


@dataclass(frozen=True, slots=True)
class Model:
    config: Mapping[str, Any]
    streams: tuple[int, ...]  # The batch sizes of decode, beside 1.
    quantization: Quantization | None = None
    is_main: bool = False  # It has all the cases.
    has_targets: bool = False

    def tiny(self) -> Self:
        sizes = {key: size for key, size in _TINY.items() if key in self.config}
        return replace(self, config={**self.config, **sizes}, streams=(2, 3, 4), has_targets=False)

    def save(self, folder: Path) -> None:
        """The tokenizer has the whole vocabulary, since only its tokens are sampled."""
        (folder / "config.json").write_text(json.dumps({**self.config, "dtype": "bfloat16"}))
        words = {f"w{number}": number for number in range(self.config["vocab_size"])}
        tokenizer = Tokenizer(models.WordLevel(words, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))


_LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131_072,
    "rope_theta": 500_000.0,
}
_QWEN_3_5_4B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "num_hidden_layers": 32,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 262_144,
    "rope_theta": 10_000_000.0,
    "tie_word_embeddings": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN_3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_TINY = {
    "vocab_size": 512,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
MODELS = {
    "8b": Model(_LLAMA_3_8B, (8, 32, 64, 128, 256), is_main=True, has_targets=True),
    "int8": Model(_LLAMA_3_8B, (8, 32, 64), "int8"),
    "int4": Model(_LLAMA_3_8B | {"quantization_config": {"quant_method": "awq"}}, (8, 32, 64)),
    "fp8": Model(_LLAMA_3_8B | {"quantization_config": {"quant_method": "fp8"}}, (8, 32, 64)),
    "hybrid": Model(_QWEN_3_5_4B, (8, 32, 64)),
    "experts": Model(_QWEN_3_30B_A3B, (8, 32)),  # Its weights leave 80 GB little room for KV.
}
