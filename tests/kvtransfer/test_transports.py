"""The transport contract, over each transport."""

import json
import socket
import ssl
import sys
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from baton.kernels.layout import KvLayout, KvMemory
from baton.kvtransfer import tcp, ucx
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.plan import ByteRange
from baton.kvtransfer.pool import HostPool
from baton.runtime.errors import SettingsError, TransferError
from baton.runtime.rpc import heartbeats
from baton.runtime.rpc.trust import Trust
from baton.runtime.settings.cluster import TrustSection
from support.in_process import TRANSPORTS, needs_ucx
from support.inputs.certificates import OTHER_SECRET, SECRET, Authority
from support.waiting import wait_for

LAYOUT = KvLayout.uniform(num_layers=4, num_kv_heads=4, head_dim=64, block_size=16, dtype="float16")
SIZE = 64 * LAYOUT.block_bytes


@pytest.fixture
def open_pool():
    def opened(name, is_staged=False, **settings):
        memory = KvMemory(LAYOUT, 64)
        given = SimpleNamespace(tensor=torch.from_numpy(memory.bytes)) if is_staged else memory
        where = "127.0.0.1", "127.0.0.1", Trust.of(TrustSection(**settings))
        transports = stack.enter_context(open_transports(name, given, *where))
        return memory.bytes, next(iter(transports.values()))

    with ExitStack() as stack:
        yield opened


