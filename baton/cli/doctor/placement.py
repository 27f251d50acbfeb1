"""Shows the devices that `baton serve` would use, and warns of tensor groups across sockets."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from baton.cli.doctor.finding import Finding, failure_from_error
from baton.cli.doctor.isolation import ROOT, try_read
from baton.engine.ranks.topology import Topology
from baton.runtime.errors import SetupError
from baton.runtime.settings.commands import KvWorkerSettings, ServeSettings
from baton.supervisor.placement import place_workers


def examine_placement(settings: ServeSettings) -> list[Finding]:
    """This may import torch, so call it through `run_isolated`."""
    try:
        placement = place_workers(settings)
    except SetupError as error:
        return [failure_from_error("device", error, "leave --device on auto")]
    findings = [Finding("note", "device", placement.note)] if placement.note else []
    if not placement.workers[0][1].device.startswith("cuda"):
        return [Finding("ok", "device", "workers would compute on the CPU")]
    return [*judge_placement(placement.workers, _sockets_of_gpus()), *findings]


def judge_placement(
    workers: list[tuple[str, KvWorkerSettings]], sockets: Mapping[int, str]
) -> Iterator[Finding]:
    """`sockets` maps each GPU to the CPU socket that it is attached to, where that is known."""
    for command, own in workers:
        split, first = Topology.of(own).split, int(own.device.removeprefix("cuda:"))
        gpus = range(first, first + split.num_ranks)
        share = f"{own.gpu_memory_utilization:.0%} of {_named(gpus)}"
        yield Finding("ok", "device", f"a {command} would take {share}, on Triton kernels")
        for group in (gpus[at : at + split.tensor] for at in range(0, len(gpus), split.tensor)):
            if len({sockets[gpu] for gpu in group if gpu in sockets}) > 1:
                message = f"the tensor group {_named(group)} spans CPU sockets, slowing each layer"
                remedy = "order CUDA_VISIBLE_DEVICES by socket, or use --pipeline-parallel-size"
                yield Finding("warning", "device", message, remedy)


def socket_of(pci_address: str, root: Path = ROOT) -> str | None:
    nearby = try_read(root / "sys/bus/pci/devices" / pci_address / "local_cpulist")
    first_cpu = nearby.partition(",")[0].partition("-")[0]
    topology = root / f"sys/devices/system/cpu/cpu{first_cpu}/topology"
    return try_read(topology / "physical_package_id") or None


def _sockets_of_gpus() -> dict[int, str]:
    import torch

    cards: Iterator[Any] = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    addresses = (f"{c.pci_domain_id:04x}:{c.pci_bus_id:02x}:{c.pci_device_id:02x}.0" for c in cards)
    return {gpu: socket for gpu, socket in enumerate(map(socket_of, addresses)) if socket}


def _named(gpus: range) -> str:
    return ", ".join(f"cuda:{gpu}" for gpu in gpus)
