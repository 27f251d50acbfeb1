"""On the mock, a wrong byte at either end of a token changes the text."""

import asyncio
import errno
import shutil
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from baton.kvtransfer.disk_store import DiskStore
from baton.runtime.errors import SettingsError
from baton.worker import tier
from support.in_process import (
    at_rest,
    complete,
    random_prompt,
    request,
    running_cluster,
    running_worker,
    send_request,
    undisturbed,
)
from support.waiting import until

REQUEST, OTHER = (request(random_prompt(100, seed), max_tokens=4) for seed in (0, 1))
FILE_BYTES = 16 * 2 * 2 * 2 * 12 * 2 + 40
SMALL = {"kv_cache_tokens": 112, "mock_speedup": 1}  # So that OTHER evicts all of REQUEST.


@pytest.fixture
async def expected_tokens(tiny_model):
    return await undisturbed(tiny_model, REQUEST)


@pytest.fixture
def worker(tiny_model, tmp_path):
    @asynccontextmanager
    async def started(role="decode", **settings):
        settings = SMALL | {"disk_cache_dir": tmp_path / "kv"} | settings
        async with running_worker(tiny_model, role, tmp_path, **settings) as running:
            yield running
            await at_rest(running)

    return started


async def serve(worker, sent, prefill=None):
    answer = await send_request(worker.card, sent, prefill and prefill.card)
    await at_rest(*filter(None, [worker, prefill]))
    return answer


