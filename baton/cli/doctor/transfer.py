"""Checks what KV transfers need: UCX, RDMA ports, room in /dev/shm and the locked-memory limit."""

import ctypes
import os
import re
import resource
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from baton.cli.doctor.finding import Finding, format_size
from baton.cli.doctor.isolation import ROOT, ProbeFailure, run_isolated, try_read
from baton.kvtransfer.ucx_setup import UcxUnavailable, installed_runtimes
from baton.runtime.settings.commands import ServeSettings

_SHM_BYTES_PER_WORKER = 5_000_000  # UCX 1.23 takes 4.3 MB.
_CAP_IPC_LOCK = 1 << 14
_USE_TCP = "use --kv-transport tcp"


@dataclass(frozen=True, slots=True)
class UcxInfo:
    version: str = ""
    transports: tuple[str, ...] = ()  # Each with its device, as in rc_mlx5/mlx5_0:1.
    problem: str | None = None  # Why it does not start.


@dataclass(frozen=True, slots=True)
class RdmaPort:
    name: str
    state: str
    link_layer: str
    rate: str


@dataclass(frozen=True, slots=True)
class FabricInfo:
    ports: tuple[RdmaPort, ...]
    ptrace_scope: int
    shm_free_bytes: int | None  # None if /dev/shm is missing or not writable.
    lockable_bytes: int | None  # None if there is no limit.


def gather_ucx(allows_tcp: bool) -> UcxInfo | ProbeFailure | None:
    """Starts UCX as a worker would. Returns None if it is not installed."""
    return run_isolated(partial(_start_ucx, allows_tcp)) if installed_runtimes() else None


def _start_ucx(allows_tcp: bool) -> UcxInfo:
    from baton.kvtransfer.pool import HostPool
    from baton.kvtransfer.ucx import UcxTransport

    problem = None
    with tempfile.NamedTemporaryFile() as file:
        # NIXL exposes neither UCX's transports nor its errors, so they are read from its log.
        os.environ.update(UCX_LOG_LEVEL="debug", UCX_LOG_FILE=file.name)
        try:
            UcxTransport(HostPool(memoryview(bytearray(1 << 16))), "127.0.0.1", allows_tcp).close()
        except UcxUnavailable as error:
            problem = str(error)
        ctypes.CDLL(None).fflush(None)
        log = try_read(Path(file.name))
    if problem:
        reason = re.search(r"UCX\s+ERROR\s+(.*)", log)
        return UcxInfo(problem=f"{problem}: {reason[1]}" if reason else problem)
    version = re.search(r"Version (\S+)", log)
    transports = re.findall(r"created interface\S+ using (\S+)", log)
    return UcxInfo(version[1] if version else "", tuple(dict.fromkeys(transports)))


def gather_fabric(root: Path = ROOT) -> FabricInfo:
    ports = tuple(
        RdmaPort(
            name=f"{port.parent.parent.name}:{port.name}",
            state=try_read(port / "state").rpartition(" ")[2],  # As in "4: ACTIVE".
            link_layer=try_read(port / "link_layer"),
            rate=try_read(port / "rate"),
        )
        for port in sorted(root.glob("sys/class/infiniband/*/ports/*"))
    )
    shm = root / "dev/shm"
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capabilities = re.search(r"CapEff:\s*(\w+)", try_read(root / "proc/self/status"))
    is_exempt = capabilities and int(capabilities[1], 16) & _CAP_IPC_LOCK
    return FabricInfo(
        ports,
        ptrace_scope=int(try_read(root / "proc/sys/kernel/yama/ptrace_scope") or 0),
        shm_free_bytes=shutil.disk_usage(shm).free if os.access(shm, os.W_OK) else None,
        lockable_bytes=None if is_exempt or limit == resource.RLIM_INFINITY else limit,
    )


def judge_transfer(
    settings: ServeSettings, ucx: UcxInfo | ProbeFailure | None, fabric: FabricInfo
) -> Iterator[Finding]:
    has_rdma = any(port.state == "ACTIVE" for port in fabric.ports)
    yield _judge_ucx(settings.kv_transport, ucx, has_rdma)
    running = ucx if isinstance(ucx, UcxInfo) and not ucx.problem else None
    if running:
        yield _judge_attach(running, fabric.ptrace_scope)
    if not fabric.ports:
        yield Finding("note", "rdma", "no RDMA device, so blocks cross hosts over TCP")
    for port in fabric.ports:
        yield _judge_port(port, running, has_rdma)
    yield _judge_shm(fabric.shm_free_bytes, settings.num_prefill + settings.decode, bool(running))
    yield _judge_memlock(fabric.lockable_bytes, matters=bool(running) and has_rdma)


