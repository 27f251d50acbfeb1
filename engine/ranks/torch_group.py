"""Collectives over torch.distributed: Gloo between hosts, and NCCL between GPUs.

Torch's default process group is never used, so a program can have several models, or its own group.
"""

import os
import socket
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from baton.runtime.errors import RankLost
from baton.runtime.host.network import interface_of

distributed: Any = torch.distributed  # Its classes come from C++, and have few type hints.

_NO_TIMEOUT = timedelta(days=20)  # A step may be long. `StepThread` detects a rank that is stuck.


def host_store(listener: socket.socket, timeout_s: float) -> Any:
    """Serve the rendezvous store on `listener`. By default it would listen on every interface."""
    host, port = listener.getsockname()[:2]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return distributed.TCPStore(host, port, None, True, timedelta(seconds=timeout_s), **options)


def connect_to_store(host: str, port: int, timeout_s: float) -> Any:
    try:
        return distributed.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))
    except RuntimeError as error:
        raise RankLost(f"port {port} of rank 0 at {host} is out of reach; open it") from error


def folder_store(folder: Path) -> Any:
    return distributed.FileStore(str(folder / "store"), -1)


class TorchGroup:
    def __init__(
        self,
        store: Any,
        name: str,
        rank: int,
        size: int,
        host: str,
        timeout_s: float,
        gpu: int | None,
    ) -> None:
        self.size = size
        arguments = distributed.PrefixStore(name, store), rank, size, host, timeout_s
        self._group = _gloo(*arguments) if gpu is None else _nccl(gpu, *arguments)
        self._group._set_default_timeout(_NO_TIMEOUT)
        # Gloo's send and recv ignore the default timeout. With NCCL, giving one blocks the host.
        self._timeout = (_NO_TIMEOUT,) if gpu is None else ()

    def all_reduce(self, rows: Any) -> None:
        self._group.allreduce([torch.as_tensor(rows)]).wait()

    def all_gather(self, everyone: Any, own: Any) -> None:
        self._group.allgather([list(torch.as_tensor(everyone))], [torch.as_tensor(own)]).wait()

    def send(self, rows: Any, to: int) -> None:
        self._group.send([torch.as_tensor(rows)], to, 0).wait(*self._timeout)

    def receive(self, rows: Any, source: int) -> None:
        self._group.recv([torch.as_tensor(rows)], source, 0).wait(*self._timeout)


def _gloo(store: Any, rank: int, size: int, host: str, timeout_s: float) -> Any:
    """Bind to `host`. By default Gloo resolves the host's name, which often gives loopback."""
    gloo: Any = distributed.ProcessGroupGloo
    options, named = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    devices = [gloo.create_device(interface=name) for name in named.split(",")] if named else []
    options._devices = devices or [gloo.create_device(hostname=host)]
    options._timeout, options._threads = timedelta(seconds=timeout_s), 1
    return gloo(store, rank, size, options)


def _nccl(gpu: int, store: Any, rank: int, size: int, host: str, timeout_s: float) -> Any:
    if interface := interface_of(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # "=" means an exact match.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its status port has no authentication.
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout_s)
    group = distributed.ProcessGroupNCCL(store, rank, size, options)
    with torch.cuda.device(gpu):  # NCCL connects on first use. Do that now, and not in a step.
        group.allreduce([torch.zeros(1, device="cuda")]).wait()
        torch.cuda.synchronize()
    return group