@pytest.mark.parametrize("name", TRANSPORTS)
@pytest.mark.parametrize("is_staged", [False, True], ids=["host", "as on a device"])
def test_reads_at_once_copy_their_ranges_and_nothing_else(open_pool, name, is_staged, monkeypatch):
    monkeypatch.setattr("baton.kvtransfer.pool.STAGING_BYTES", 50_000)
    monkeypatch.setattr(tcp, "_MAX_RANGES", 7)
    (theirs, sender), (ours, receiver) = open_pool(name, is_staged), open_pool(name, is_staged)
    theirs[:] = np.random.default_rng(0).integers(1, 256, SIZE, np.uint8)
    plans = [
        [ByteRange(SIZE - 1, 0, 1), ByteRange(7, 101, 70_001)],
        [ByteRange(0, SIZE // 2, SIZE // 2)],
        [ByteRange(9000 * n, 300_000 - 6000 * n, 5000 + n) for n in range(25)],
        *([ByteRange(1000 * n, 100_000 + 10 * n, 9)] for n in range(40)),
    ]
    for read in [receiver.read(sender.endpoint, ranges) for ranges in plans]:
        read.result(timeout=30)
    expected = np.zeros(SIZE, np.uint8)
    for source, target, size in (piece for ranges in plans for piece in ranges):
        expected[target : target + size] = theirs[source : source + size]
    assert np.array_equal(ours, expected)


@pytest.mark.parametrize("name", TRANSPORTS)
def test_a_bad_read_fails_alone(open_pool, name):
    (theirs, sender), (ours, receiver) = open_pool(name), open_pool(name)
    theirs[:] = 7
    for endpoint, source in (sender.endpoint, SIZE - 4), (b"not an endpoint", 0):
        with pytest.raises(TransferError):
            receiver.read(endpoint, [ByteRange(source, 0, 8)]).result(timeout=30)
    assert not ours.any()
    receiver.read(sender.endpoint, [ByteRange(0, 0, 8)]).result(timeout=30)
    assert ours[:9].tolist() == [7] * 8 + [0]


@needs_ucx
def test_ucx_reads_far_apart_leave_no_connections_behind(open_pool, monkeypatch):
    def num_held():
        maps = (process := psutil.Process()).memory_maps(grouped=False)
        return process.num_fds() + sum("s" in mapping.perms for mapping in maps)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * hour)
    monkeypatch.setattr(ucx, "time", clock)
    (_, receiver), *senders = (open_pool("ucx") for _ in range(3))
    for hour in range(24):
        receiver.read(senders[hour % 2][1].endpoint, [ByteRange(0, 0, 8)]).result(timeout=30)
        if hour == 3:
            at_first = num_held()
    assert num_held() <= at_first


@needs_ucx
def test_ucx_remembers_only_its_latest_peers_and_finds_the_others_again(open_pool, monkeypatch):
    monkeypatch.setattr(ucx, "_MAX_PEERS", 2)
    (ours, receiver), *senders = (open_pool("ucx") for _ in range(4))
    for value, number in enumerate([0, 1, 2, 0, 2, 1], start=1):
        theirs, sender = senders[number]
        theirs[0] = value
        receiver.read(sender.endpoint, [ByteRange(0, 0, 1)]).result(timeout=30)
        assert ours[0] == value
    wait_for(lambda: list(receiver._peers) == [senders[n][1].endpoint for n in (2, 1)])


def test_tcp_gives_nothing_to_a_reader_without_the_key(open_pool):
    (_, sender), (_, receiver) = open_pool("tcp"), open_pool("tcp")
    host, port, _ = json.loads(sender.endpoint)
    with pytest.raises(TransferError):
        receiver.read(json.dumps([host, port, "00" * 16]).encode(), [ByteRange(0, 0, 8)]).result()
    with socket.create_connection((host, port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.0\r\n\r\n\r\n")
        assert stranger.recv(100) == b""


def test_under_tls_tcp_moves_blocks_only_between_members(open_pool, tmp_path):
    authority, whole = Authority(tmp_path / "ca"), [ByteRange(0, 0, SIZE)]
    for own in {"cluster_secret": SECRET}, authority.issue("member"):
        (theirs, member), (ours, peer) = open_pool("tcp", **own), open_pool("tcp", **own)
        theirs[:] = 7
        peer.read(member.endpoint, whole).result(timeout=30)
        assert np.array_equal(ours, theirs)
        for other in {}, {"cluster_secret": OTHER_SECRET}:
            stolen, stranger = open_pool("tcp", **other)
            if stranger._tls:  # It accepts anyone, so that it is the member that must refuse.
                stranger._tls.check_hostname, stranger._tls.verify_mode = False, ssl.CERT_NONE
            for reader, source in (stranger, member), (member, stranger):
                with pytest.raises(TransferError):
                    reader.read(source.endpoint, whole).result(timeout=30)
            assert 7 not in stolen  # A plain reader may get the few bytes of a TLS alert.
    _, misnamed = open_pool("tcp", **authority.issue("elsewhere", "127.0.0.9"))
    with pytest.raises(TransferError, match="mismatch"):
        member.read(misnamed.endpoint, whole).result(timeout=30)


@pytest.mark.parametrize("own", [{}, {"cluster_secret": SECRET}], ids=["plain", "tls"])
def test_idle_connections_neither_pile_up_nor_keep_a_tcp_reader_out(open_pool, monkeypatch, own):
    def num_threads():
        return sum(thread.name == "tcp-serve" for thread in threading.enumerate())

    monkeypatch.setattr(heartbeats, "SILENCE_S", 600)
    (theirs, sender), (ours, receiver) = open_pool("tcp", **own), open_pool("tcp", **own)
    theirs[:] = 7
    host, port, _ = json.loads(sender.endpoint)
    with ExitStack() as stack:
        for _ in range(2 * tcp.MAX_UNAUTHENTICATED):
            stack.enter_context(socket.create_connection((host, port)))
        receiver.read(sender.endpoint, [ByteRange(0, 0, 8)]).result(timeout=30)
        assert ours[:8].all()
        wait_for(lambda: num_threads() <= tcp.MAX_UNAUTHENTICATED)
    wait_for(lambda: num_threads() == 1)  # The reader's.


def test_without_nixl_auto_is_tcp_and_ucx_is_refused(open_pool, monkeypatch):
    for name in "nixl_cu12", "nixl_cu13", "nixl_cu13._bindings":
        monkeypatch.setitem(sys.modules, name, None)
    assert open_pool("auto")[1].name == "tcp"
    with pytest.raises(SettingsError, match="install the `ucx` extra"):
        open_pool("ucx")


@pytest.mark.parametrize(
    ("runtime", "reason"),
    [("cu12", "install the `ucx-cu12` extra"), ("rocm", "no wheel for this torch")],
)
def test_a_gpu_without_its_own_nixl_warns_that_it_uses_tcp(
    open_pool, monkeypatch, caplog, runtime, reason
):
    monkeypatch.setitem(sys.modules, "nixl_cu12._bindings", None)
    monkeypatch.setattr(HostPool, "gpu", 0)
    monkeypatch.setattr(HostPool, "gpu_runtime", runtime)
    assert open_pool("auto")[1].name == "tcp"
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert reason in record.message


@needs_ucx
def test_each_thread_that_calls_ucx_first_sets_its_device(open_pool, monkeypatch):
    threads = []
    monkeypatch.setattr(HostPool, "set_device", lambda _: threads.append(threading.get_ident()))
    _, transport = open_pool("ucx")
    transport.read(transport.endpoint, [ByteRange(0, 8, 8)]).exception(timeout=30)
    assert threads == [threading.get_ident(), transport._thread.ident]
