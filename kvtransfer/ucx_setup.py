"""Chooses which of its own transports UCX may use, and so which peers it can reach.

With `--kv-transport auto`, `tcp` and `sysv` are removed from `UCX_TLS`, and other `UCX_*` variables
apply unchanged. UCX then opens no port, and only the worker's user can open its shared memory. It
binds one abstract Unix socket, whose messages only wake it. RDMA is used wherever there is a
device, and is neither authenticated nor encrypted.

With `--kv-transport ucx`, UCX also listens on TCP, on the interface of `--host` unless
`UCX_NET_DEVICES` is set.
"""

import hashlib
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.runtime.errors import SetupError, one_line
from baton.runtime.host.network import interface_of, is_wildcard

# UCX's aliases for sets of transports that include `sysv`, and what is left without it.
_SHARED_MEMORY = ["posix", "cma", "knem", "xpmem"]
_WITHOUT_SYSV = {"sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": ["posix", "xpmem"]}
_NAMESPACES = "ipc", "pid", "user"
# NIXL has a wheel for each major version of CUDA, and Baton an extra for each wheel.
_EXTRAS = {"cu13": "ucx", "cu12": "ucx-cu12"}


class UcxUnavailable(SetupError):
    pass


def installed_runtimes() -> list[str]:
    """The versions of CUDA, such as "cu13", for which NIXL is installed."""
    return [runtime for runtime in _EXTRAS if find_spec(f"nixl_{runtime}")]


def import_nixl(gpu_runtime: str | None) -> Any:
    """NIXL's bindings. A pool on a GPU needs the wheel for torch's CUDA, and the host takes any."""
    if gpu_runtime and gpu_runtime not in _EXTRAS:
        raise UcxUnavailable(f"NIXL has no wheel for this torch, which is built for {gpu_runtime}")
    runtime = gpu_runtime or next(iter(installed_runtimes()), "cu13")
    try:
        return importlib.import_module(f"nixl_{runtime}._bindings")
    except ImportError as error:
        remedy = f"install the `{_EXTRAS[runtime]}` extra"
        raise UcxUnavailable(f"NIXL does not load ({one_line(error)}); {remedy}") from error


@contextmanager
def ucx_environment(host: str, allows_tcp: bool, is_on_gpu: bool = False) -> Iterator[None]:
    """Sets the variables that UCX reads when it starts. Start it inside this block."""
    # Without this, UCX does not use shared memory for connections that must survive a peer's death.
    os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
    changes = {}
    if is_on_gpu and "UCX_CUDA_IPC_ENABLE_GET_ZCOPY" not in os.environ:
        # Where it finds no NVLink, UCX would not read by CUDA IPC, but copy through the host.
        changes["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"] = "on"
    if not (is_on_gpu or has_rdma() or "UCX_MEM_MMAP_HOOK_MODE" in os.environ):
        # The hooks tell UCX when memory that a device has pinned is unmapped. Setting them takes
        # 0.4 s, because UCX waits after it patches each function of the C library.
        changes["UCX_MEM_MMAP_HOOK_MODE"] = "none"
    if not allows_tcp:
        changes["UCX_TLS"] = private_transports(os.environ.get("UCX_TLS", ""))
    elif not (is_wildcard(host) or "UCX_NET_DEVICES" in os.environ):
        # By default, UCX listens on every interface.
        if (interface := interface_of(host)) is None:
            raise UcxUnavailable(f"no network interface has the address {host}")
        changes["UCX_NET_DEVICES"] = ",".join([interface, *rdma_ports()])
    before = {name: os.environ[name] for name in changes if name in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            del os.environ[name]
        os.environ.update(before)


def private_transports(wanted: str) -> str:
    """Returns the `UCX_TLS` value `wanted`, without the transports that other users can reach.

    UCX's TCP authenticates nobody, and its System V segments are open to the owner's whole group.
    For example, "" becomes "^tcp,sysv", and "rc,tcp" becomes "rc".
    """
    names = [name for name in wanted.removeprefix("^").split(",") if name]
    if wanted.startswith("^") or not names or "all" in names:
        excluded = names if wanted.startswith("^") else []
        return "^" + ",".join(dict.fromkeys([*excluded, "tcp", "sysv"]))
    kept = [name for name in names if name.lstrip("\\").partition(":")[0] not in ("tcp", "sysv")]
    if not kept:
        raise UcxUnavailable(f"UCX_TLS is {wanted}, which needs --kv-transport ucx")
    return ",".join(each for name in kept for each in _WITHOUT_SYSV.get(name, [name]))


def memory_domain() -> bytes:
    """A 16-byte id that is equal for processes that can attach each other's shared memory."""
    facts = [str(os.geteuid())]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts += [str(Path("/proc/self/ns", kind).readlink()) for kind in _NAMESPACES]
    return hashlib.blake2b(" ".join(facts).encode(), digest_size=16).digest()


def rdma_ports() -> list[str]:
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports]


def has_rdma() -> bool:
    """Looks in /dev, since /sys shows a container even the adapters that it cannot use."""
    return any(Path("/dev/infiniband").glob("uverbs*"))
