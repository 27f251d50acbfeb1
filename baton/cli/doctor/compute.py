"""Checks that the native kernels load and agree with the portable ones, and checks torch."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from baton.cli.doctor.finding import Finding, Level
from baton.cli.doctor.isolation import ProbeFailure, run_isolated
from baton.runtime.settings.engine import EngineSection

_MIN_TORCH = (2, 9)
_REBUILD = "install a C++20 compiler, then install Baton again"


@dataclass(frozen=True, slots=True)
class NativeKernels:
    instruction_set: str | None  # None if no instruction set works.
    problem: str = ""  # Why none works, or why a wider one was skipped.


@dataclass(frozen=True, slots=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    rocm: str | None = None
    architectures: tuple[str, ...] = ()  # As in sm_90, compute_90 or gfx942.
    sees_gpu: bool = False
    triton_lacks: str = ""  # What Triton needs to build its launchers, and does not find.

    @property
    def build(self) -> str:
        return f"CUDA {self.cuda}" if self.cuda else f"ROCm {self.rocm}" if self.rocm else "CPUs"


def load_native(wanted: str) -> NativeKernels:
    from baton.kernels.native.choice import NativeUnavailable, choose_kernels

    try:
        kernels = choose_kernels(wanted)
    except NativeUnavailable as error:
        return NativeKernels(None, str(error))
    return NativeKernels(kernels.instruction_set, "; ".join(kernels.passed_over))


def gather_torch() -> TorchBuild | ProbeFailure | None:
    """Returns None if torch is not installed."""
    return run_isolated(_load_torch) if find_spec("torch") else None


def _load_torch() -> TorchBuild:
    import torch

    cuda, rocm = torch.version.cuda, torch.version.hip
    if not (cuda or rocm):
        return TorchBuild(str(torch.__version__))
    # In some releases `get_arch_list` is empty unless the driver works.
    architectures = tuple((torch._C._cuda_getArchFlags() or "").split())
    found = architectures, torch.cuda.is_available(), what_triton_lacks()
    return TorchBuild(str(torch.__version__), cuda, rocm, *found)


def what_triton_lacks() -> str:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)})"
    has_headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()
    return "" if has_headers else "Python's headers (on Debian, python3-dev)"


def judge_compute(
    settings: EngineSection,
    native: NativeKernels | ProbeFailure,
    torch: TorchBuild | ProbeFailure | None,
) -> Iterator[Finding]:
    computes = settings.engine != "mock"
    uses_native = computes and settings.kernels != "torch"
    is_forced = (settings.kernels, settings.instruction_set) != ("auto", "auto")
    is_quantized = settings.quantization == "int8"
    needs_native = f"--quantization {settings.quantization} needs the native kernels"
    may_fall_back = not (is_forced or is_quantized)
    is_missing = isinstance(native, NativeKernels) and not native.instruction_set
    needs_torch = computes and (settings.kernels == "torch" or (may_fall_back and is_missing))

    if computes and is_quantized and not uses_native:
        yield Finding("failure", "kernels", needs_native, "leave --kernels on auto")
    elif isinstance(native, ProbeFailure):
        message = f"the native kernels did not finish their self-check ({native.reason})"
        remedy = "install Baton again on this machine; until then, try --instruction-set portable"
        yield Finding("failure" if uses_native else "warning", "kernels", message, remedy)
    elif is_missing:
        level: Level = "warning"
        message, remedy = native.problem, _REBUILD
        if uses_native and is_forced:
            level, remedy = "failure", f"leave --kernels and --instruction-set on auto, or {remedy}"
        elif uses_native and is_quantized:
            level, message = "failure", f"{needs_native}, but {message}"
        elif uses_native and isinstance(torch, TorchBuild):
            message += ", so workers would take the slow path (PyTorch)"
        elif uses_native:
            level = "failure"
        yield Finding(level, "kernels", message, remedy)
    elif native.problem:
        message = f"only the {native.instruction_set} kernels work, because {native.problem}"
        yield Finding("warning", "kernels", message, _REBUILD)
    else:
        message = f"the native {native.instruction_set} kernels load and pass their self-check"
        yield Finding("ok", "kernels", message)
    yield _judge_torch(torch, needs_torch)


def _judge_torch(torch: TorchBuild | ProbeFailure | None, is_needed: bool) -> Finding:
    level: Level = "failure" if is_needed else "warning"
    install = "install torch {}.{} or later (`make torch` does)".format(*_MIN_TORCH)
    use = "workers need it" if is_needed else "these settings do not need it"
    if torch is None and not is_needed:
        return Finding("note", "torch", f"torch is not installed, and {use} (`make torch` adds it)")
    if torch is None:
        remedy = f"{install}, or use the native kernels"
        return Finding(level, "torch", f"torch is not installed, and {use}", remedy)
    if isinstance(torch, ProbeFailure):
        message = f"torch does not load ({torch.reason}), and {use}"
        return Finding(level, "torch", message, f"uninstall it, then {install}")
    if tuple(map(int, torch.version.split(".")[:2])) < _MIN_TORCH:
        return Finding(level, "torch", f"torch {torch.version} is too old, and {use}", install)
    return Finding("ok", "torch", f"torch {torch.version}, built for {torch.build}")
