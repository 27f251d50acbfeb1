"""Checks NVIDIA and AMD GPUs and their drivers, and whether torch's build supports them.

Nothing here is a failure, because workers can run on the CPU. `placement.py` says where they would
run. `nvidia-smi` has 15 s to answer. A CUDA driver older than NVIDIA's minimum passes if torch sees
the GPU anyway. ROCm passes if torch sees the GPU and has code for its architecture.
"""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baton.cli.doctor.compute import TorchBuild
from baton.cli.doctor.finding import Finding, format_size
from baton.cli.doctor.isolation import ROOT, ProbeFailure, run_program, try_read

_NVIDIA, _AMD = "0x10de", "0x1002"
_GPU_CLASSES = ("0x03", "0x12")  # PCI's display controllers and processing accelerators.
_QUERY = ["--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]
_ROW = re.compile(r"^(.+), (?:(\d+) MiB|[^,]*), (?:(\d+)\.(\d)|[^,]*), (\d+[.\d]*)$", re.M)
# 90010 stands for gfx90a. CPUs are nodes too, with version 0.
_GFX_TARGET = re.compile(r"^gfx_target_version ([1-9]\d*)(\d\d)(\d\d)$", re.M)
# By CUDA's major version. NVIDIA's minor version compatibility makes the minor one irrelevant.
_MIN_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True, slots=True)
class Gpu:
    name: str
    architecture: str | None  # As torch names it: sm_90, gfx942.


@dataclass(frozen=True, slots=True)
class GpuPlatform:
    """One vendor's GPUs, with their driver."""

    name: str  # CUDA or ROCm.
    cards: tuple[Gpu, ...]
    driver: str = ""  # Its version, where known.
    rocm: str = ""  # The version installed on the system.
    fault: tuple[str, str] | None = None  # Why the cards cannot be opened, and the remedy.


def gather_gpus(root: Path = ROOT, timeout_s: float = 15.0) -> list[GpuPlatform]:
    on_bus = {
        try_read(device / "vendor")
        for device in root.glob("sys/bus/pci/devices/*")
        if try_read(device / "class").startswith(_GPU_CLASSES)
    }
    found = _gather_nvidia(root, _NVIDIA in on_bus, timeout_s), _gather_amd(root, _AMD in on_bus)
    return [platform for platform in found if platform]


def _gather_nvidia(root: Path, is_on_bus: bool, timeout_s: float) -> GpuPlatform | None:
    module = re.search(r"NVRM.*?\s(\d+\.[.\d]+)\s", try_read(root / "proc/driver/nvidia/version"))
    driver = module[1] if module else ""
    if not (program := shutil.which("nvidia-smi")):
        if not (driver or is_on_bus):
            return None
        missing = "nvidia-smi is not on PATH" if driver else "no driver is loaded"
        remedy = "install NVIDIA's driver and its tools; start a container with --gpus all"
        problem = f"there is an NVIDIA card, but {missing}"
        return GpuPlatform("CUDA", (), driver, fault=(problem, remedy))
    table = run_program([program, *_QUERY], timeout_s)
    if isinstance(table, ProbeFailure) or not (rows := _ROW.findall(table)):
        reason = table.reason if isinstance(table, ProbeFailure) else "it lists no card"
        remedy = "reboot if the driver was just updated; else see dmesg, and install it again"
        return GpuPlatform("CUDA", (), driver, fault=(f"nvidia-smi fails ({reason})", remedy))
    cards = tuple(
        Gpu(f"{name}, {format_size(int(mib) << 20)}" if mib else name, f"sm_{x}{y}" if x else None)
        for name, mib, x, y, _ in rows
    )
    return GpuPlatform("CUDA", cards, driver=rows[0][-1])


