"""Tiny random models and tokenizers, saved by transformers in the same format as real ones."""

import hashlib
import json
import shutil
import sys
import tempfile
from contextlib import suppress
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCAB_SIZE = 331
BOS, EOS, END_OF_TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CORPUS = [
    "the runner hands the baton to the next runner, and the race goes on without a pause",
    "a prompt is computed in one process and decoded in another, block after block",
    "naïve café über 日本語のテキスト 日本語 🙂🙂 señor",
] * 3


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def save_tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


_LLAMA = {"intermediate_size": 100, "num_key_value_heads": 2}
_OPT = {"ffn_dim": 100, "pad_token_id": None}
_SLIDING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
_GRANITE = _LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
_GRANITE |= {"residual_multiplier": 0.7, "logits_scaling": 1.3}
_GEMMA = _LLAMA | {"head_dim": 12, "sliding_window": 9, "final_logit_softcapping": 3.0}
_GEMMA3 = _GEMMA | {"sliding_window_pattern": 2, "query_pre_attn_scalar": 150}
_GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500.0}
_GEMMA4 = _GEMMA | {"global_head_dim": 20, "vocab_size_per_layer_input": VOCAB_SIZE}
_K_AS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA4_MOE = _GEMMA4 | _K_AS_V | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 20}
_SHARED_KV = _GEMMA4 | {"hidden_size_per_layer_input": 10, "use_double_wide_mlp": True}
_SHARED_KV |= {"num_hidden_layers": 8, "num_kv_shared_layers": 2}
_SHARED_KV |= {"layer_types": ["sliding_attention", "full_attention"] * 4}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_QWEN3_MOE = _LLAMA | _EXPERTS | {"head_dim": 14, "moe_intermediate_size": 36}
_SOME_DENSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
_ORIGINAL = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 64.0, _ORIGINAL: 16}
_GPT_OSS = {"head_dim": 16, "sliding_window": 7, "swiglu_limit": 1.1, "swiglu_alpha": 1.3}
_GPT_OSS |= {"rope_parameters": _YARN | {"truncate": False}}
_PHI3 = _LLAMA | {"pad_token_id": None}
_LONGROPE = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.1, 2.0, 5.0, 9.0]}
_LONGROPE |= {"rope_type": "longrope", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
_PHI4_MINI = {"hidden_size": 96, "tie_word_embeddings": True, _ORIGINAL: 256}
_GROWING = _YARN | {"mscale": 1.0, "mscale_all_dim": 0.6, "llama_4_scaling_beta": 0.3}
_DELTA_NET = {"num_hidden_layers": 4, "full_attention_interval": 2, "num_key_value_heads": 2}
_DELTA_NET |= {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 10}
_DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 12}
_QWEN3_5 = _DELTA_NET | {"intermediate_size": 100, "tie_word_embeddings": True}
_QWEN3_5_MOE = _DELTA_NET | {"num_experts": 5, "num_experts_per_tok": 2}
_QWEN3_5_MOE |= {"moe_intermediate_size": 36, "shared_expert_intermediate_size": 28}
_QWEN3_NEXT = _QWEN3_5_MOE | {"intermediate_size": 100, "linear_conv_kernel_dim": 3}
_LFM2 = _LLAMA | {"num_hidden_layers": 6, "full_attn_idxs": [2, 4], "block_multiple_of": 12}
# Each with its `model_type`, and what its config needs.
FAMILIES = {
    "llama": ("llama", _LLAMA),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 20}),
    "mistral, no window": ("mistral", _LLAMA | {"sliding_window": None, "head_dim": 16}),
    "qwen2": ("qwen2", _LLAMA | {"tie_word_embeddings": True, "sliding_window": 9}),
    "qwen2, one window": ("qwen2", _LLAMA | _SLIDING),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 22}),
    "opt": ("opt", _OPT),
    "opt, as 350m": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma4, shared kv": ("gemma4_text", _SHARED_KV),
    "gemma4, experts": ("gemma4_text", _GEMMA4_MOE),
    "gemma4, unified": ("gemma4_unified_text", _GEMMA4 | _K_AS_V),
    "gpt2": ("gpt2", {"n_inner": 100}),
    "granite": ("granite", _GRANITE),
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3}),
    "mixtral": ("mixtral", _LLAMA | _EXPERTS | {"sliding_window": 11}),
    "qwen3_moe": ("qwen3_moe", _QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3_moe, some dense": ("qwen3_moe", _QWEN3_MOE | _SOME_DENSE | _SLIDING),
    "gpt_oss": ("gpt_oss", _LLAMA | _EXPERTS | _GPT_OSS),
    "phi3": ("phi3", _PHI3 | {"sliding_window": 13}),
    "phi3, as 4-mini": ("phi3", _PHI3 | _PHI4_MINI | {"rope_parameters": _LONGROPE}),
    "ministral3": ("ministral3", _LLAMA | {"head_dim": 10, "rope_parameters": _GROWING}),
    "smollm3": ("smollm3", _LLAMA | _SLIDING | {"no_rope_layer_interval": 2, "pad_token_id": 0}),
    "qwen3_5": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN3_5_MOE | {"linear_num_value_heads": 4}),
    "qwen3_next": ("qwen3_next", _QWEN3_NEXT),
    "lfm2": ("lfm2", _LFM2 | {"conv_bias": True}),
}
# Those with a recurrent state. Each has two layers of KV.
RECURRENT = "qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2"


