"""Whether ranks compute on GPUs, and on which. A machine without one never waits for torch."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from baton.runtime.errors import SettingsError
from baton.runtime.settings.engine import EngineSection

_DRIVERS = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"  # The last is WSL's.


@dataclass(frozen=True, slots=True)
class Gpus:
    """Those that torch sees, which it does without taking memory on any."""

    count: int
    has_triton: bool = True


def find_gpus() -> Gpus:
    if not any(Path(driver).exists() for driver in _DRIVERS):
        return Gpus(0)
    try:
        import torch
    except (ImportError, OSError):
        return Gpus(0)
    return Gpus(torch.cuda.device_count(), has_triton=find_spec("triton") is not None)


def usable_gpus(settings: EngineSection) -> range:
    """Empty for the CPU. Raises if the settings insist on what is not there."""
    insists = settings.device.startswith("cuda")
    on_cpu = settings.kernels in ("native", "torch") or settings.instruction_set != "auto"
    if insists and on_cpu:
        raise SettingsError(
            f"--device {settings.device} needs the triton kernels; "
            "leave --kernels and --instruction-set on auto"
        )
    if settings.device == "cpu" or settings.engine != "builtin" or on_cpu:
        return range(0)
    found, first = find_gpus(), int(settings.device.partition(":")[2] or 0)
    if insists and first >= found.count:
        raise SettingsError(
            f"--device is {settings.device}, but torch sees {found.count} GPUs; "
            "`baton doctor` says why, and --device cpu needs none"
        )
    if found.count and not found.has_triton:
        raise SettingsError("computing on a GPU needs triton; install it, or give --device cpu")
    return range(first, found.count)


def gpus_for(settings: EngineSection, num_ranks: int) -> range:
    """One for each of a worker's ranks on this host, or none."""
    if (usable := usable_gpus(settings)) and len(usable) < num_ranks:
        raise SettingsError(
            f"{num_ranks} ranks need a GPU each, but there are {len(usable)}; "
            "split the model less, add hosts with --nnodes, or give --device cpu"
        )
    return usable[:num_ranks]


def step_tokens(settings: EngineSection) -> int:
    """A GPU needs many more than a CPU to be kept busy."""
    return settings.max_num_batched_tokens or (2048 if usable_gpus(settings) else 256)
