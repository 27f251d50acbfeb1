"""The contract of `Discovery`. Every test runs on every back end in `BACKENDS`."""

import asyncio
from contextlib import aclosing, asynccontextmanager

import pytest

from baton.runtime.discovery import protocol
from baton.runtime.discovery.file import FileDiscovery
from support.in_process import etcd_discovery
from support.inputs.cards import worker_card
from support.programs.servers import Etcd

ONE, TWO = worker_card("one"), worker_card("two", "prefill")


LEASE_S = 1


@asynccontextmanager
async def file_backend(folder):
    yield FileDiscovery(folder / "members")


@asynccontextmanager
async def etcd_backend(_):
    with Etcd() as etcd:
        async with etcd_discovery([etcd.endpoint]) as discovery:
            yield discovery


BACKENDS = {"file": file_backend, "etcd": etcd_backend}


@pytest.fixture(params=BACKENDS)
async def discovery(request, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", LEASE_S)
    async with BACKENDS[request.param](tmp_path) as discovery:
        yield discovery


async def test_a_watcher_sees_members_come_and_go(discovery):
    async with discovery.register(ONE), aclosing(discovery.watch()) as changes:
        assert await anext(changes) == {"one": ONE}
        async with discovery.register(TWO):
            assert await anext(changes) == {"one": ONE, "two": TWO}
        assert await anext(changes) == {"one": ONE}


async def test_a_live_member_outlasts_its_lease(discovery):
    async with discovery.register(ONE), aclosing(discovery.watch()) as changes:
        await anext(changes)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(changes), 1.5 * LEASE_S)
