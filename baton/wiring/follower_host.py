"""Runs a multi-host worker's ranks on a host whose `--node-rank` is above 0.

This process only starts and watches its host's ranks. The worker itself is on the first host.
"""

import asyncio
import logging
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager

from baton.engine.loading.backends import find_decoder
from baton.engine.ranks.rendezvous import start_rank
from baton.engine.ranks.topology import Topology
from baton.runtime.drain import Drain
from baton.runtime.errors import RankLost
from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.tasks import in_background

log = logging.getLogger(__name__)

_POLL_S = 0.1


def prepare_follower_host(
    settings: KvWorkerSettings, drain: Drain
) -> AbstractAsyncContextManager[None]:
    """Downloads the model once for all of this host's ranks, which blocks."""
    model, *_ = find_decoder(settings)
    files = find_model(model, settings.revision, weights=settings.reads_weights)
    return _serve(settings.model_copy(update={"model": str(files.path)}), drain)


@asynccontextmanager
async def _serve(settings: KvWorkerSettings, drain: Drain) -> AsyncIterator[None]:
    local_ranks = Topology.of(settings).here
    with ExitStack() as stack:
        ranks = [start_rank(stack, settings, rank, connection=None) for rank in local_ranks]
        log.info("following rank 0 at %s, with ranks %s", settings.master_addr, list(local_ranks))

        async def watch() -> None:
            problem = await _wait_for_first_exit(ranks)
            if not drain.begun.is_set():
                raise RankLost(problem)

        # Rank 0 carries out the drain, and these ranks exit when it is done.
        draining = drain.run(lambda: _wait_for_first_exit(ranks), settings.drain_timeout)
        async with in_background(watch(), draining):
            yield


async def _wait_for_first_exit(ranks: Sequence[subprocess.Popen[bytes]]) -> str:
    """Waits until any rank exits, and returns the reason."""
    while not (ended := [each for each in ranks if each.poll() is not None]):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    assert ended[0].stdout
    output = ended[0].stdout.read().decode(errors="replace").strip()
    return output or f"the rank with pid {ended[0].pid} ended with status {ended[0].returncode}"