def _gather_amd(root: Path, is_on_bus: bool) -> GpuPlatform | None:
    cards = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        if target := _GFX_TARGET.search(try_read(node)):
            cards.append(Gpu("AMD GPU", f"gfx{target[1]}{int(target[2]):x}{int(target[3]):x}"))
    if not (cards or is_on_bus):
        return None
    fault, kfd = None, root / "dev/kfd"
    renderers = list(root.glob("dev/dri/renderD*"))
    if not (kfd.exists() and renderers):
        fault = (
            "there is an AMD card, but /dev/kfd or /dev/dri/renderD* is missing",
            "load the amdgpu driver; start a container with --device /dev/kfd --device /dev/dri",
        )
    elif not (_may_open(kfd) and any(map(_may_open, renderers))):
        fault = (
            "this user may not open /dev/kfd or /dev/dri/renderD*",
            "run `sudo usermod -aG render,video $USER` and log in again; "
            "give a container those groups with --group-add",
        )
    driver = try_read(root / "sys/module/amdgpu/version")
    rocm = try_read(root / "opt/rocm/.info/version")
    return GpuPlatform("ROCm", tuple(cards), driver, rocm, fault)


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def judge_gpus(
    platforms: list[GpuPlatform], torch: TorchBuild | ProbeFailure | None
) -> Iterator[Finding]:
    if not platforms:
        yield Finding("note", "gpu", "no NVIDIA or AMD card, and Baton needs none")
    for platform in platforms:
        for card, count in Counter(platform.cards).items():
            driver = platform.driver and f"driver {platform.driver}"
            details = filter(None, [card.architecture, driver])
            yield Finding("note", "gpu", ", ".join([f"{count} x {card.name}", *details]))
        if platform.fault:
            yield Finding("warning", "gpu", *platform.fault)
        elif isinstance(torch, TorchBuild):
            yield _judge_build(platform, torch)
            if torch.triton_lacks:
                problem = "Triton cannot build kernels here, so a GPU would be far slower"
                yield Finding("warning", "gpu", problem, f"install {torch.triton_lacks}")


def _judge_build(platform: GpuPlatform, torch: TorchBuild) -> Finding:
    def warning(problem: str, remedy: str) -> Finding:
        return Finding("warning", "gpu", f"torch is built for {torch.build}{problem}", remedy)

    is_cuda = platform.name == "CUDA"
    if not (version := torch.cuda if is_cuda else torch.rocm):
        remedy = f"install a {platform.name} build of torch, or workers stay on the CPU"
        return warning(f", not {platform.name}", remedy)
    # A forward compatibility package can make an older driver work, so trust what torch sees.
    if is_cuda and not torch.sees_gpu:
        driver, least = _major(platform.driver), _MIN_DRIVER.get(_major(version), 0)
        if driver < least:
            older = [cuda for cuda, floor in _MIN_DRIVER.items() if floor <= driver]
            other = f", or install a torch built for CUDA {max(older)}" if older else ""
            problem = f", which needs driver {least} or later, not {platform.driver}"
            return warning(problem, f"update the driver{other}")
    for wanted in (card.architecture for card in platform.cards):
        built = torch.architectures
        if wanted and built and not any(_runs_on(each, wanted) for each in built):
            problem = f" with code for {' '.join(built)}, and none of it runs on {wanted}"
            return warning(problem, f"install a torch whose build includes {wanted}")
    if not torch.sees_gpu:
        if platform.rocm and _major(platform.rocm) != _major(version):
            remedy = f"install a torch built for ROCm {_major(platform.rocm)}, or change ROCm"
            return warning(f" and sees no card; the system has ROCm {platform.rocm}", remedy)
        variable = "CUDA_VISIBLE_DEVICES" if is_cuda else "HIP_VISIBLE_DEVICES"
        return warning(", but sees no card", f"check {variable}, then update the driver")
    system = f"; the system has ROCm {platform.rocm}" if platform.rocm else ""
    return Finding("ok", "gpu", f"torch's {torch.build} build suits the driver and cards{system}")


def _runs_on(built: str, card: str) -> bool:
    if not (code := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", built)):
        return built.partition(":")[0] == card  # AMD's names may carry features, as in :xnack-.
    kind, target, suffix, actual = code[1], int(code[2]), code[3], int(card.removeprefix("sm_"))
    if suffix == "a":  # Code with this suffix runs on that one architecture only.
        return target == actual
    is_portable = kind == "compute" and not suffix  # PTX, which the driver compiles.
    return target <= actual and (is_portable or target // 10 == actual // 10)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
