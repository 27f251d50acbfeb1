"""The KV transport over UCX, through NIXL: RDMA between hosts, CUDA IPC or shared memory in one.

It uses NIXL's raw bindings. The Python wrapper fixes the progress thread's delay at zero, which
makes that thread spin on most of a core.
"""

import queue
import secrets
import struct
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from baton.kvtransfer.plan import ByteRange
from baton.kvtransfer.pool import Pool
from baton.kvtransfer.ucx_setup import (
    UcxUnavailable,
    has_rdma,
    import_nixl,
    memory_domain,
    ucx_environment,
)
from baton.runtime.errors import TransferError, one_line

_PROGRESS_DELAY_US = 100_000
_PROBE_GAP_S = 1.0
_MAX_PEERS = 2048
# An endpoint starts with the pool's address, its GPU or -1, the process's memory domain, and
# whether UCX can use a network there. NIXL's own metadata follows.
_HEADER = struct.Struct("<Qi16s?")


class _Region(NamedTuple):
    address: int
    gpu: int

    def kind(self, nixl: Any) -> Any:
        return nixl.DRAM_SEG if self.gpu < 0 else nixl.VRAM_SEG

    def describe(self, offset: int, size: int) -> tuple[int, int, int]:
        return self.address + offset, size, max(self.gpu, 0)


@dataclass(slots=True)
class _Read:
    endpoint: bytes
    ranges: Sequence[ByteRange]
    outcome: Future[None]
    started: float
    handle: int | None = None
    probed: float = 0.0


