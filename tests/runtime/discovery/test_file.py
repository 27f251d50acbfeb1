"""The file back end: expired, deleted and unreadable files."""

import json
import os
import shutil
import time
from contextlib import aclosing

import pytest

from baton.runtime.discovery import protocol
from baton.runtime.discovery.file import FileDiscovery
from baton.runtime.errors import SetupError
from support.inputs.cards import worker_card
from support.waiting import until

ONE = worker_card("one")


async def members(discovery):
    async with aclosing(discovery.watch()) as changes:
        return await anext(changes)


async def test_the_file_of_a_dead_member_lapses_and_is_swept(tmp_path):
    discovery, file = FileDiscovery(tmp_path), tmp_path / "one.worker.json"
    async with discovery.register(ONE):
        left_behind = file.read_bytes()
    file.write_bytes(left_behind)
    for age_s, expected, kept in (3, {"one": ONE}, True), (6, {}, True), (100, {}, False):
        os.utime(file, (time.time() - age_s,) * 2)
        assert (await members(discovery), file.exists()) == (expected, kept)


async def test_a_member_comes_back_when_the_folder_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "LEASE_S", 1)
    discovery = FileDiscovery(tmp_path / "members")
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
