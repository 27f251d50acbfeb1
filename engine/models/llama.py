"""The Llama family, SmolLM and TinyLlama among it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, PositiveFloat

from baton.engine.models.checkpoint import Checkpoint
from baton.engine.models.family import parse_config
from baton.engine.models.rope import read_rope
from baton.kernels.spec import LayerWeights, Linear, ModelSpec, Tensor
from baton.runtime.errors import ModelError

Size = Annotated[int, Field(ge=1, lt=2**31)]


class _Config(BaseModel):
    """The defaults are transformers', which older files leave out."""

    num_hidden_layers: Size
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


class Llama:
    optional_tensors = ("rotary_emb.inv_freq", "lm_head.weight")  # The head, when it is tied.

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._config = config = parse_config(_Config, values)
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads or num_heads
        if num_heads % num_kv_heads:
            raise ModelError(f"config.json has {num_heads} heads over {num_kv_heads} KV heads")
        head_dim = config.head_dim or config.hidden_size // num_heads
        self.max_positions = config.max_position_embeddings
        self.spec = ModelSpec(
            num_layers=config.num_hidden_layers,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            mlp_size=config.intermediate_size,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            norm_eps=config.rms_norm_eps,
            rope=read_rope(values, head_dim, self.max_positions),
        )

    def weights(self, checkpoint: Checkpoint) -> "_Weights":
        return _Weights(self._config, self.spec, checkpoint)


@dataclass(frozen=True, slots=True)
class _Weights:
    config: _Config
    spec: ModelSpec
    checkpoint: Checkpoint

    def embedding(self) -> Tensor:
        # A tied pair is saved once, and some tools keep it under the head's name.
        name = "model.embed_tokens.weight"
        if self.config.tie_word_embeddings and name not in self.checkpoint:
            name = "lm_head.weight"
        return self._table(name)

    def layer(self, index: int) -> LayerWeights:
        spec, config, prefix = self.spec, self.config, f"model.layers.{index}"
        hidden, heads = spec.hidden_size, spec.num_heads * spec.head_dim
        kv_heads = spec.num_kv_heads * spec.head_dim

        def linear(name: str, outputs: int, inputs: int, biased: bool) -> Linear:
            weight = self.checkpoint.matrix(f"{prefix}.{name}.weight", outputs, inputs)
            bias = self.checkpoint.vector(f"{prefix}.{name}.bias", outputs) if biased else None
            return Linear(weight, bias)

        return LayerWeights(
            attention_norm=self.checkpoint.vector(f"{prefix}.input_layernorm.weight", hidden),
            query=linear("self_attn.q_proj", heads, hidden, config.attention_bias),
            key=linear("self_attn.k_proj", kv_heads, hidden, config.attention_bias),
            value=linear("self_attn.v_proj", kv_heads, hidden, config.attention_bias),
            output=linear("self_attn.o_proj", hidden, heads, config.attention_bias),
            mlp_norm=self.checkpoint.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate=linear("mlp.gate_proj", spec.mlp_size, hidden, config.mlp_bias),
            up=linear("mlp.up_proj", spec.mlp_size, hidden, config.mlp_bias),
            down=linear("mlp.down_proj", hidden, spec.mlp_size, config.mlp_bias),
        )

    def final_norm(self) -> Tensor:
        return self.checkpoint.vector("model.norm.weight", self.spec.hidden_size)

    def head(self) -> Tensor | None:
        return None if self.config.tie_word_embeddings else self._table("lm_head.weight")

    def _table(self, name: str) -> Tensor:
        return self.checkpoint.matrix(name, self.spec.vocab_size, self.spec.hidden_size)