def files(tmp_path):
    return sorted(tmp_path.glob("kv/v1/*/*.kv"), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize(
    "where", [{}, {"disk_cache_dir": None, "host_cache_size": "1MB"}], ids=["disk", "host"]
)
async def test_evicted_blocks_come_back(worker, expected_tokens, where):
    async with worker(**where) as decode:
        for sent in REQUEST, OTHER:
            await serve(decode, sent)
        again = await serve(decode, REQUEST)
        assert (again.tokens, again.prompt.cached_tokens, again.prompt.restored_tokens) == (
            expected_tokens,
            96,
            96,
        )


async def test_the_disk_survives_a_restart_but_serves_no_other_model(worker, expected_tokens):
    for dtype, cached in ("float16", 0), ("bfloat16", 0), ("float16", 96):
        async with worker(dtype=dtype) as decode:
            answer = await serve(decode, REQUEST)
            assert (answer.tokens, answer.prompt.cached_tokens) == (expected_tokens, cached)


async def test_workers_share_a_folder_and_a_prefill_worker_restores_too(
    worker, expected_tokens, tmp_path
):
    async with worker("prefill") as first, worker("prefill") as second:
        for prefill, cached in (first, 0), (second, 0), (first, 96):
            async with worker(disk_cache_dir=None) as decode:
                answer = await serve(decode, REQUEST, prefill)
                assert (answer.tokens, answer.prompt.cached_tokens) == (expected_tokens, cached)
                await serve(decode, OTHER, prefill)
    assert {path.parent.name for path in files(tmp_path)} == {"prefill-0", "prefill-1"}


DAMAGE = {
    "flipped": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "cut": lambda data: data[:100],
    "empty": lambda data: b"",
    "later version": lambda data: data[:8] + b"\x02" + data[9:],
    "another block": lambda data: data[:16] + bytes(16) + data[32:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_block_is_computed_and_saved_again(
    worker, expected_tokens, tmp_path, damage
):
    async with worker() as decode:
        await serve(decode, REQUEST)
    third = files(tmp_path)[2]
    whole = third.read_bytes()
    third.write_bytes(damage(whole))
    async with worker() as decode:
        answer = await serve(decode, REQUEST)
    assert (answer.tokens, answer.prompt.cached_tokens, third.read_bytes()) == (
        expected_tokens,
        32,
        whole,
    )


async def test_a_folder_that_is_cleared_under_a_worker_fills_again_at_once(
    worker, expected_tokens, tmp_path
):
    async with worker() as decode:
        for sent in REQUEST, OTHER:
            await serve(decode, sent)
        shutil.rmtree(tmp_path / "kv")
        answers = [await serve(decode, sent) for sent in (REQUEST, OTHER, REQUEST)][::2]
    assert [(a.tokens, a.prompt.restored_tokens) for a in answers] == [
        (expected_tokens, 0),
        (expected_tokens, 96),
    ]


async def test_a_disk_that_hangs_costs_one_read_and_is_used_again_later(
    worker, expected_tokens, monkeypatch
):
    async with worker(kv_cache_tokens=224) as decode:
        evictors = [request(random_prompt(210, seed), 4) for seed in (2, 3)]
        for sent in REQUEST, evictors[0]:
            await serve(decode, sent)
        thawed, read = threading.Event(), DiskStore.read
        monkeypatch.setattr(DiskStore, "read", lambda *args: thawed.wait(60) and read(*args))
        with monkeypatch.context() as patch:
            patch.setattr(tier, "read_timeout_s", lambda *_: 0.05)
            assert (await send_request(decode.card, REQUEST)).tokens == expected_tokens
            await send_request(decode.card, request(evictors[0].prompt[:100], 4))
        assert decode.engine.load().quarantined_blocks == 6
        thawed.set()
        await serve(decode, evictors[1])
        assert (await serve(decode, REQUEST)).prompt.restored_tokens == 96


async def test_the_cap_holds_and_keeps_the_heads_of_prefixes(worker, expected_tokens, tmp_path):
    async with worker(disk_cache_size=8 * FILE_BYTES) as decode:
        for sent in REQUEST, OTHER:
            await serve(decode, sent)
        assert sum(path.stat().st_size for path in files(tmp_path)) == 8 * FILE_BYTES
        answer = await serve(decode, REQUEST)
        assert (answer.tokens, answer.prompt.restored_tokens) == (expected_tokens, 32)
    async with worker(disk_cache_size=3 * FILE_BYTES) as decode:
        await until(lambda: len(files(tmp_path)) == 3)
        assert (await serve(decode, REQUEST)).prompt.restored_tokens == 48


async def test_a_full_disk_is_logged_once_and_harms_no_request(
    worker, expected_tokens, tmp_path, monkeypatch, caplog
):
    def open_on_full_disk(path, mode="r", *others, real=Path.open, **options):
        if path.suffix == ".kv" and mode == "wb":
            real(path, mode).close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, mode, *others, **options)

    monkeypatch.setattr(Path, "open", open_on_full_disk)
    async with worker() as decode:
        answers = [await serve(decode, sent) for sent in (REQUEST, OTHER, REQUEST)]
    assert (answers[-1].tokens, answers[-1].prompt.cached_tokens, files(tmp_path)) == (
        expected_tokens,
        0,
        [],
    )
    assert caplog.text.count("No space left") == 1


async def test_blocks_that_a_cancelled_restore_may_still_write_are_kept_apart(worker, monkeypatch):
    async with worker() as decode:
        for sent in REQUEST, OTHER:
            await serve(decode, sent)
        reading, may_read = threading.Event(), threading.Event()
        monkeypatch.setattr(DiskStore, "read", lambda *_: reading.set() or not may_read.wait(60))
        cancelled = asyncio.create_task(send_request(decode.card, REQUEST))
        await until(reading.is_set)
        cancelled.cancel()
        await until(lambda: decode.engine.load().quarantined_blocks == 6)
        may_read.set()


async def test_the_router_knows_what_a_restarted_workers_disk_holds(worker, tiny_model, tmp_path):
    async with worker() as decode:
        await serve(decode, REQUEST)
    warm = "decode", SMALL | {"disk_cache_dir": tmp_path / "kv"}
    async with running_cluster(tiny_model, tmp_path, ("decode", SMALL), warm) as (http, _, warm):
        _, record = await complete(http, REQUEST.prompt)
        assert (record["decode_worker"], record["plan"]["cached_tokens"]) == (warm.card.id, 96)
        assert record["restored_tokens"] == 96


async def test_a_folder_that_cannot_be_used_names_the_flag(worker, tmp_path):
    (tmp_path / "kv").touch()
    with pytest.raises(SettingsError, match="--disk-cache-dir"):
        async with worker():
            pass
