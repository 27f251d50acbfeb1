"""Which of its own transports UCX may use, and so which peers it can reach."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.runtime.errors import SetupError
from baton.runtime.host.network import interface_of, is_wildcard

# UCX's names for sets of transports, where they have System V's in them.
_SHARED_MEMORY = ["posix", "cma", "knem", "xpmem"]
_WITHOUT_SYSV = {"sm": _SHARED_MEMORY, "shm": _SHARED_MEMORY, "mm": ["posix", "xpmem"]}
_NAMESPACES = "ipc", "pid", "user"


class UcxUnavailable(SetupError):
    pass


@contextmanager
def configured(host: str, allows_tcp: bool) -> Iterator[None]:
    """UCX reads its settings from the environment, as it starts."""
    # Without this, UCX takes shared memory to be unfit for peers that may die.
    os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")
    changes = {}
    if not allows_tcp:
        changes["UCX_TLS"] = private_transports(os.environ.get("UCX_TLS", ""))
    elif not (is_wildcard(host) or "UCX_NET_DEVICES" in os.environ):
        # Left to itself, UCX listens on every interface.
        if (interface := interface_of(host)) is None:
            raise UcxUnavailable(f"no network interface has the address {host}")
        changes["UCX_NET_DEVICES"] = ",".join([interface, *rdma_ports()])
    with _environment(changes):
        yield


def private_transports(wanted: str) -> str:
    """A value for `UCX_TLS` that is `wanted` less the transports that other users could enter.

    UCX's TCP authenticates nobody, and its System V segments are open to the owner's whole group.
    """
    names = [name for name in wanted.removeprefix("^").split(",") if name]
    if wanted.startswith("^") or not names or "all" in names:
        excluded = names if wanted.startswith("^") else []
        return "^" + ",".join(dict.fromkeys([*excluded, "tcp", "sysv"]))
    kept = [name for name in names if name.lstrip("\\").partition(":")[0] not in ("tcp", "sysv")]
    if not kept:
        raise UcxUnavailable(f"UCX_TLS is {wanted}, which takes --kv-transport ucx")
    return ",".join(each for name in kept for each in _WITHOUT_SYSV.get(name, [name]))


def memory_domain() -> bytes:
    """16 bytes that are the same for processes that can attach each other's shared memory."""
    facts = [str(os.geteuid())]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts += [str(Path("/proc/self/ns", kind).readlink()) for kind in _NAMESPACES]
    return hashlib.blake2b(" ".join(facts).encode(), digest_size=16).digest()


def rdma_ports() -> list[str]:
    ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))
    return [f"{port.parent.parent.name}:{port.name}" for port in ports]


def has_rdma() -> bool:
    """A container sees the host's adapters in /sys even when it has not been given any."""
    return any(Path("/dev/infiniband").glob("uverbs*"))


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
