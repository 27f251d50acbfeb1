"""The ranks with which one rank exchanges activations.

Nothing here touches torch's default group, so a program may have several models, or its own groups.
"""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch

from baton.engine.ranks.socket_group import SocketGroup
from baton.kernels.split import RankCoords, Split
from baton.runtime.errors import RankLost, one_line
from baton.runtime.host.network import describe_address, interface_of

distributed: Any = torch.distributed  # Its classes come from C++, with few types.

_FOR_EVER = timedelta(days=20)  # A step may be long. A rank that is stuck is noticed elsewhere.


def host_store(listener: socket.socket, timeout_s: float) -> Any:
    """Where ranks learn each other's addresses. Given no socket, it would take every interface."""
    host, port = listener.getsockname()[:2]
    options: dict[str, Any] = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    return distributed.TCPStore(host, port, None, True, timedelta(seconds=timeout_s), **options)


def reach_store(host: str, port: int, timeout_s: float) -> Any:
    try:
        return distributed.TCPStore(host, port, timeout=timedelta(seconds=timeout_s))
    except RuntimeError as error:
        raise RankLost(f"port {port} of rank 0 at {host} is out of reach; open it") from error


class Communicator(Protocol):
    """Each exchange takes arrays or tensors, and changes them in place."""

    size: int

    def all_reduce(self, rows: Any) -> None: ...
    def all_gather(self, everyone: Any, own: Any) -> None: ...
    def send(self, rows: Any, to: int) -> None: ...
    def receive(self, rows: Any, source: int) -> None: ...


class Communicators:
    """Each exchange takes arrays or tensors, and changes them in place."""

    def __init__(
        self,
        rendezvous: Path | Any,
        split: Split,
        place: RankCoords,
        host: str,
        timeout_s: float,
        gpu: int | None = None,
    ) -> None:
        """Returns once the others have come. `host` is this rank's own address.

        `rendezvous` is a private folder if all ranks are on one host, and otherwise a store.
        """
        self._place = place
        if isinstance(rendezvous, Path) and gpu is not None:
            rendezvous = distributed.FileStore(str(rendezvous / "store"), -1)

        def join(axis: str, size: int) -> Communicator | None:
            if size == 1:
                return None
            name, rank = "_".join(map(str, place._replace(**{axis: -1}))), getattr(place, axis)
            if isinstance(rendezvous, Path):
                return SocketGroup(rendezvous / name, rank, size, timeout_s)
            connect = _gloo if gpu is None else partial(_nccl, gpu)
            group = connect(distributed.PrefixStore(name, rendezvous), rank, size, host, timeout_s)
            # Gloo's sends and receives ignore the default. Given one, NCCL's would stall the host.
            return _TorchGroup(group, size, patience=(_FOR_EVER,) if gpu is None else ())

        try:
            self._parts = join("tp_rank", split.tensor)
            self._copies = join("cp_rank", split.copies)
            self._stages = join("pp_rank", split.pipeline)
        except OSError as error:
            raise RankLost(
                f"rank {split.rank(place)} could not join the others in {rendezvous} "
                f"({one_line(error)}); raise --rank-timeout, or set TMPDIR to a short path"
            ) from error
        except RuntimeError as error:
            raise RankLost(
                f"rank {split.rank(place)}, at {describe_address(host)}, could not join the others "
                f"({one_line(error)}); hosts must reach each other on any port, "
                "and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME chooses another interface"
            ) from error

    def sum_parts(self, rows: Any) -> None:
        if self._parts:
            self._parts.all_reduce(rows)

    def merge_copies(self, heads: Any, log_sums: Any) -> None:
        """Attention over all blocks, from each copy's over its own."""
        assert self._copies
        heads = torch.as_tensor(heads)
        own = torch.cat([heads.float(), torch.as_tensor(log_sums)[..., None]], dim=-1).contiguous()
        everyone = own.new_empty(self._copies.size, *own.shape)
        self._copies.all_gather(everyone, own)
        heads.copy_((everyone[..., :-1] * everyone[..., -1:].softmax(0)).sum(0))

    def send_on(self, rows: Any) -> None:
        assert self._stages
        self._stages.send(rows, self._place.pp_rank + 1)

    def receive(self, rows: Any) -> None:
        assert self._stages
        self._stages.receive(rows, self._place.pp_rank - 1)

    def await_stage(self, like: Any) -> None:
        """Until every rank of this stage has come here. `like` gives the device."""
        for group in filter(None, (self._copies, self._parts)):
            group.all_reduce(torch.as_tensor(like).new_zeros(1))


@dataclass(slots=True)
class _TorchGroup:
    group: Any
    size: int
    patience: tuple[timedelta, ...]

    def all_reduce(self, rows: Any) -> None:
        self.group.allreduce([torch.as_tensor(rows)]).wait()

    def all_gather(self, everyone: Any, own: Any) -> None:
        self.group.allgather([list(everyone)], [own]).wait()

    def send(self, rows: Any, to: int) -> None:
        self.group.send([torch.as_tensor(rows)], to, 0).wait(*self.patience)

    def receive(self, rows: Any, source: int) -> None:
        self.group.recv([torch.as_tensor(rows)], source, 0).wait(*self.patience)


def _gloo(store: Any, rank: int, size: int, host: str, timeout_s: float) -> Any:
    """Left to itself, Gloo takes the address of the host's name, which is often loopback."""
    gloo: Any = distributed.ProcessGroupGloo
    options, named = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME")
    devices = [gloo.create_device(interface=name) for name in named.split(",")] if named else []
    options._devices = devices or [gloo.create_device(hostname=host)]
    options._timeout, options._threads = timedelta(seconds=timeout_s), 1
    group = gloo(store, rank, size, options)
    group._set_default_timeout(_FOR_EVER)
    return group


def _nccl(gpu: int, store: Any, rank: int, size: int, host: str, timeout_s: float) -> Any:
    if interface := interface_of(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")  # That name exactly.
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its status port answers anyone.
    options = distributed.ProcessGroupNCCL.Options()
    options._timeout = timedelta(seconds=timeout_s)
    group = distributed.ProcessGroupNCCL(store, rank, size, options)
    with torch.cuda.device(gpu):  # NCCL connects at its first use, which should not be a step.
        group.allreduce([torch.zeros(1, device="cuda")]).wait()
        torch.cuda.synchronize()
    group._set_default_timeout(_FOR_EVER)
    return group
