"""What a worker would compute with: the native kernels, or torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

from baton.cli.doctor.finding import Finding, Level
from baton.cli.doctor.probe import Broken, run_apart
from baton.runtime.settings.engine import EngineSection

_LEAST_TORCH = (2, 9)
_REBUILD = "install a C++20 compiler, then install Baton again"


@dataclass(frozen=True, slots=True)
class Native:
    instruction_set: str | None  # None: no set can be used.
    problem: str = ""  # Why not, or why not a wider one.


@dataclass(frozen=True, slots=True)
class Torch:
    version: str
    cuda: str | None = None
    rocm: str | None = None
    architectures: tuple[str, ...] = ()  # As in sm_90, compute_90 or gfx942.
    sees_gpu: bool = False

    @property
    def build(self) -> str:
        return f"CUDA {self.cuda}" if self.cuda else f"ROCm {self.rocm}" if self.rocm else "CPUs"


def gather_native(settings: EngineSection) -> Native | Broken:
    return run_apart(partial(_load_native, settings.instruction_set))


def _load_native(wanted: str) -> Native:
    from baton.kernels.native.choice import NativeUnavailable, choose_kernels

    try:
        kernels = choose_kernels(wanted)
    except NativeUnavailable as error:
        return Native(None, str(error))
    return Native(kernels.instruction_set, "; ".join(kernels.passed_over))


def gather_torch() -> Torch | Broken | None:
    """None when it is not installed."""
    return run_apart(_load_torch) if find_spec("torch") else None


def _load_torch() -> Torch:
    import torch

    cuda, rocm = torch.version.cuda, torch.version.hip
    if not (cuda or rocm):
        return Torch(str(torch.__version__))
    # In some releases `get_arch_list` is empty unless the driver works.
    architectures = tuple((torch._C._cuda_getArchFlags() or "").split())
    return Torch(str(torch.__version__), cuda, rocm, architectures, torch.cuda.is_available())


def judge_compute(
    settings: EngineSection, native: Native | Broken, torch: Torch | Broken | None
) -> Iterator[Finding]:
    computes = settings.engine != "mock"
    uses_native = computes and settings.kernels != "torch"
    is_forced = (settings.kernels, settings.instruction_set) != ("auto", "auto")
    is_quantized = settings.quantization != "none"
    needs_native = f"--quantization {settings.quantization} needs the native kernels"
    may_fall_back = not (is_forced or is_quantized)
    is_missing = isinstance(native, Native) and not native.instruction_set
    needs_torch = computes and (settings.kernels == "torch" or (may_fall_back and is_missing))

    if computes and is_quantized and not uses_native:
        yield Finding("failure", "kernels", needs_native, "leave --kernels on auto")
    elif isinstance(native, Broken):
        yield Finding(
            "failure" if uses_native else "warning",
            "kernels",
            f"the native kernels did not finish their self-check ({native.reason})",
            "install Baton again on this machine; until then, try --instruction-set portable",
        )
    elif is_missing:
        level: Level = "warning"
        message, remedy = native.problem, _REBUILD
        if uses_native and is_forced:
            level, remedy = "failure", f"leave --kernels and --instruction-set on auto, or {remedy}"
        elif uses_native and is_quantized:
            level, message = "failure", f"{needs_native}, but {message}"
        elif uses_native and isinstance(torch, Torch):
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


def _judge_torch(torch: Torch | Broken | None, is_needed: bool) -> Finding:
    level: Level = "failure" if is_needed else "warning"
    install = "install torch {}.{} or later".format(*_LEAST_TORCH)
    use = "workers need it" if is_needed else "these settings do not need it"
    if torch is None and not is_needed:
        return Finding("note", "torch", f"torch is not installed, and {use}")
    if torch is None:
        remedy = f"{install}, or use the native kernels"
        return Finding(level, "torch", f"torch is not installed, and {use}", remedy)
    if isinstance(torch, Broken):
        message = f"torch does not load ({torch.reason}), and {use}"
        return Finding(level, "torch", message, f"uninstall it, then {install}")
    if tuple(map(int, torch.version.split(".")[:2])) < _LEAST_TORCH:
        return Finding(level, "torch", f"torch {torch.version} is too old, and {use}", install)
    return Finding("ok", "torch", f"torch {torch.version}, built for {torch.build}")
