"""Connects the ranks. Rank 0 starts those of its own host, and the others dial `--master-port`."""

import logging
import socket
import ssl
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from baton.engine.ranks.control import Failed, Hello, RankChannel
from baton.engine.ranks.topology import Topology
from baton.runtime.errors import RankLost, SetupError, one_line
from baton.runtime.host.network import describe_address, join_address, listen
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.commands import EngineSettings

log = logging.getLogger(__name__)

_HANDSHAKE_S = 3.0
_REDIAL_S = 0.2


def start_rank(
    stack: ExitStack, settings: EngineSettings, rank: int, connection: socket.socket | None
) -> subprocess.Popen[bytes]:
    """Start a rank, which lives until `stack` closes. With no `connection`, it dials rank 0."""
    descriptors = [connection.fileno()] if connection else []
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "baton.wiring.rank_process", *map(str, (rank, *descriptors))],
        stdin=subprocess.PIPE,
        stdout=None if connection else subprocess.PIPE,  # It prints why it ended.
        pass_fds=descriptors,
        start_new_session=True,  # So that Ctrl-C reaches only this process.
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    assert process.stdin
    with suppress(BrokenPipeError):  # If it has died already, its channel reports that.
        process.stdin.write(settings.model_dump_json().encode() + b"\n")
        process.stdin.flush()
    return process


def gather_ranks(
    stack: ExitStack, settings: EngineSettings, topology: Topology
) -> list[RankChannel]:
    """On rank 0, wait for all other ranks, and return their channels in order of rank."""
    if topology.split.num_ranks == 1:
        return []
    channels = {}
    with ExitStack() as waiting:
        listener = waiting.enter_context(_listen(settings)) if settings.nnodes > 1 else None
        for rank in topology.here[1:]:
            ours, theirs = socket.socketpair()
            channels[rank] = stack.enter_context(closing(RankChannel(ours, f"rank {rank}")))
            with theirs:
                start_rank(stack, settings, rank, theirs)
        deadline = time.monotonic() + settings.rank_timeout
        if listener:
            log.info("waiting for the other hosts on port %d", settings.master_port)
        while listener and (missing := set(range(1, topology.split.num_ranks)) - channels.keys()):
            if (left_s := deadline - time.monotonic()) <= 0:
                raise _missing_ranks_error(settings, topology, sorted(missing), listener)
            listener.settimeout(left_s)
            with suppress(OSError, RankLost):  # A stray connection must not end the wait.
                rank, channel = _accept_rank(listener, Trust.of(settings), missing)
                channels[rank] = stack.enter_context(closing(channel))
    return [channels[rank] for rank in sorted(channels)]


def dial_rank_zero(settings: EngineSettings, rank: int) -> RankChannel:
    trust, host, port = Trust.of(settings), settings.master_addr or "", settings.master_port
    trust.check_peer(address := join_address(host, port))
    deadline = time.monotonic() + settings.rank_timeout
    while True:
        try:
            connection = socket.create_connection((host, port), _HANDSHAKE_S)
            if own := trust.identity:
                context = own.context(is_server=False)
                connection = context.wrap_socket(connection, server_hostname=own.peer_name or host)
            channel = RankChannel(_without_tls(connection), f"rank 0 at {address}")
        except ssl.SSLError as error:
            problem = f"rank 0 at {address} and this host do not trust each other ({error.reason})"
            raise SetupError(f"{problem}; give both the same --cluster-secret") from error
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"rank 0 at {address} did not answer within {settings.rank_timeout:g} s, "
                    f"from {_own_address(host, port)} ({one_line(error)}); "
                    "check --master-addr and --master-port, or raise --rank-timeout"
                ) from error
            time.sleep(_REDIAL_S)
        else:
            channel.connection.settimeout(None)
            channel.send(Hello(rank))
            return channel


def _listen(settings: EngineSettings) -> socket.socket:
    Trust.of(settings).check_own(host := settings.master_addr or "", "--master-addr")
    return listen(host, settings.master_port, "--master-port", "--master-addr")


def _accept_rank(
    listener: socket.socket, trust: Trust, missing: set[int]
) -> tuple[int, RankChannel]:
    connection, (host, *_) = listener.accept()
    with ExitStack() as on_failure:
        on_failure.enter_context(connection).settimeout(_HANDSHAKE_S)
        if trust.identity:
            secured = trust.identity.context(is_server=True).wrap_socket(connection, True)
            connection = on_failure.enter_context(secured)
        channel = on_failure.enter_context(closing(RankChannel(_without_tls(connection), host)))
        if (rank := channel.expect(Hello).rank) not in missing:
            channel.send(Failed(f"it expects no rank {rank}; give each host its own --node-rank"))
            raise RankLost(f"rank {rank} is not expected")
        channel.connection.settimeout(None)
        channel.name = f"rank {rank} at {host}"
        on_failure.pop_all()
        return rank, channel


def _without_tls(connection: socket.socket) -> socket.socket:
    """TLS only authenticates a rank. Activations are unencrypted, so control messages are too."""
    if isinstance(connection, ssl.SSLSocket):
        timeout_s = connection.gettimeout()
        connection = socket.socket(fileno=connection.unwrap().detach())
        connection.settimeout(timeout_s)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # Keepalives detect a vanished host in about 20 s.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT:
            connection.setsockopt(socket.IPPROTO_TCP, option, 4)
    return connection


def _missing_ranks_error(
    settings: EngineSettings, topology: Topology, ranks: Sequence[int], listener: socket.socket
) -> SetupError:
    nodes = sorted({rank // len(topology.here) for rank in ranks})
    return SetupError(
        f"no rank {', '.join(map(str, ranks))} came within {settings.rank_timeout:g} s to port "
        f"{settings.master_port} of {describe_address(listener.getsockname()[0])}; start "
        f"--node-rank {', '.join(map(str, nodes))} with this --master-addr, or raise --rank-timeout"
    )


def _own_address(host: str, port: int) -> str:
    """The local address that leads to `host`. Connecting a UDP socket sends no packet."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return describe_address(probe.getsockname()[0])
    except OSError:
        return "no interface that leads there"
