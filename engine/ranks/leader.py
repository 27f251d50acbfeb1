"""Bringing up all ranks of a worker, from rank 0."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.engine.loading.shard import Shard
from baton.engine.ranks.control import Failed, Loaded, Planned, RankChannel, Start
from baton.engine.ranks.model import RankModel
from baton.kernels.layout import BlockMemory
from baton.kernels.model import Model
from baton.runtime.cards import pairing_differences
from baton.runtime.errors import SettingsError, SetupError, one_line
from baton.runtime.host.network import listen
from baton.runtime.host.private_files import socket_folder
from baton.runtime.settings.commands import EngineSettings


@dataclass(frozen=True, slots=True)
class LoadedRanks:
    model: Model[Any]  # Rank 0's, which acts as the whole.
    memory: BlockMemory
    digest: str


def load_ranks(
    settings: EngineSettings,
    share: Shard,
    links: Sequence[RankChannel],
    check_pool: Callable[[int], object],
) -> LoadedRanks:
    """`check_pool` may refuse a number of blocks."""
    if share.split.num_ranks == 1:
        check_pool(share.most_blocks)
        return LoadedRanks(*share.load(share.most_blocks), share.digest())

    try:
        from baton.engine.ranks.collectives import Communicators, host_store
    except (ImportError, OSError) as error:
        raise SetupError(
            f"several ranks need torch, which does not load ({one_line(error)})"
        ) from error
    num_blocks = min(share.most_blocks, *(_agree(share, link) for link in links))
    check_pool(num_blocks * share.split.copies)

    with ExitStack() as stack:
        if settings.master_addr and settings.nnodes > 1:
            listener = listen(settings.master_addr, 0, "--master-addr", "--master-addr")
            host, where = listener.getsockname()[:2]
            rendezvous = host_store(listener, settings.rank_timeout)
        else:  # A store's port would be open to every user of the machine.
            host, where = "127.0.0.1", stack.enter_context(socket_folder())
            rendezvous = Path(where)
        for link in links:
            link.send(Start(where, num_blocks))
        timeout_s = settings.rank_timeout
        groups = Communicators(rendezvous, share.split, share.place, host, timeout_s, share.gpu)
        (model, memory), digest = share.load(num_blocks), share.digest()
        for link in links:  # Only now have all of them met.
            if link.expect(Loaded).weights not in (None, digest):
                problem = f"{link.name} has other weights; give every host the same files"
                raise _refusal(link, problem)
        if share.gpu is not None:  # NCCL goes back to its store at a pair's first send.
            weakref.finalize(groups, stack.pop_all().close)
    whole = RankModel(model, groups, share.split, share.place, settings.block_size)
    return LoadedRanks(whole, memory, digest)


def _agree(share: Shard, link: RankChannel) -> int:
    """Returns the blocks that it has room for."""
    planned = link.expect(Planned)
    if differences := pairing_differences(share.agreed, planned.agreed):
        problem = f"between rank 0 and {link.name}, {differences[0]}"
        raise _refusal(link, f"{problem}; give every host the same flags")
    return planned.num_blocks


def _refusal(link: RankChannel, problem: str) -> SettingsError:
    """Whoever watches the other host must hear the reason too."""
    link.send(Failed(problem))
    return SettingsError(problem)
