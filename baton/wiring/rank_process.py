"""The entry point of a worker's ranks other than rank 0. Baton starts these processes itself.

The arguments are the rank and, on rank 0's host, the descriptor of a socket to rank 0. The settings
come as JSON on standard input. The process exits when that closes, as it does if its parent dies.
"""

import os
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import NoReturn

from baton.engine.ranks.control import Failed, RankChannel
from baton.engine.ranks.follower import Follower
from baton.engine.ranks.rendezvous import dial_rank_zero
from baton.kernels.layout import BlockMemory
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.transport import Transport
from baton.runtime.errors import BatonError, one_line
from baton.runtime.host.network import is_loopback, is_wildcard
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.commands import KvWorkerSettings
from baton.supervisor.channel import wake_when_orphaned


def main() -> NoReturn:
    rank, *descriptors = map(int, sys.argv[1:])
    settings, channel = KvWorkerSettings.model_validate_json(sys.stdin.buffer.readline()), None
    wake_when_orphaned()
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    try:
        if descriptors:
            channel = RankChannel(socket.socket(fileno=descriptors[0]), "rank 0")
        else:
            channel = dial_rank_zero(settings, rank)
        follower = Follower(settings, rank, channel)
        follower.serve(partial(_open_transports, ExitStack(), settings, follower.host))
    except Exception as error:
        problem = str(error) if isinstance(error, BatonError) else one_line(error)
        if channel:
            channel.send(Failed(problem))
            channel.close()
        if not descriptors:
            print(problem, flush=True)
    os._exit(1)  # A normal exit could hang on a thread that waits for a dead rank.


def _open_transports(
    stack: ExitStack, settings: KvWorkerSettings, own_host: str, memory: BlockMemory
) -> Mapping[str, Transport]:
    """In a multi-host worker, a rank must not listen on loopback, which peers cannot reach."""
    host = own_host if settings.nnodes > 1 and is_loopback(settings.host) else settings.host
    named = own_host if settings.nnodes > 1 else socket.gethostname()
    advertised = settings.advertise_host or (named if is_wildcard(host) else host)
    opening = open_transports(settings.kv_transport, memory, host, advertised, Trust.of(settings))
    return stack.enter_context(opening)


def _exit_when_stdin_closes() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
