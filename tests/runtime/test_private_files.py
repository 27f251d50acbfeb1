"""Whatever tells of prompts is its owner's alone."""

import os

import pytest

from baton.cli.run.batch import open_batch
from baton.cli.run.chat import open_history
from baton.kvtransfer.disk_store import open_disk_store
from baton.runtime.errors import SettingsError
from support.in_process import running_frontend


@pytest.fixture(autouse=True)
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def modes(folder):
    return {oct(path.stat().st_mode & 0o777) for path in folder.rglob("*")}


def open_up(folder):
    for path in folder.rglob("*"):
        path.chmod(0o777 if path.is_dir() else 0o666)


async def write_trace(folder):
    async with running_frontend(folder.parent / "pool", record_trace=folder / "trace.jsonl"):
        pass


async def write_results(folder):
    (source := folder.parent / "in.jsonl").write_text("{}")
    with open_batch(source, folder / "out.jsonl", {}) as batch:
        batch.output.write("\n")


async def write_history(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        open_history().store_string("Hello")


async def write_block(folder):
    with open_disk_store(folder, "decode") as store:
        assert store.inventory() or store.write(bytes(16), memoryview(b"block"))


@pytest.mark.parametrize("write", [write_trace, write_results, write_history, write_block])
async def test_files_are_made_private_and_so_are_those_that_exist(tmp_path, write):
    (folder := tmp_path / "files").mkdir()
    for _ in "made", "existing":
        await write(folder)
        assert modes(folder) - {"0o700"} == {"0o600"}
        open_up(folder)
    assert folder.stat().st_mode & 0o777 == 0o777  # The user's own, which may hold anything.


async def test_a_pipe_keeps_its_mode(tmp_path):
    (folder := tmp_path / "files").mkdir()
    os.mkfifo(pipe := folder / "trace.jsonl", 0o666)
    await write_trace(folder)
    assert pipe.stat().st_mode & 0o777 == 0o666


async def test_another_users_open_file_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    (folder := tmp_path / "files").mkdir()
    (folder / "out.jsonl").touch(0o666)
    monkeypatch.setattr(os, "chmod", refuse)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(SettingsError, match="another user's"):
        await write_results(folder)
