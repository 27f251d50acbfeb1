"""Runs a model of any size in moments and with no weights, so that it can be tested before loading.

The config, the shapes and the code are the real ones. Each matrix is a view of a small table of
random numbers, and a large product reads only a few rows of its weight.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

_TABLE_ITEMS = 1 << 20
_MAX_WHOLE_ITEMS = 1 << 16  # A weight up to this size is an ordinary one.
_RANK = 32
_PRODUCTS = {torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.bmm}


class StandInWeights(TorchFunctionMode):
    """Fills a module that was built on the meta device. Run the module inside `with` this."""

    def __init__(self, module: PreTrainedModel) -> None:
        super().__init__()
        self._random = torch.Generator().manual_seed(0)
        self._tables: dict[float, torch.Tensor] = {}
        _initialize_all_but_matrices(module)
        for owner in module.modules():
            for name, weight in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, torch.nn.Parameter(self._stand_in(weight), False))
        self._addresses = {table.data_ptr() for table in self._tables.values()}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.linear and self._is_large(args[1]):
            return func(_fold(args[0]), args[1][:, :_RANK], *args[2:], **kwargs)
        if func is torch.addmm and self._is_large(args[2]):
            return func(args[0], _fold(args[1]), args[2][:_RANK], **kwargs)
        if func in _PRODUCTS and self._is_large(args[1]):
            return func(_fold(args[0]), args[1][..., :_RANK, :], **kwargs)
        if func is torch._grouped_mm:  # With all experts alike, a near tie in routing is harmless.
            return _fold(args[0]) @ args[1][0, :_RANK]
        return func(*args, **kwargs)

    def _is_large(self, weight: torch.Tensor) -> bool:
        is_large = weight.dim() > 1 and weight.numel() > _MAX_WHOLE_ITEMS
        return is_large and weight.untyped_storage().data_ptr() in self._addresses

    def _stand_in(self, like: torch.Tensor) -> torch.Tensor:
        if not like.is_floating_point():
            return torch.zeros((), dtype=like.dtype).expand(like.shape)
        if like.dim() <= 1:
            # A scale stays near its initial value, since a model may multiply it by a large
            # constant. But none is left near zero, where it would hide what its branch does.
            mean = like.detach().mean().item()
            spread = 0.1 * (abs(mean) if abs(mean) > 0.01 else 1)
            return torch.empty(like.shape).normal_(mean, spread, generator=self._random)
        if (spread := 2.0 ** -(like.shape[-1].bit_length() // 2)) not in self._tables:
            self._tables[spread] = spread * torch.randn(_TABLE_ITEMS, generator=self._random)
        start = int(torch.randint(_MAX_WHOLE_ITEMS, (), generator=self._random))
        table = self._tables[spread][start:]
        if like.numel() <= len(table):
            return table[: like.numel()].view(like.shape)
        # Each row is the one before it, shifted by one.
        return table.as_strided(like.shape, [int(n < len(table) // like.dim()) for n in like.shape])


def _fold(x: torch.Tensor) -> torch.Tensor:
    """Sum the columns into `_RANK`, as a weight whose rows repeat with that period would."""
    if (width := x.shape[-1]) <= _RANK:
        return x
    return torch.unflatten(functional.pad(x, (0, -width % _RANK)), -1, (-1, _RANK)).sum(-2)


def _initialize_all_but_matrices(module: PreTrainedModel) -> None:
    """This gives tables such as RoPE's frequencies their real values, as loading does."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, torch.zeros_like(buffer, device="cpu"))
        for name, weight in list(owner.named_parameters(recurse=False)):
            if weight.dim() > 1:
                weight._is_hf_initialized = True  # type: ignore[attr-defined]
            else:
                setattr(
                    owner, name, torch.nn.Parameter(torch.ones_like(weight, device="cpu"), False)
                )
    module.initialize_weights()  # type: ignore[no-untyped-call]
