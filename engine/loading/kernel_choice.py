"""Which kernels a rank computes on."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from baton.kernels.cores import CoreShare
from baton.kernels.layout import KvMemory
from baton.kernels.model import Model
from baton.kernels.native.choice import NativeUnavailable, choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.spec import ModelSpec, Quantization
from baton.kernels.weights import Weights
from baton.runtime.errors import SettingsError, SetupError, one_line
from baton.runtime.settings.engine import EngineSection

Build = Callable[[ModelSpec, Weights, KvMemory, CoreShare], Model[Any]]


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    instruction_set: str | None = None
    warning: str | None = None  # Why these are slower than this machine could be.


def quantization_of(settings: EngineSection) -> Quantization | None:
    return None if settings.quantization == "none" else settings.quantization


def kernels_for(settings: EngineSection) -> tuple[KernelInfo, Build]:
    """On the CPU."""
    quantization = quantization_of(settings)
    if settings.kernels == "triton":
        return _interpreted(quantization)
    needs_native = f"--quantization {quantization} needs the native kernels"
    warning = None
    if settings.kernels != "torch":
        try:
            native = choose_kernels(settings.instruction_set)
        except NativeUnavailable as error:
            if settings.kernels == "native" or settings.instruction_set != "auto":
                raise SettingsError(
                    f"{error}; leave --kernels and --instruction-set on auto"
                ) from error
            remedy = "install a C++20 compiler, then install Baton again"
            if quantization:
                raise SettingsError(f"{needs_native}, but {error}; {remedy}") from error
            warning = f"on the slow path (PyTorch), because {error}; {remedy}"
        else:
            warning = "; ".join(native.passed_over) or None
            kernels = KernelInfo("native", native.instruction_set, warning)
            return kernels, partial(NativeModel, native.library, quantization=quantization)

    if quantization:
        raise SettingsError(f"{needs_native}; leave --kernels on auto")
    try:
        from baton.kernels.reference import ReferenceModel  # Importing torch takes seconds.
    except (ImportError, OSError) as error:
        raise SetupError(
            f"without the native kernels a worker needs torch, which does not load "
            f"({one_line(error)}); `baton doctor` says what to do"
        ) from error
    return KernelInfo("torch", warning=warning), ReferenceModel


def _interpreted(quantization: Quantization | None) -> tuple[KernelInfo, Build]:
    if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
        raise SettingsError(
            "--kernels triton needs a GPU, and none is in use; leave --kernels on auto, "
            "or install triton and set TRITON_INTERPRET=1 to test them slowly on the CPU"
        )
    from baton.engine.loading.on_gpu import interpreted_model  # With torch and Triton.

    kernels = KernelInfo("triton", warning="in Triton's interpreter, which is only fit for tests")
    return kernels, partial(interpreted_model, quantization=quantization)
