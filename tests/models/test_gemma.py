"""What Gemma's files add to those of other families: wrappers, older spellings and GGUF."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from baton.engine.models.architecture import read_architecture
from baton.engine.ranks.topology import Topology
from baton.kernels.ops import Attention
from baton.kernels.split import Split
from baton.runtime.errors import ModelError, SettingsError, UnsupportedModel
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.gguf import read_gguf
from support.in_process import random_prompt
from support.inputs import ggufs
from support.kernels import logits_of
from support.models import FAMILIES, edit_json, logits_from, save_model

TOKENS, CUTS = random_prompt(40), [1, 17, 39, 40]
SHARED_KV, EXPERTS = "gemma4, shared kv", "gemma4, experts"


def assert_like(oracle, path):
    expected = logits_from(oracle, TOKENS, CUTS)
    np.testing.assert_allclose(logits_of(path, TOKENS, CUTS), expected, rtol=0, atol=1e-4)


def read_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(ModelFolder(folder))


def save_multimodal(folder, family, model_type, **changes):
    """Returns transformers' multimodal model around the text model of `family`."""
    text = save_model(folder, family, **changes)
    config = text.config.to_dict() | {"model_type": f"{model_type}_text"}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "image_size": 32}
    if model_type == "gemma4_unified":
        vision = None
    whole = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, text_config=config, vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(folder)
    return whole.eval()


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3_loads_out_of_a_multimodal_checkpoint(tmp_path, prefix):
    oracle = save_multimodal(tmp_path, "gemma3", "gemma3", final_logit_softcapping=None)
    tensors = {
        name.replace("model.language_model.", prefix): tensor.numpy()
        for name, tensor in oracle.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_like(oracle, tmp_path)


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_unified"])
def test_gemma4_loads_out_of_a_multimodal_checkpoint(tmp_path, model_type):
    changes = {"hidden_size_per_layer_input": 0} if model_type == "gemma4_unified" else {}
    assert_like(save_multimodal(tmp_path, SHARED_KV, model_type, **changes), tmp_path)


@pytest.mark.parametrize("family", ["gemma3", SHARED_KV, EXPERTS])
def test_configs_from_before_transformers_spelled_out_each_layer(tmp_path, family):
    oracle, given = save_model(tmp_path, family), FAMILIES[family][1]
    derived = dict.fromkeys(("layer_types", "rope_parameters", "per_layer_config"), ...)
    edit_json(tmp_path / "config.json", **derived | given)
    assert_like(oracle, tmp_path)


@pytest.mark.parametrize("model_type", ["gemma3", "gemma4", "gemma4_unified"])
def test_omitted_keys_have_the_defaults_of_transformers(tmp_path, model_type):
    text = {"model_type": f"{model_type}_text"}
    bare = read_config(tmp_path, model_type=model_type, text_config=text)
    full = read_config(tmp_path, **AutoConfig.for_model(**text).to_dict())
    assert bare.outline.describe() == full.outline.describe()
    assert bare.outline.rope_tables == full.outline.rope_tables
    assert bare.config.max_positions == full.config.max_positions
    assert bare.num_weights == full.num_weights


def test_keys_and_values_that_are_left_in_layers_that_reuse_kv_are_ignored(tmp_path):
    oracle, file = save_model(tmp_path, SHARED_KV), tmp_path / "model.safetensors"
    tensors = load_file(file)
    for name in "k_proj", "v_proj", "k_norm":
        earlier = tensors[f"model.layers.1.self_attn.{name}.weight"]
        tensors[f"model.layers.7.self_attn.{name}.weight"] = earlier
    save_file(tensors, file)
    assert_like(oracle, tmp_path)


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters.rope_theta"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 3}}}, "sliding_window"),
        ("gemma4_text", {"per_layer_config": {"05": {"head_dim": 8}}}, "layer 11 other heads"),
        ("gemma4_text", {"vocab_size_per_layer_input": 9}, "must cover the 262144 ids"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block = True"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(tmp_path, model_type, config, message):
    with pytest.raises(UnsupportedModel, match=message):
        read_config(tmp_path, model_type=model_type, **config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_kv_shared_layers": 27}, "leaves layer 5 no earlier layer"),
        ({"enable_moe_block": True, "num_experts": 4}, "lacks num_experts, top_k_experts or"),
    ],
)
def test_a_config_that_cannot_be_built_is_explained(tmp_path, config, message):
    with pytest.raises(ModelError, match=message):
        read_config(tmp_path, model_type="gemma4_text", **config)


def test_a_pipeline_may_not_part_layers_from_the_kv_that_they_reuse(tmp_path):
    model_type, config = FAMILIES[SHARED_KV]
    program = read_config(tmp_path, model_type=model_type, **config | {"vocab_size": 9}).outline
    Topology(Split(pipeline=3), range(3)).check(program)
    with pytest.raises(SettingsError, match=r"6 would part .* from the KV that they share"):
        Topology(Split(pipeline=6), range(6)).check(program)


def gemma4_keys(config):
    layers, kinds = config.per_layer_config, config.layer_types
    numbers, first_shared = range(len(kinds)), len(kinds) - config.num_kv_shared_layers
    factors = [1 + (config.use_double_wide_mlp and n >= first_shared) for n in numbers]
    return {
        "feed_forward_length": [config.intermediate_size * factor for factor in factors],
        "attention.head_count_kv": [layers[n].num_key_value_heads for n in numbers],
        "attention.key_length": layers[numbers[-1]].head_dim,
        "attention.key_length_swa": layers[0].head_dim,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }


def gemma3_keys(config):
    return {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": config.rope_parameters["full_attention"]["factor"],
    }


def gguf_tensors(oracle, kind):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], len(oracle.model.layers))
    scales = {"router.scale": "ffn_gate_inp", "router.per_expert_scale": "ffn_down_exps"}
    for name, tensor in oracle.model.state_dict(prefix="model.").items():
        if stem := scales.get(name.split(".", 3)[-1]):
            yield f"blk.{name.split('.')[2]}.{stem}.scale", tensor
        else:
            offset = kind == "gemma3" and name.endswith("norm.weight")
            yield names.get_name(name.removesuffix(".weight")) + ".weight", tensor + int(offset)
    if kind == "gemma4":
        turns = oracle.model.rotary_emb.full_attention_inv_freq > 0
        yield "rope_freqs.weight", torch.where(turns, 1.0, 1e30)


