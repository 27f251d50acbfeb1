"""A rank other than 0. It loads its shard, and then runs the steps and reads that rank 0 sends."""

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
from baton.engine.models.architecture import read_architecture
from baton.engine.optional_torch import needs_torch
from baton.engine.ranks import control as messages
from baton.engine.ranks.collectives import Communicators
from baton.engine.ranks.control import RankChannel
from baton.engine.ranks.model import RankModel
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Batch
from baton.runtime.errors import one_line
from baton.runtime.model_files.locate import find_model
from baton.runtime.model_files.overrides import with_hf_overrides
from baton.runtime.settings.commands import EngineSettings

_REPORT_S = 0.1


class KvReader(Protocol):
    """The part of a `Transport` that a follower uses."""

    endpoint: bytes

    def read(self, endpoint: bytes, ranges: Sequence[Any]) -> Future[None]: ...


class Follower:
    def __init__(self, settings: EngineSettings, rank: int, channel: RankChannel) -> None:
        files = find_model(settings.model or "", settings.revision, weights=settings.reads_weights)
        files = with_hf_overrides(files, settings.hf_overrides)
        architecture = read_architecture(files, settings.max_model_len)
        shard = Shard(settings, files, architecture, rank, on_progress=lambda _: None)
        channel.send(messages.Planned(shard.shared_config, shard.loader.max_blocks))
        start = channel.expect(messages.Start)
        is_remote = channel.connection.family != socket.AF_UNIX
        leader = (settings.nnodes > 1 and settings.master_addr) or "127.0.0.1"
        self.host: str = channel.connection.getsockname()[0] if is_remote else leader
        if isinstance(start.rendezvous, str):
            rendezvous = Path(start.rendezvous)
        else:
            with needs_torch("a worker on several hosts"):
                from baton.engine.ranks.torch_group import connect_to_store
            rendezvous = connect_to_store(leader, start.rendezvous, settings.rank_timeout)
        groups = Communicators(
            rendezvous, shard.split, shard.coords, self.host, settings.rank_timeout, shard.gpu
        )
        model, self._memory = shard.loader.load(start.num_blocks)
        self._model = RankModel(model, groups, settings.block_size)
        is_first_on_host = rank == Topology.of(settings).here.start
        channel.send(messages.Loaded(shard.digest() if is_first_on_host else None))
        self._channel, self._batches = channel, queue.Queue[Batch]()

    def serve(self, open_transports: Callable[[BlockMemory], Mapping[str, KvReader]]) -> NoReturn:
        """Serve until rank 0 is lost. Steps run on another thread, so KV reads never wait."""
        for loop in self._run_steps, self._report_progress:
            threading.Thread(target=loop, daemon=True).start()
        transports: Mapping[str, KvReader] = {}
        while True:
            match self._channel.receive():
                case messages.Run(chunks):
                    self._batches.put(Batch.of(chunks))
                case messages.Listen():
                    transports = open_transports(self._memory)
                    endpoints = {name: each.endpoint for name, each in transports.items()}
                    self._channel.send(messages.Listening(endpoints))
                case messages.Read(read_id, transport, endpoint, ranges):
                    read = transports[transport].read(endpoint, ranges)
                    read.add_done_callback(partial(self._report_read, read_id))

    def _run_steps(self) -> None:
        try:
            while True:
                self._model.forward(self._batches.get())
        except Exception as error:  # The ranks are now out of sync. Rank 0 ends them all.
            # If another rank's death is the cause, let that be reported first.
            time.sleep(_REPORT_S / 2)
            self._channel.send(messages.Failed(one_line(error)))

    def _report_progress(self) -> NoReturn:
        reported = 0
        while True:
            time.sleep(_REPORT_S)
            if reported != (reported := self._model.progress):
                self._channel.send(messages.Progress(reported))

    def _report_read(self, read_id: int, read: Future[None]) -> None:
        error = read.exception()
        self._channel.send(messages.ReadEnded(read_id, str(error) if error else None))
