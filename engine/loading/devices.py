"""Chooses between the CPU and GPUs. `on_cpu.py` and `on_gpu.py` load a shard on each."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from baton.engine.calibration import StepLimits
from baton.engine.optional_torch import INSTALL_TORCH
from baton.kernels.dtypes import Quantization
from baton.runtime.errors import SettingsError
from baton.runtime.settings.engine import DEFAULT_MAX_NUM_SEQS, EngineSection

_DRIVERS = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"  # The last is WSL's.
# By the card's memory, since a step's activations and graphs come out of the KV pool.
_GPU_LIMITS = (
    (70e9, StepLimits(256, 8192)),
    (35e9, StepLimits(128, 4096)),
    (0, StepLimits(DEFAULT_MAX_NUM_SEQS, 2048)),
)


@dataclass(frozen=True, slots=True)
class KernelInfo:
    name: str
    instruction_set: str | None = None
    warning: str | None = None  # Why these kernels are slower than this machine could be.


@dataclass(frozen=True, slots=True)
class Gpus:
    """The GPUs that torch sees. Counting them allocates no memory on any."""

    count: int
    has_triton: bool = True


def find_gpus() -> Gpus:
    """A machine with no GPU driver never pays for importing torch."""
    if not any(Path(driver).exists() for driver in _DRIVERS):
        return Gpus(0)
    try:
        import torch
    except (ImportError, OSError):
        return Gpus(0)
    return Gpus(torch.cuda.device_count(), has_triton=find_spec("triton") is not None)


def usable_gpus(settings: EngineSection) -> range:
    """The GPUs that the settings allow, or an empty range for the CPU."""
    wants_gpu = settings.device.startswith("cuda")
    on_cpu = settings.kernels in ("native", "torch") or settings.instruction_set != "auto"
    if wants_gpu and on_cpu:
        raise SettingsError(
            f"--device {settings.device} needs the triton kernels; "
            "leave --kernels and --instruction-set on auto"
        )
    if settings.device == "cpu" or settings.engine != "builtin" or on_cpu:
        return range(0)
    if wants_gpu and not find_spec("torch"):
        raise SettingsError(f"--device {settings.device} needs torch; {INSTALL_TORCH}")
    found, first = find_gpus(), int(settings.device.partition(":")[2] or 0)
    if wants_gpu and first >= found.count:
        raise SettingsError(
            f"--device is {settings.device}, but torch sees {found.count} GPUs; "
            "`baton doctor` says why, and --device cpu needs none"
        )
    if found.count and not found.has_triton:
        raise SettingsError("computing on a GPU needs triton; install it, or give --device cpu")
    return range(first, found.count)


def gpus_for(settings: EngineSection, num_ranks: int) -> range:
    """A GPU for each of a worker's ranks on this host, or an empty range for the CPU."""
    if (usable := usable_gpus(settings)) and len(usable) < num_ranks:
        raise SettingsError(
            f"{num_ranks} ranks need a GPU each, but there are {len(usable)}; "
            "split the model less, add hosts with --nnodes, or give --device cpu"
        )
    return usable[:num_ranks]


def quantization_of(settings: EngineSection) -> Quantization | None:
    return "int8" if settings.quantization == "int8" else None


def max_seqs(settings: EngineSection) -> int:
    return settings.max_num_seqs or _default_limits(settings).num_seqs


def keeps_fp8(settings: EngineSection, gpu: int | None) -> bool:
    """Whether FP8 weights stay so. Otherwise they are rounded to int8, as every kernel can use."""
    if gpu is None or quantization_of(settings):
        return False
    import torch

    # AMD's cards before the MI350 have another FP8.
    return not torch.version.hip and torch.cuda.get_device_capability(gpu) >= (8, 9)


def step_tokens(settings: EngineSection) -> int:
    """The token budget of a step. A GPU needs a far larger one than a CPU to stay busy."""
    return settings.max_num_batched_tokens or _default_limits(settings).num_tokens


def gpu_bytes(gpu: int) -> int:
    import torch

    return int(torch.cuda.get_device_properties(gpu).total_memory)


def _default_limits(settings: EngineSection) -> StepLimits:
    if not (gpus := usable_gpus(settings)):
        return StepLimits(DEFAULT_MAX_NUM_SEQS, 256)
    num_bytes = gpu_bytes(gpus[0])
    return next(limits for least, limits in _GPU_LIMITS if num_bytes >= least)
