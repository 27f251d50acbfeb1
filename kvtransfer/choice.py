"""Opening the transports that `--kv-transport` asks for."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from baton.kernels.layout import Blocks
from baton.kvtransfer.pool import pool_of
from baton.kvtransfer.tcp import TcpTransport
from baton.kvtransfer.transport import Transport
from baton.kvtransfer.ucx import UcxTransport, UcxUnavailable
from baton.runtime.errors import SettingsError
from baton.runtime.network import is_loopback
from baton.runtime.trust import ANYONE, Trust

log = logging.getLogger(__name__)


@contextmanager
def open_transports(
    wanted: str, memory: Blocks, host: str, advertise_host: str, trust: Trust = ANYONE
) -> Iterator[dict[str, Transport]]:
    """By name, best first."""
    pool = pool_of(memory)
    transports: list[Transport] = []
    with ExitStack() as stack:
        if wanted != "tcp":
            try:
                transports.append(stack.enter_context(closing(UcxTransport(pool, host))))
            except UcxUnavailable as error:
                if wanted == "ucx":
                    raise SettingsError(
                        f"{error}; install the `ucx` extra, or use --kv-transport tcp"
                    ) from error
                log.info("blocks will move over TCP, because %s", error)
        if transports and trust.identity and not is_loopback(host):
            log.warning(
                "mutual TLS does not cover UCX, which needs a private network; "
                "--kv-transport tcp is covered"
            )
        if wanted != "ucx":
            tcp = TcpTransport(pool, host, advertise_host, trust)
            transports.append(stack.enter_context(closing(tcp)))
        yield {transport.name: transport for transport in transports}
