"""UCX reads from peers that freeze, thaw, die and lose their connection."""

import os
import socket
import sys
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from baton.kvtransfer import ucx
from baton.kvtransfer.plan import ByteRange
from baton.kvtransfer.pool import HostPool
from baton.runtime.errors import TransferError
from support.in_process import needs_ucx
from support.processes import started
from support.waiting import wait_for

pytestmark = needs_ucx

SIZE = 9000
SENDER = f"""
import signal, sys
from baton.kvtransfer.pool import HostPool
from baton.kvtransfer.ucx import UcxTransport
pool = HostPool(memoryview(bytearray([7] * {SIZE})))
transport = UcxTransport(pool, "127.0.0.1", allows_tcp="tcp" in sys.argv)
print("endpoint", transport.endpoint.hex(), flush=True)
signal.pause()
"""


@pytest.mark.parametrize("fate", ["kill", "resume"])
def test_a_first_read_of_a_frozen_peer_stalls_no_other_and_ends_with_the_freeze(fate, monkeypatch):
    monkeypatch.setattr(ucx, "_PROBE_GAP_S", 0.05)
    pool = bytearray(3 * SIZE)
    with ExitStack() as stack:
        peers = [stack.enter_context(started("-Pc", SENDER, program=sys.executable)) for _ in "ab"]
        frozen, healthy = (bytes.fromhex(p.await_log(r"endpoint (\w+)\n")[1]) for p in peers)
        transport = stack.enter_context(
            closing(ucx.UcxTransport(HostPool(memoryview(pool)), "127.0.0.1"))
        )
        process = psutil.Process(peers[0].pid)
        process.suspend()
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)

        stalled = transport.read(frozen, [ByteRange(0, SIZE, SIZE)])
        assert wait([stalled], timeout=0.5).not_done
        transport.read(healthy, [ByteRange(0, 2 * SIZE, SIZE)]).result(timeout=30)
        getattr(process, fate)()
        assert isinstance(stalled.exception(timeout=30), TransferError) == (fate == "kill")
        transport.read(healthy, [ByteRange(0, 2 * SIZE, SIZE)]).result(timeout=30)
    assert pool[:SIZE] == bytes(SIZE)
    assert set(pool[SIZE if fate == "resume" else 2 * SIZE :]) == {7}


def test_a_broken_connection_to_a_live_peer_costs_one_read_at_most(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    pool, whole = bytearray(SIZE), [ByteRange(0, 0, SIZE)]
    with (
        started("-Pc", SENDER, "tcp", program=sys.executable) as peer,
        closing(ucx.UcxTransport(HostPool(memoryview(pool)), "127.0.0.1", True)) as transport,
    ):
        endpoint = bytes.fromhex(peer.await_log(r"endpoint (\w+)\n")[1])
        transport.read(endpoint, whole).result(timeout=30)
        theirs = {end.laddr for end in psutil.Process(peer.pid).net_connections()}
        ours = [end.fd for end in psutil.Process().net_connections() if end.raddr in theirs]
        assert ours
        # All are copied first, since UCX closes the others when it sees one break.
        for connection in [socket.socket(fileno=os.dup(fd)) for fd in ours]:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

        transport.read(endpoint, whole).exception(timeout=30)
        pool[:] = bytes(SIZE)
        transport.read(endpoint, whole).result(timeout=30)
    assert set(pool) == {7}
