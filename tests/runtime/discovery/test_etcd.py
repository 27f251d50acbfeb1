"""The etcd back end against a real etcd: leases, outages, data loss and several endpoints."""

import asyncio
import json
import logging
import time
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress

import grpc
import pytest
from aetcd import rpc as pb

from baton.runtime.discovery import protocol
from baton.runtime.discovery.etcd_client import EtcdClient
from baton.runtime.discovery.protocol import card_to_record
from baton.runtime.rpc.client import open_channel
from baton.runtime.tasks import in_background
from support.in_process import etcd_discovery
from support.inputs.cards import worker_card
from support.programs.servers import Etcd, free_ports
from support.waiting import until

ONE, TWO = worker_card("one"), worker_card("two", "prefill")


@pytest.fixture
def etcd():
    with Etcd() as etcd:
        yield etcd


@pytest.fixture
async def discovery(etcd, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 1)
    async with etcd_discovery([etcd.endpoint]) as discovery:
        yield discovery


@asynccontextmanager
async def watching(discovery):
    """Yields a list that collects every update of the watch."""
    seen = []

    async def watch():
        async with aclosing(discovery.watch()) as changes:
            async for members in changes:
                seen.append(members)
        raise AssertionError("the watch ended")

    async with in_background(watch()):
        yield await until(lambda: seen)


async def call(etcd, method, request):
    """Calls etcd directly, without the client under test."""
    async with open_channel(f"127.0.0.1:{etcd.port}") as channel:
        return await getattr(pb.KVStub(channel), method)(request, wait_for_ready=True, timeout=30)


def key(name):
    return f"/baton/workers/{name}".encode()


async def put(etcd, name, value):
    return await call(etcd, "Put", pb.PutRequest(key=key(name), value=value))


async def delete(etcd, name):
    return await call(etcd, "DeleteRange", pb.DeleteRangeRequest(key=key(name)))


async def read(etcd, name):
    with suppress(grpc.RpcError):  # An election fails the calls in flight.
        return await call(etcd, "Range", pb.RangeRequest(key=key(name)))
    return None


async def is_stored(etcd, name):
    return (reply := await read(etcd, name)) and reply.count == 1


async def test_a_change_is_seen_at_once_and_not_at_the_next_listing(etcd, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 60)
    async with etcd_discovery([etcd.endpoint]) as discovery, watching(discovery) as seen:
        async with discovery.register(ONE):
            await until(lambda: seen[-1] == {"one": ONE}, patience_s=5)
        await until(lambda: seen[-1] == {}, patience_s=5)


async def test_a_quiet_cluster_is_not_polled(etcd, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 60)
    listings = []

    def counted(client, list_keys=EtcdClient.list):
        listings.append(client)
        return list_keys(client)

    monkeypatch.setattr(EtcdClient, "list", counted)
    async with etcd_discovery([etcd.endpoint]) as discovery, watching(discovery):
        await call(etcd, "Put", pb.PutRequest(key=b"/baton/workers-of-another-kind"))
        await asyncio.sleep(0.3)
    assert len(listings) == 1


async def test_a_frozen_member_lapses_and_registers_again(etcd, discovery):
    async with discovery.register(ONE):
        with grpc.insecure_channel(
            f"127.0.0.1:{etcd.port}", [("grpc.enable_http_proxy", 0)]
        ) as channel:
            get, deadline = pb.KVStub(channel).Range, time.monotonic() + 30
            while get(pb.RangeRequest(key=key("one"))).count:  # Holds up the event loop.
                assert time.monotonic() < deadline
                time.sleep(0.05)  # noqa: ASYNC251
        await until(lambda: is_stored(etcd, "one"))


async def test_a_member_whose_key_is_deleted_writes_it_again(etcd, discovery):
    async with discovery.register(ONE):
        await delete(etcd, "one")
        await until(lambda: is_stored(etcd, "one"))


