"""NVIDIA and AMD cards, their drivers, and whether torch's build suits them.

Nothing here is a failure, since workers can do without. `seats.py` says whether they would.
"""

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baton.cli.doctor.compute import Torch
from baton.cli.doctor.finding import Finding, size
from baton.cli.doctor.probe import ROOT, Broken, read, run_program

_NVIDIA, _AMD = "0x10de", "0x1002"
_GPU_CLASSES = ("0x03", "0x12")  # PCI's display controllers and processing accelerators.
_QUERY = ["--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]
_ROW = re.compile(r"^(.+), (?:(\d+) MiB|[^,]*), (?:(\d+)\.(\d)|[^,]*), (\d+[.\d]*)$", re.M)
# By NVIDIA's minor version compatibility, every CUDA of one major version has the same floor.
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    architecture: str | None  # As torch names it: sm_90, gfx942.


@dataclass(frozen=True, slots=True)
class Vendor:
    """One maker's cards, and the software under them."""

    platform: str  # CUDA or ROCm.
    cards: tuple[Card, ...]
    driver: str = ""  # Its version, where known.
    rocm: str = ""  # The version installed on the system.
    fault: tuple[str, str] | None = None  # Why the cards cannot be opened, and the remedy.


def gather_gpus(root: Path = ROOT, timeout_s: float = 15.0) -> list[Vendor]:
    on_bus = {
        read(device / "vendor")
        for device in root.glob("sys/bus/pci/devices/*")
        if read(device / "class").startswith(_GPU_CLASSES)
    }
    found = _gather_nvidia(root, _NVIDIA in on_bus, timeout_s), _gather_amd(root, _AMD in on_bus)
    return [vendor for vendor in found if vendor]


def _gather_nvidia(root: Path, is_on_bus: bool, timeout_s: float) -> Vendor | None:
    module = re.search(r"NVRM.*?\s(\d+\.[.\d]+)\s", read(root / "proc/driver/nvidia/version"))
    driver = module[1] if module else ""
    if not (program := shutil.which("nvidia-smi")):
        if not (driver or is_on_bus):
            return None
        missing = "nvidia-smi is not on PATH" if driver else "no driver is loaded"
        remedy = "install NVIDIA's driver and its tools; start a container with --gpus all"
        return Vendor("CUDA", (), driver, fault=(f"there is an NVIDIA card, but {missing}", remedy))
    table = run_program([program, *_QUERY], timeout_s)
    if isinstance(table, Broken) or not (rows := _ROW.findall(table)):
        reason = table.reason if isinstance(table, Broken) else "it lists no card"
        remedy = "reboot if the driver was just updated; else see dmesg, and install it again"
        return Vendor("CUDA", (), driver, fault=(f"nvidia-smi fails ({reason})", remedy))
    cards = tuple(
        Card(f"{name}, {size(int(mib) << 20)}" if mib else name, f"sm_{x}{y}" if x else None)
        for name, mib, x, y, _ in rows
    )
    return Vendor("CUDA", cards, driver=rows[0][-1])


def _gather_amd(root: Path, is_on_bus: bool) -> Vendor | None:
    cards = []
    for node in sorted(root.glob("sys/class/kfd/kfd/topology/nodes/*/properties")):
        # Processors are nodes too, with version 0. 90010 stands for gfx90a.
        if target := re.search(r"^gfx_target_version ([1-9]\d*)(\d\d)(\d\d)$", read(node), re.M):
            cards.append(Card("AMD GPU", f"gfx{target[1]}{int(target[2]):x}{int(target[3]):x}"))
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
    driver, rocm = read(root / "sys/module/amdgpu/version"), read(root / "opt/rocm/.info/version")
    return Vendor("ROCm", tuple(cards), driver, rocm, fault)


def _may_open(device: Path) -> bool:
    return os.access(device, os.R_OK | os.W_OK)


def judge_gpus(vendors: list[Vendor], torch: Torch | Broken | None) -> Iterator[Finding]:
    if not vendors:
        yield Finding("note", "gpu", "no NVIDIA or AMD card, and Baton needs none")
    for vendor in vendors:
        for card, count in Counter(vendor.cards).items():
            driver = vendor.driver and f"driver {vendor.driver}"
            details = filter(None, [card.architecture, driver])
            yield Finding("note", "gpu", ", ".join([f"{count} x {card.name}", *details]))
        if vendor.fault:
            yield Finding("warning", "gpu", *vendor.fault)
        elif isinstance(torch, Torch):
            yield _judge_build(vendor, torch)


def _judge_build(vendor: Vendor, torch: Torch) -> Finding:
    def warning(problem: str, remedy: str) -> Finding:
        return Finding("warning", "gpu", f"torch is built for {torch.build}{problem}", remedy)

    is_cuda = vendor.platform == "CUDA"
    if not (version := torch.cuda if is_cuda else torch.rocm):
        remedy = f"install a {vendor.platform} build of torch, or workers stay on the CPU"
        return warning(f", not {vendor.platform}", remedy)
    # A forward compatibility package lets an older driver serve, so torch has the last word.
    if is_cuda and not torch.sees_gpu:
        driver, least = _major(vendor.driver), _LEAST_DRIVER.get(_major(version), 0)
        if driver < least:
            older = [cuda for cuda, floor in _LEAST_DRIVER.items() if floor <= driver]
            other = f", or install a torch built for CUDA {max(older)}" if older else ""
            problem = f", which needs driver {least} or later, not {vendor.driver}"
            return warning(problem, f"update the driver{other}")
    for wanted in (card.architecture for card in vendor.cards):
        built = torch.architectures
        if wanted and built and not any(_runs_on(each, wanted) for each in built):
            problem = f" with code for {' '.join(built)}, and none of it runs on {wanted}"
            return warning(problem, f"install a torch whose build includes {wanted}")
    if not torch.sees_gpu:
        if vendor.rocm and _major(vendor.rocm) != _major(version):
            remedy = f"install a torch built for ROCm {_major(vendor.rocm)}, or change ROCm"
            return warning(f" and sees no card; the system has ROCm {vendor.rocm}", remedy)
        variable = "CUDA_VISIBLE_DEVICES" if is_cuda else "HIP_VISIBLE_DEVICES"
        return warning(", but sees no card", f"check {variable}, then update the driver")
    system = f"; the system has ROCm {vendor.rocm}" if vendor.rocm else ""
    return Finding("ok", "gpu", f"torch's {torch.build} build suits the driver and cards{system}")


def _runs_on(built: str, card: str) -> bool:
    if not (code := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", built)):
        return built.partition(":")[0] == card  # AMD's names may carry features, as in :xnack-.
    kind, target, suffix, actual = code[1], int(code[2]), code[3], int(card.removeprefix("sm_"))
    if suffix == "a":  # For that one architecture.
        return target == actual
    is_portable = kind == "compute" and not suffix  # PTX, which the driver compiles.
    return target <= actual and (is_portable or target // 10 == actual // 10)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