def write_gguf(oracle, path, **changes):
    """As llama.cpp's converter writes it."""
    config = oracle.config
    kind, ropes = config.model_type.removesuffix("_text"), config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "attention.head_count": config.num_attention_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": config.sliding_window,
        "rope.freq_base": ropes["full_attention"]["rope_theta"],
        "rope.freq_base_swa": ropes["sliding_attention"]["rope_theta"],
        "final_logit_softcapping": config.final_logit_softcapping,
    }
    keys |= (gemma3_keys if kind == "gemma3" else gemma4_keys)(config) | changes
    keys = {f"{kind}.{key}": value for key, value in keys.items()} | ggufs.tokenizer_keys()
    tensors = [(name, tensor.numpy(), "F32") for name, tensor in gguf_tensors(oracle, kind)]
    return ggufs.write(path, kind, keys, tensors)


@pytest.mark.parametrize("family", [SHARED_KV, EXPERTS])
def test_a_gemma4_gguf_file_matches_transformers(tmp_path, family):
    oracle = save_model(tmp_path, family)
    assert_like(oracle, write_gguf(oracle, tmp_path / "a.gguf"))


@pytest.mark.parametrize(
    ("num_layers", "pattern", "keys"),
    [
        (6, 6, {}),
        (2, 1, {"attention.sliding_window": None}),
        (2, 2, {"attention.sliding_window_pattern": [True, False]}),
    ],
)
def test_a_gemma3_gguf_file_matches_transformers(tmp_path, num_layers, pattern, keys):
    shape = {"num_hidden_layers": num_layers, "sliding_window_pattern": pattern}
    oracle = save_model(tmp_path, "gemma3", query_pre_attn_scalar=12, **shape)
    assert_like(oracle, write_gguf(oracle, tmp_path / "a.gguf", **keys))


@pytest.mark.parametrize(("num_layers", "scalar"), [(48, 128), (62, 168)])
def test_a_gguf_file_of_gemma3_27b_has_its_own_scale_of_attention(tmp_path, num_layers, scalar):
    keys = {"block_count": num_layers, "context_length": 8, "embedding_length": 5376}
    keys |= {"attention.head_count": 32, "attention.key_length": 128}
    embedding = "token_embd.weight", np.zeros((2, 5376), np.float32), "F32"
    keys = {f"gemma3.{key}": value for key, value in keys.items()}
    model = read_gguf(ggufs.write(tmp_path / "a.gguf", "gemma3", keys, [embedding]))
    ops = read_architecture(model).outline.ops
    assert {op.scale for op in ops if isinstance(op, Attention)} == {scalar**-0.5}