@pytest.mark.parametrize("empty", [True, False])
async def test_an_outage_of_three_leases_is_survived_and_logged_once(
    etcd, discovery, caplog, empty
):
    caplog.set_level(logging.INFO, "baton")
    for _ in range(20):  # So that an empty etcd has a lower revision.
        await call(etcd, "Put", pb.PutRequest(key=b"other"))
    async with discovery.register(ONE), watching(discovery) as seen:
        etcd.stop()
        await asyncio.sleep(3)
        etcd.start(empty=empty)
        await until(lambda: is_stored(etcd, "one"))
        async with discovery.register(TWO):
            await until(lambda: "two" in seen[-1] and "is back" in caplog.text)
            assert seen == [{"one": ONE}, {"one": ONE, "two": TWO}]
    assert (caplog.text.count("is unavailable"), caplog.text.count("is back")) == (1, 1)


async def test_after_an_empty_restart_members_have_one_lease_to_return(etcd, discovery):
    await put(etcd, "one", card_to_record(ONE))
    await put(etcd, "one", card_to_record(ONE))
    async with watching(discovery) as seen:
        etcd.stop()
        etcd.start(empty=True)
        began = time.monotonic()
        await until(lambda: seen[-1] == {})
        assert time.monotonic() - began > 1


async def test_a_member_may_join_and_leave_during_an_outage(etcd, discovery):
    etcd.stop()
    async with discovery.register(ONE):
        etcd.start()
        await until(lambda: is_stored(etcd, "one"))
        etcd.stop()


async def test_changes_compacted_while_the_watch_was_cut_are_seen(etcd, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 60)
    await put(etcd, "one", card_to_record(ONE))
    reconnect = asyncio.Event()

    async def cut_off(client, *arguments, wait=EtcdClient.wait_for_change, **options):
        await reconnect.wait()
        await wait(client, *arguments, **options)

    monkeypatch.setattr(EtcdClient, "wait_for_change", cut_off)
    async with etcd_discovery([etcd.endpoint]) as discovery, watching(discovery) as seen:
        await delete(etcd, "one")
        await put(etcd, "two", card_to_record(TWO))
        now = (await call(etcd, "Put", pb.PutRequest(key=b"other"))).header.revision
        await call(etcd, "Compact", pb.CompactionRequest(revision=now, physical=True))
        reconnect.set()
        await until(lambda: seen == [{"one": ONE}, {"two": TWO}], patience_s=5)


async def test_broken_and_foreign_records_are_skipped_and_logged_once(etcd, discovery, caplog):
    record = card_to_record(TWO)
    await put(etcd, "half", record[:50])
    await put(etcd, "binary", b"\xff\x00")
    await put(etcd, "later", json.dumps(json.loads(record) | {"version": 2}).encode())
    async with watching(discovery) as seen, discovery.register(ONE):
        await until(lambda: seen == [{}, {"one": ONE}])
    assert caplog.text.count("/baton/workers/half") == 1


async def test_one_live_endpoint_among_several_is_enough(etcd):
    (dead,) = free_ports(1)
    async with (
        etcd_discovery([f"127.0.0.1:{dead}", f"127.0.0.1:{etcd.port}"]) as discovery,
        discovery.register(ONE),
    ):
        assert await is_stored(etcd, "one")


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stop", "freeze"])
async def test_the_loss_of_the_endpoint_in_use_costs_no_membership(fault):
    with ExitStack() as stack:
        cluster = [stack.enter_context(member) for member in Etcd.cluster(3)]
        first, second, _ = cluster
        second.stop()  # So that the first is chosen.
        await until(lambda: read(first, "one"))
        async with (
            etcd_discovery([first.endpoint, second.endpoint]) as discovery,
            discovery.register(ONE),
            watching(discovery) as seen,
        ):
            second.start()
            await until(lambda: is_stored(second, "one"))
            getattr(first, fault)()
            await asyncio.sleep(6)  # Longer than the lease.
            async with discovery.register(TWO):
                await until(lambda: "two" in seen[-1])
                assert seen == [{"one": ONE}, {"one": ONE, "two": TWO}]
