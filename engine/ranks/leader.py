"""Rank 0's side of loading: it checks that all ranks agree, and gives them the pool's size."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from baton.engine.loading.shard import Shard
from baton.engine.optional_torch import needs_torch
from baton.engine.ranks.collectives import Communicators
from baton.engine.ranks.control import Failed, Loaded, Planned, RankChannel, Start
from baton.engine.ranks.model import RankModel
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Model
from baton.runtime.cards import pairing_differences
from baton.runtime.errors import SettingsError
from baton.runtime.host.network import listen
from baton.runtime.host.private_files import socket_folder
from baton.runtime.settings.commands import EngineSettings


def load_ranks(
    settings: EngineSettings,
    shard: Shard,
    channels: Sequence[RankChannel],
    check_pool: Callable[[int], object],
) -> tuple[Model, BlockMemory, str]:
    """Load every rank, and return rank 0's model, its KV memory and the weights' digest.

    `check_pool` is given the pool's size before anything is loaded, and may raise.
    """
    num_blocks = min([shard.loader.max_blocks, *(_check_rank(shard, each) for each in channels)])
    check_pool(num_blocks * shard.split.copies)
    if not channels:
        return *shard.loader.load(num_blocks), shard.digest()

    with ExitStack() as stack:
        if settings.master_addr and settings.nnodes > 1:
            with needs_torch("a worker on several hosts"):
                from baton.engine.ranks.torch_group import host_store
            listener = listen(settings.master_addr, 0, "--master-addr", "--master-addr")
            host, where = listener.getsockname()[:2]
            rendezvous = host_store(listener, settings.rank_timeout)
        else:  # Use a private folder, since any user of the machine could reach a store's port.
            host, where = "127.0.0.1", stack.enter_context(socket_folder())
            rendezvous = Path(where)
        for channel in channels:
            channel.send(Start(where, num_blocks))
        timeout_s = settings.rank_timeout
        groups = Communicators(rendezvous, shard.split, shard.coords, host, timeout_s, shard.gpu)
        (model, memory), digest = shard.loader.load(num_blocks), shard.digest()
        for channel in channels:  # The folder must stay until every rank has joined.
            if channel.expect(Loaded).weights not in (None, digest):
                problem = f"{channel.name} has other weights; give every host the same files"
                raise _refusal(channel, problem)
        # NCCL uses the store again when two ranks first send to each other.
        if shard.gpu is not None:
            weakref.finalize(groups, stack.pop_all().close)
    return RankModel(model, groups, settings.block_size), memory, digest


def _check_rank(shard: Shard, channel: RankChannel) -> int:
    """Raise if the rank's config differs from ours. Returns the blocks that it has room for."""
    planned = channel.expect(Planned)
    if differences := pairing_differences(shard.shared_config, planned.shared_config):
        problem = f"between rank 0 and {channel.name}, {differences[0]}"
        raise _refusal(channel, f"{problem}; give every host the same flags")
    return planned.num_blocks


def _refusal(channel: RankChannel, problem: str) -> SettingsError:
    """Send the reason to the other rank too, so that its host logs it."""
    channel.send(Failed(problem))
    return SettingsError(problem)
