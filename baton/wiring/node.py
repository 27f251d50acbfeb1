"""A worker's ranks on a host other than its first. They serve nothing, and register nowhere."""

import asyncio
import logging
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager

from baton.engine.loading.loader import find_decoder
from baton.engine.ranks.rendezvous import start_rank
from baton.engine.ranks.topology import Topology
from baton.runtime.drain import Drain
from baton.runtime.errors import RankLost
from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.tasks import in_background

log = logging.getLogger(__name__)

_POLL_S = 0.1


def prepare_node(settings: KvWorkerSettings, drain: Drain) -> AbstractAsyncContextManager[None]:
    """Blocks while it downloads the model, once for all of this host's ranks."""
    model, *_ = find_decoder(settings)
    files = find_model(model, settings.revision, weights=True)
    return _serve(settings.model_copy(update={"model": str(files.path)}), drain)


@asynccontextmanager
async def _serve(settings: KvWorkerSettings, drain: Drain) -> AsyncIterator[None]:
    here = Topology.of(settings).here
    with ExitStack() as stack:
        ranks = [start_rank(stack, settings, rank, connection=None) for rank in here]
        log.info("following rank 0 at %s, with ranks %s", settings.master_addr, list(here))

        async def watch() -> None:
            problem = await _first_to_end(ranks)
            if not drain.begun.is_set():
                raise RankLost(problem)

        # A drain is for rank 0 to carry out, and the ranks end when it has.
        draining = drain.carry_out(lambda: _first_to_end(ranks), settings.drain_timeout)
        async with in_background(watch(), draining):
            yield


async def _first_to_end(ranks: Sequence[subprocess.Popen[bytes]]) -> str:
    """Returns why it did."""
    while not (ended := [each for each in ranks if each.poll() is not None]):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)
    assert ended[0].stdout
    said = ended[0].stdout.read().decode(errors="replace").strip()
    return said or f"the rank with pid {ended[0].pid} ended with status {ended[0].returncode}"
