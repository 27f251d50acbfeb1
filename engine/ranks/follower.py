"""The life of a rank other than 0: load a share, then do as rank 0 says."""

import queue
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol

from baton.engine.loading.shard import Shard
from baton.engine.models.families import read_architecture
from baton.engine.ranks import control as messages
from baton.engine.ranks.collectives import Communicators, reach_store
from baton.engine.ranks.control import RankChannel
from baton.engine.ranks.model import RankModel
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Batch
from baton.runtime.errors import one_line
from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.commands import EngineSettings

_REPORT_S = 0.1


class Reader(Protocol):
    """A transport, as far as it matters here."""

    endpoint: bytes

    def read(self, endpoint: bytes, ranges: Sequence[Any]) -> Future[None]: ...


class Follower:
    def __init__(self, settings: EngineSettings, rank: int, link: RankChannel) -> None:
        """Blocks until its share is loaded."""
        files = find_model(settings.model or "", settings.revision, weights=True)
        share = Shard(settings, files, read_architecture(files), rank, on_progress=lambda _: None)
        link.send(messages.Planned(share.agreed, share.most_blocks))
        start = link.expect(messages.Start)
        is_remote = link.connection.family != socket.AF_UNIX
        leader = (settings.nnodes > 1 and settings.master_addr) or "127.0.0.1"
        self.host: str = link.connection.getsockname()[0] if is_remote else leader
        if isinstance(start.rendezvous, str):
            rendezvous = Path(start.rendezvous)
        else:
            rendezvous = reach_store(leader, start.rendezvous, settings.rank_timeout)
        groups = Communicators(
            rendezvous, share.split, share.place, self.host, settings.rank_timeout, share.gpu
        )
        model, self._memory = share.load(start.num_blocks)
        self._model = RankModel(model, groups, share.split, share.place, settings.block_size)
        speaks_for_host = rank == Topology.of(settings).here.start
        link.send(messages.Loaded(share.digest() if speaks_for_host else None))
        self._link, self._batches = link, queue.Queue[Batch]()

    def serve(self, open_transports: Callable[[BlockMemory], Mapping[str, Reader]]) -> NoReturn:
        """Raises `RankLost` when rank 0 has gone. Steps run apart, so that reads never wait."""
        for job in self._run_steps, self._report_progress:
            threading.Thread(target=job, daemon=True).start()
        transports: Mapping[str, Reader] = {}
        while True:
            match self._link.receive():
                case messages.Run(arrays):
                    self._batches.put(Batch.from_bytes(arrays))
                case messages.Listen():
                    transports = open_transports(self._memory)
                    endpoints = {name: each.endpoint for name, each in transports.items()}
                    self._link.send(messages.Listening(endpoints))
                case messages.Read(number, transport, endpoint, ranges):
                    read = transports[transport].read(endpoint, ranges)
                    read.add_done_callback(partial(self._report_read, number))

    def _run_steps(self) -> None:
        try:
            while True:
                self._model.follow(self._batches.get())
        except Exception as error:  # The ranks are out of step now. Rank 0 ends them all.
            time.sleep(_REPORT_S / 2)  # If another rank's end is the cause, that is told first.
            self._link.send(messages.Failed(one_line(error)))

    def _report_progress(self) -> NoReturn:
        reported = 0
        while True:
            time.sleep(_REPORT_S)
            if reported != (reported := self._model.num_stages_run):
                self._link.send(messages.Progress(reported))

    def _report_read(self, number: int, read: Future[None]) -> None:
        error = read.exception()
        self._link.send(messages.ReadEnded(number, str(error) if error else None))