def config_of(family, **changes):
    from transformers import AutoConfig

    config = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "max_position_embeddings": 1024,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    model_type, own = FAMILIES[family]
    return AutoConfig.for_model(model_type, **deepcopy(config | own | changes))


def save_model(folder, family, dtype="float32", max_shard_size="1GB", **changes):
    """Returns the model in fp32, with exactly the values that were saved."""
    import torch
    from transformers import AutoModelForCausalLM

    model_type, _ = FAMILIES[family]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config_of(family, **changes))
    # The default initialization has zero biases and unit norms, which would hide bugs in both.
    for name, weight in model.named_parameters():
        spread = 0.3 if weight.dim() == 1 else 1.5 * weight.shape[-1] ** -0.5
        is_scale = name.endswith("weight") and weight.dim() == 1
        torch.nn.init.normal_(weight, mean=float(is_scale), std=spread)
        if model_type.startswith("gemma4") and "k_norm" in name:
            weight.data *= 0.3  # Gemma 4 leaves the scale of attention to this weight.
        if "linear_attn.A_log" in name:  # Heads remember from a few tokens to hundreds.
            weight.data.uniform_(-5.0, -0.5)
        if model_type.startswith(("qwen3_5", "qwen3_next")) and is_scale and "linear_" not in name:
            weight.data -= 1  # These norms add one to their weight.
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if model_type == "gpt_oss":  # transformers 5.17, which GPU hosts may have, ignores these two.
        for experts in (layer.mlp.experts for layer in oracle.model.layers):
            experts.alpha, experts.limit = oracle.config.swiglu_alpha, oracle.config.swiglu_limit
    return oracle


def save_llama(folder, **changes):
    return save_model(folder, "llama", **changes)


def save_tiny(folder):
    save_tokenizer(folder)
    save_llama(folder)


def cached_tiny():
    """The folder of `save_tiny`, kept in the virtual environment between runs.

    Writing it takes torch and transformers, whose import takes longer than most test files.
    """
    versions = [version(name) for name in ("torch", "transformers", "tokenizers")]
    digest = hashlib.sha256(f"{versions}{Path(__file__).read_text()}".encode()).hexdigest()
    folder = Path(sys.prefix, "built", f"tiny-{digest[:16]}")
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            save_tiny(draft := Path(scratch, "tiny"))
            with suppress(OSError):  # Another test process may have been quicker.
                draft.rename(folder)
    return folder


def logits_from(oracle, tokens, cuts):
    """The logits that transformers gives for the last token before each position in `cuts`."""
    import torch

    with torch.no_grad():
        return oracle(torch.tensor([tokens])).logits[0, [cut - 1 for cut in cuts]].numpy()


def copy(source, target):
    shutil.copytree(source, target)
    return target


def edit_json(file, **changes):
    """A change to `...` removes the key."""
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))
