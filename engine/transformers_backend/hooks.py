"""The attention and mask functions that transformers calls, and the forward pass that uses them."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from baton.runtime.errors import UnsupportedModel

IMPLEMENTATION = "baton"


@dataclass(frozen=True, slots=True)
class MaskRule:
    """Stands where transformers expects a mask. A model that computes with its mask fails on it."""

    is_visible: Callable[..., torch.Tensor]  # Of the batch, head, query position and key position.
    local_size: int | None  # The size of a sliding window, or of a chunk.

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedModel("it computes with its attention mask outside of attention")

    __add__ = __radd__ = __getitem__ = _refuse


@dataclass(frozen=True, slots=True)
class AttentionCall:
    """The arguments of one layer's attention. The tensors are [row, head, head_dim]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    mask: object
    options: dict[str, Any]


Attend = Callable[[AttentionCall], torch.Tensor]

# Many models do not pass keyword arguments down to their attention, so the step cannot be one.
_attend: ContextVar[Attend] = ContextVar("attend")


def run_flat(
    module: PreTrainedModel,
    attend: Attend,
    tokens: torch.Tensor,
    positions: torch.Tensor,
    logit_rows: torch.Tensor,
) -> torch.Tensor:
    """Run the rows as one sequence, and return the logits of `logit_rows`."""
    selects_rows = "logits_to_keep" in inspect.signature(module.forward).parameters
    previous = _attend.set(attend)
    try:
        logits: torch.Tensor = module(
            input_ids=tokens[None],
            position_ids=positions[None],
            # Without this, transformers would look for packed sequences and change the mask's rule.
            attention_mask=torch.ones_like(tokens)[None],
            use_cache=False,
            return_dict=True,
            **({"logits_to_keep": logit_rows} if selects_rows else {}),
        ).logits[0]
    finally:
        _attend.reset(previous)
    return logits if selects_rows else logits[logit_rows]


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if len(query) != 1:
        raise UnsupportedModel("its attention regroups the tokens")
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    return _attend.get()(AttentionCall(queries, keys, values, attention_mask, options))[None], None


def _mask(
    mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
