"""Opens the transports that `--kv-transport` asks for: UCX, Baton's own TCP, or both."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from baton.kernels.layout import BlockMemory
from baton.kvtransfer.pool import pool_of
from baton.kvtransfer.tcp import TcpTransport
from baton.kvtransfer.transport import Transport
from baton.kvtransfer.ucx import UcxTransport
from baton.kvtransfer.ucx_setup import UcxUnavailable
from baton.runtime.errors import SettingsError
from baton.runtime.rpc.trust import LOOPBACK_ONLY, Trust

log = logging.getLogger(__name__)


@contextmanager
def open_transports(
    wanted: str, memory: BlockMemory, host: str, advertise_host: str, trust: Trust = LOOPBACK_ONLY
) -> Iterator[dict[str, Transport]]:
    """Yields the transports by name, in order of preference."""
    pool = pool_of(memory)
    transports: list[Transport] = []
    with ExitStack() as stack:
        if wanted != "tcp":
            try:
                ucx = UcxTransport(pool, host, allows_tcp=wanted == "ucx")
                transports.append(stack.enter_context(closing(ucx)))
            except UcxUnavailable as error:
                if wanted == "ucx":
                    raise SettingsError(f"{error}; --kv-transport tcp needs no UCX") from error
                if pool.gpu is None:
                    log.info("blocks will move over TCP, because %s", error)
                else:
                    log.warning("blocks will move slowly, over TCP, because %s", error)
        if wanted == "ucx":
            log.warning(
                "--kv-transport ucx lets UCX open TCP ports, which authenticate nobody; "
                "--kv-transport auto opens none"
            )
        else:
            tcp = TcpTransport(pool, host, advertise_host, trust)
            transports.append(stack.enter_context(closing(tcp)))
        yield {transport.name: transport for transport in transports}