class UcxTransport:
    """One thread posts and polls all reads, as NIXL is not async, and same-host reads block."""

    name = "ucx"

    def __init__(self, pool: Pool, host: str, allows_tcp: bool = False) -> None:
        """Unless `allows_tcp`, it opens no port, and reaches peers by shared memory or RDMA."""
        self._pool = pool
        self._domain, self._has_network = memory_domain(), allows_tcp or has_rdma()
        self._region = _Region(pool.address, -1 if pool.gpu is None else pool.gpu)
        self._scratch = np.zeros(1, np.uint8)  # The target of probe reads.
        self._scratch_region = _Region(self._scratch.ctypes.data, -1)
        with ucx_environment(host, allows_tcp, is_on_gpu=pool.gpu is not None):
            self._start_agent()
        header = _HEADER.pack(*self._region, self._domain, self._has_network)
        self.endpoint: bytes = header + self._agent.getLocalMD()
        self._peers: dict[bytes, Any] = {}  # NIXL's agent name for each endpoint, in LRU order.
        self._failed: set[bytes] = set()  # Endpoints whose connections may be broken.
        self._inbox: queue.Queue[_Read | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="ucx", daemon=True)
        self._thread.start()

    def _start_agent(self) -> None:
        nixl = import_nixl(self._pool.gpu_runtime)
        self._pool.set_device()  # UCX works in the calling thread's CUDA context.
        try:
            config = nixl.nixlAgentConfig()
            config.useProgThread, config.pthrDelay = True, _PROGRESS_DELAY_US
            # Peers remember an agent's name, so a restarted worker needs a new one.
            self._agent = nixl.nixlAgent(secrets.token_hex(8), config)
            backend = self._agent.createBackend("UCX", {})
            for region, size in (self._region, self._pool.num_bytes), (self._scratch_region, 1):
                regions = [(*region.describe(0, size), "")]
                self._agent.registerMem(nixl.nixlRegDList(region.kind(nixl), regions), [backend])
        except Exception as error:  # NIXL's errors have no common base.
            raise UcxUnavailable(f"UCX does not start ({one_line(error)})") from error
        self._nixl = nixl

    def read(self, endpoint: bytes, ranges: Sequence[ByteRange]) -> Future[None]:
        outcome: Future[None] = Future()
        outcome.set_running_or_notify_cancel()
        self._inbox.put(_Read(endpoint, ranges, outcome, time.monotonic()))
        return outcome

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self._agent = None

    def _run(self) -> None:
        self._pool.set_device()
        reads: list[_Read] = []
        while True:
            # Polling slows down as reads get older, so that a frozen peer costs little CPU.
            pause_s = min((time.monotonic() - reads[-1].started) / 50, 0.1) if reads else None
            with suppress(queue.Empty):
                if (read := self._inbox.get(timeout=pause_s)) is None:
                    return
                reads.append(read)
            reads = [read for read in reads if self._advance(read)]
            self._forget_peers(busy={read.endpoint for read in reads})

    def _advance(self, read: _Read) -> bool:
        """Posts or polls a read. Returns whether it is still in progress."""
        try:
            if read.handle is None:
                read.handle = self._prepare(read, read.ranges, self._region)
                status = self._agent.postXferReq(read.handle, b"")
            else:
                status = self._agent.getXferStatus(read.handle)
            if status == self._nixl.NIXL_IN_PROG:
                self._probe_if_stalled(read)
                return True
            problem = None if status == self._nixl.NIXL_SUCCESS else str(status)
        except Exception as error:
            problem = one_line(error)
        if read.handle is not None:
            with suppress(Exception):
                self._agent.releaseXferReq(read.handle)
        if problem is None:
            read.outcome.set_result(None)
        else:
            self._failed.add(read.endpoint)
            read.outcome.set_exception(TransferError(f"the UCX read failed: {problem}"))
        return False

    def _probe_if_stalled(self, read: _Read) -> None:
        """Posts a one-byte read to a peer whose read has stalled.

        If a peer dies during the first handshake, UCX notices only when it is given another read.
        Without the probe, the read would never end, and its blocks would stay in quarantine.
        """
        now = time.monotonic()
        # Probes to a frozen peer pile up, so the gap between them grows.
        if now - max(read.started, read.probed) < max(_PROBE_GAP_S, (now - read.started) / 10):
            return
        read.probed = now
        with suppress(Exception):  # If the probe fails, UCX fails the read as well.
            handle = self._prepare(read, [ByteRange(0, 0, 1)], self._scratch_region)
            try:
                self._agent.postXferReq(handle, b"")
            finally:
                self._agent.releaseXferReq(handle)

    def _prepare(self, read: _Read, ranges: Sequence[ByteRange], local: _Region) -> int:
        address, gpu, domain, has_network = _HEADER.unpack_from(read.endpoint)
        # UCX would refuse this too, but would log an error of its own.
        if domain != self._domain and not (has_network and self._has_network):
            raise TransferError("the workers share neither memory nor a network that UCX may use")
        nixl, remote = self._nixl, _Region(address, gpu)
        if (name := self._peers.pop(read.endpoint, None)) is None:
            name = self._agent.loadRemoteMD(read.endpoint[_HEADER.size :])
        self._peers[read.endpoint] = name
        ours = [local.describe(each.target, each.size) for each in ranges]
        theirs = [remote.describe(each.source, each.size) for each in ranges]
        target = nixl.nixlXferDList(local.kind(nixl), ours)
        source = nixl.nixlXferDList(remote.kind(nixl), theirs)
        return int(self._agent.createXferReq(nixl.NIXL_READ, target, source, name, b"", []))

    def _forget_peers(self, busy: set[bytes]) -> None:
        """Drops the peers whose reads failed, and the oldest ones beyond `_MAX_PEERS`.

        Idle peers are kept, because UCX frees a connection only when its peer dies. Connecting to
        the same peer again would cost both sides another socket or more shared memory.
        """
        oldest = islice(self._peers, max(len(self._peers) - _MAX_PEERS, 0))
        for endpoint in self._failed.union(oldest) - busy:
            self._failed.discard(endpoint)
            if (name := self._peers.pop(endpoint, None)) is not None:
                with suppress(Exception):  # NIXL drops a disconnected peer by itself.
                    self._agent.invalidateRemoteMD(name)
