import asyncio
import json
import os
import shutil
import time
from contextlib import aclosing

import pytest

from baton.runtime.discovery.etcd import open_etcd
from baton.runtime.discovery.file import FileDiscovery
from baton.runtime.errors import SetupError
from support.cards import worker_card
from support.servers import Etcd
from support.waiting import until

ONE, TWO = worker_card("one"), worker_card("two", "prefill")


@pytest.fixture(params=["file", "etcd"])
async def discovery(request, tmp_path):
    """The contract's tests run over every back end."""
    if request.param == "file":
        yield FileDiscovery(tmp_path / "members", lease_s=1, poll_s=0.01)
        return
    with Etcd() as etcd:
        async with open_etcd([etcd.endpoint], lease_s=1) as discovery:
            yield discovery


async def members(discovery):
    async with aclosing(discovery.watch()) as changes:
        return await anext(changes)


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
            await asyncio.wait_for(anext(changes), 1.5)


async def test_the_file_of_a_dead_member_lapses_and_is_swept(tmp_path):
    discovery, file = FileDiscovery(tmp_path), tmp_path / "one.worker.json"
    async with discovery.register(ONE):
        left_behind = file.read_bytes()
    file.write_bytes(left_behind)
    for age_s, expected, kept in (3, {"one": ONE}, True), (6, {}, True), (100, {}, False):
        os.utime(file, (time.time() - age_s,) * 2)
        assert (await members(discovery), file.exists()) == (expected, kept)


async def test_a_member_comes_back_when_the_folder_is_deleted(tmp_path):
    discovery = FileDiscovery(tmp_path / "members", lease_s=1)
    async with discovery.register(ONE):
        shutil.rmtree(tmp_path / "members")
        assert await until(lambda: members(discovery)) == {"one": ONE}


async def test_broken_and_foreign_files_are_skipped_and_new_keys_are_not(tmp_path, caplog):
    discovery = FileDiscovery(tmp_path)
    async with discovery.register(ONE):
        text = (tmp_path / "one.worker.json").read_text()
    record = json.loads(text)
    (tmp_path / "half.worker.json").write_text(text[:50])
    (tmp_path / "later.worker.json").write_text(json.dumps(record | {"version": 2}))
    (tmp_path / "notes.txt").write_text("mine")
    assert await members(discovery) == {}
    assert "half.worker.json" in caplog.text
    record["worker"]["added_later"] = 1
    (tmp_path / "one.worker.json").write_text(json.dumps(record))
    assert await members(discovery) == {"one": ONE}


def test_a_folder_that_cannot_be_made_names_the_flag(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="--discovery-dir"):
        FileDiscovery(tmp_path / "file" / "folder")
