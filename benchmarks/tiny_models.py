"""Shrinks the default config of any causal architecture in transformers to a tiny random model."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

VOCAB_SIZE, WINDOW = 211, 12
_MAX_WEIGHTS = 30_000_000
_NUM_LAYERS = 6  # Enough for one full layer among the sliding ones of most models.
# Each size, with the names that configs give it.
_SIZES = (
    (VOCAB_SIZE, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (64, "input_embedding_size output_embedding_size attention_hidden_size lru_width"),
    (64, "hidden_size_global codebook_size"),
    (32, "base_channels"),
    (_NUM_LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads"),
    (4, "encoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads kv_n_heads swa_num_key_value_heads num_global_key_value_heads"),
    (16, "head_dim kv_channels swa_head_dim hidden_size_per_layer_input"),
    (32, "global_head_dim q_lora_rank"),
    (8, "rotary_dim qk_rope_head_dim"),
    (16, "qk_nope_head_dim kv_lora_rank"),
    (12, "v_head_dim swa_v_head_dim"),
    (48, "intermediate_size ffn_dim n_inner dff d_ff decoder_ffn_dim encoder_ffn_dim"),
    (48, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok moe_topk moe_k moe_top_k n_group num_kv_shared_layers"),
    (1, "topk_group first_k_dense_replace n_shared_experts n_input_layers n_output_layers"),
    (WINDOW, "sliding_window attention_chunk_size window_size attention_window_size"),
)
_TINY = {name: size for size, names in _SIZES for name in names.split()}
# These are set even where the default is None.
_FILLED = {"head_dim", "num_key_value_heads"}
_FILLED |= {"num_experts_per_tok", "n_routed_experts", "n_shared_experts"}
# What the defaults of a few configs lack, or have for another number of layers.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OWN: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "emu3": {"vocabulary_map": {"<image>": 1}},
    "gemma3n_text": {"layer_types": ["sliding_attention", "full_attention"] * 3},
    "gpt_neo": {"attention_types": [[["global", "local"], 3]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "longcat_flash": {"head_dim": 8},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(kind: type[PreTrainedConfig], **changes: Any) -> PreTrainedConfig:
    """Only sizes change, so each architecture keeps its own kinds of layers and positions."""
    fields: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(kind)}
    values: dict[str, Any] = {}
    for name, default in fields.items():
        is_set = isinstance(default, int) and default > 0
        if name in _TINY and (is_set or (default is None and name in _FILLED)):
            values[name] = _TINY[name]
        elif name.endswith("_token_id") and is_set and default >= VOCAB_SIZE:
            values[name] = 1
    if "kv_lora_rank" in values:  # Latent attention has a KV head for each head.
        values["num_key_value_heads"] = values["num_attention_heads"]
        values.pop("head_dim", None)
    if "is_decoder" in fields:
        values["is_decoder"] = True
    for name in kind.sub_configs:
        if (inner := getattr(kind(), name, None)) is not None:
            values[name] = tiny_config(type(inner)).to_dict()
    return kind(**values | _OWN.get(kind.model_type, {}) | changes)


def save_tiny(folder: Path, model_type: str, **changes: Any) -> None:
    config = tiny_config(CONFIG_MAPPING[model_type], **changes)
    # A multimodal checkpoint has all its towers, although only the text model will be run.
    is_multimodal = config.sub_configs and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := auto.from_config(config).num_parameters()) > _MAX_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32).eval()
    # The default initialization has zero biases and unit norms, and makes attention nearly uniform.
    for weight in model.parameters():
        if weight.is_floating_point():
            torch.nn.init.normal_(weight, *_mean_and_spread(weight))
    with torch.no_grad():  # Sizes that do not fit together are our fault, and not a refusal.
        model(input_ids=torch.arange(3, 9)[None], use_cache=False)
    model.save_pretrained(folder)
    save_tokenizer(folder)


def _mean_and_spread(weight: torch.Tensor) -> tuple[float, float]:
    """A scale stays near its own initial value, which a model may multiply by a large constant."""
    if weight.dim() > 1:
        return 0.0, weight.shape[-1] ** -0.5
    mean = weight.detach().mean().item()
    return mean, 0.2 * (abs(mean) or 1)


def save_tokenizer(folder: Path) -> None:
    words = {f"w{index}": index for index in range(VOCAB_SIZE)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
