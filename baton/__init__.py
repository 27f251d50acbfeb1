"""Baton serves large language models with prefill and decode in separate worker pools."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from baton.llm import LLM
    from baton.outputs import CompletionOutput, RequestOutput
    from baton.runtime.errors import BatonError
    from baton.sampling_params import SamplingParams, StructuredOutputsParams

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "BatonError",
    "CompletionOutput",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]

_MODULES = {
    "LLM": "llm",
    "BatonError": "runtime.errors",
    "CompletionOutput": "outputs",
    "RequestOutput": "outputs",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    """Loaded on first use, so that the command line starts at once."""
    if name not in _MODULES:
        raise AttributeError(f"module 'baton' has no attribute {name!r}")
    return getattr(import_module(f"baton.{_MODULES[name]}"), name)
