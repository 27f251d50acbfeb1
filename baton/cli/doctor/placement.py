"""Where `baton serve` would put each worker."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from baton.cli.doctor.finding import Finding, from_refusal
from baton.cli.doctor.probe import ROOT, read
from baton.engine.ranks.topology import Topology
from baton.runtime.errors import SetupError
from baton.runtime.settings.commands import KvWorkerSettings, ServeSettings
from baton.supervisor.placement import place_workers


def examine_seats(settings: ServeSettings) -> list[Finding]:
    """It may load torch, so it is for a process of its own."""
    try:
        seating = place_workers(settings)
    except SetupError as error:
        return [from_refusal("device", error, otherwise="leave --device on auto")]
    findings = [Finding("note", "device", seating.remark)] if seating.remark else []
    if not seating.workers[0][1].device.startswith("cuda"):
        return [Finding("ok", "device", "workers would compute on the CPU")]
    return [*judge_seats(seating.workers, _sockets_of_gpus()), *findings]


def judge_seats(
    workers: list[tuple[str, KvWorkerSettings]], sockets: Mapping[int, str]
) -> Iterator[Finding]:
    """`sockets` has, for each GPU where that is known, the processor that it hangs on."""
    for command, own in workers:
        split, first = Topology.of(own).split, int(own.device.removeprefix("cuda:"))
        gpus = range(first, first + split.num_ranks)
        share = f"{own.gpu_memory_utilization:.0%}"
        yield Finding(
            "ok", "device", f"a {command} would take {share} of {_named(gpus)}, on Triton kernels"
        )
        for group in (gpus[at : at + split.tensor] for at in range(0, len(gpus), split.tensor)):
            if len({sockets[gpu] for gpu in group if gpu in sockets}) > 1:
                message = (
                    f"the tensor group {_named(group)} spans CPU sockets, which slows every layer"
                )
                remedy = "order CUDA_VISIBLE_DEVICES by socket, or use --pipeline-parallel-size"
                yield Finding("warning", "device", message, remedy)


def socket_of(pci_address: str, root: Path = ROOT) -> str | None:
    nearby = read(root / "sys/bus/pci/devices" / pci_address / "local_cpulist")
    first_cpu = nearby.partition(",")[0].partition("-")[0]
    return (
        read(root / f"sys/devices/system/cpu/cpu{first_cpu}/topology/physical_package_id") or None
    )


def _sockets_of_gpus() -> dict[int, str]:
    import torch

    cards: Iterator[Any] = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    addresses = (f"{c.pci_domain_id:04x}:{c.pci_bus_id:02x}:{c.pci_device_id:02x}.0" for c in cards)
    return {gpu: socket for gpu, socket in enumerate(map(socket_of, addresses)) if socket}


def _named(gpus: range) -> str:
    return ", ".join(f"cuda:{gpu}" for gpu in gpus)