def _judge_ucx(wanted: str, ucx: UcxInfo | ProbeFailure | None, has_rdma: bool) -> Finding:
    if wanted == "tcp":
        return Finding("note", "ucx", "not tried, since --kv-transport is tcp")
    if isinstance(ucx, ProbeFailure):  # A worker would crash too, and not fall back to TCP.
        remedy = f"install Baton's `ucx` extra again, or {_USE_TCP}"
        return Finding("failure", "ucx", f"UCX fails at startup ({ucx.reason})", remedy)
    if ucx and not ucx.problem:
        return Finding("ok", "ucx", f"UCX {ucx.version} starts, with {', '.join(ucx.transports)}")
    problem, remedy = "UCX is not installed", "install Baton's `ucx` extra"
    if ucx and ucx.problem:
        problem, remedy = ucx.problem, f"check the UCX_* variables, or {remedy} again"
    if wanted == "ucx":
        return Finding("failure", "ucx", problem, f"{remedy}, or {_USE_TCP}")
    if ucx or has_rdma:
        return Finding("warning", "ucx", f"{problem}, so blocks would move over TCP", remedy)
    return Finding("note", "ucx", f"{problem}, so blocks move over TCP")


def _judge_attach(ucx: UcxInfo, ptrace_scope: int) -> Finding:
    if "cma/memory" in ucx.transports:
        return Finding("ok", "ucx", "cross-memory attach is on, for direct copies within this host")
    problem = "cross-memory attach is off, so copies within this host are slower"
    if ptrace_scope < 2:  # At 1, UCX can grant the permission itself.
        remedy = "leave cma in UCX_TLS, and let a container call process_vm_readv"
        return Finding("warning", "ucx", problem, remedy)
    remedy = "set kernel.yama.ptrace_scope to 1 with sysctl, if your security policy allows"
    reboot = "; from 3, that takes a reboot" * (ptrace_scope == 3)
    return Finding("warning", "ucx", f"{problem}: ptrace_scope is {ptrace_scope}", remedy + reboot)


def _judge_port(port: RdmaPort, ucx: UcxInfo | None, has_rdma: bool) -> Finding:
    state = f"{port.name} is {port.state} ({port.link_layer}, {port.rate})"
    if port.state != "ACTIVE":
        if has_rdma:  # A card's second port often has no cable.
            return Finding("note", "rdma", state)
        is_unmanaged = (port.state, port.link_layer) == ("INIT", "InfiniBand")
        remedy = "start a subnet manager" if is_unmanaged else "check its cable and switch port"
        return Finding("warning", "rdma", state, remedy)
    if ucx and not any(each.endswith(f"/{port.name}") for each in ucx.transports):
        remedy = "check UCX_NET_DEVICES and UCX_TLS, and install rdma-core; "
        remedy += "start a container with --device /dev/infiniband"
        return Finding("warning", "rdma", f"{state}, but UCX does not use it", remedy)
    return Finding("ok", "rdma", state)


def _judge_shm(free_bytes: int | None, num_workers: int, is_used: bool) -> Finding:
    state = "is missing or not writable"
    if free_bytes is not None:
        state = f"has {format_size(free_bytes)} free"
    needed = num_workers * _SHM_BYTES_PER_WORKER
    if not is_used:
        return Finding("note", "shm", f"/dev/shm {state}; only UCX uses it")
    if (free_bytes or 0) >= needed:
        return Finding("ok", "shm", f"/dev/shm {state}")
    message = f"/dev/shm {state}, and UCX would take {format_size(needed)} for these workers"
    remedy = "mount a larger tmpfs there; start a container with --shm-size 1g"
    return Finding("warning", "shm", message, remedy)


def _judge_memlock(lockable_bytes: int | None, matters: bool) -> Finding:
    if lockable_bytes is None:
        return Finding("ok", "memlock", "locked memory has no limit")
    limit = f"locked memory is limited to {format_size(lockable_bytes)}"
    if not matters:
        return Finding("note", "memlock", f"{limit}, which matters only with RDMA")
    remedy = "run `ulimit -l unlimited`, set LimitMEMLOCK=infinity under systemd, "
    remedy += "or start a container with --ulimit memlock=-1"
    problem = f"{limit}, and RDMA locks a worker's whole KV pool"
    return Finding("warning", "memlock", problem, remedy)
