"""What a request's record says when its worker dies under it."""

import asyncio
import logging
from itertools import pairwise

import pytest

from baton.frontend.telemetry.history import Handover, RequestRecord
from baton.frontend.telemetry.waterfall import frontend_ms, stages
from baton.runtime.settings.router import RouterSettings
from baton.runtime.timing import now_ms
from support.in_process import random_prompt
from support.waiting import until
from support.worker_pool import running_pool, stream

PROMPT = random_prompt(70)
ROUNDING_MS = 0.05


async def whole_record(pool):
    return (await pool.http.get(f"/admin/requests/{(await pool.latest())['id']}")).json()


def durations_ms(record, name):
    return [stage["duration_ms"] for stage in record["stages"] if stage["name"] == name]


def names(record):
    return [stage["name"] for stage in record["stages"]]


async def kill_in_first_step(worker):
    """Returns a time for which the worker surely had the request."""
    await until(lambda: worker.engine.load().running)
    began_ms = now_ms()
    await asyncio.sleep(0.1)  # The time to be accounted for.
    held_ms = now_ms() - began_ms
    await worker.kill()
    return held_ms


async def replace_worker(pool, num_handovers, **options):
    """Returns the new worker, and a time for which the request surely had none."""
    await pool.latest(lambda record: len(record["handovers"]) == num_handovers)
    began_ms = now_ms()
    await asyncio.sleep(0.1)  # As above.
    vacant_ms = now_ms() - began_ms
    return await pool.add(**options), vacant_ms


@pytest.mark.parametrize("num_deaths", [1, 2])
async def test_a_death_before_the_first_token_is_not_routing_a_pause_or_recomputing(
    tiny_model, tmp_path, num_deaths
):
    async with running_pool(tiny_model, tmp_path) as pool:
        worker, held_ms, vacant_ms = await pool.add(steps=0), [], []
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await until(lambda: worker.engine.load().running)
        route_ms = (await pool.latest())["ms"]["route"]
        for death in range(1, num_deaths + 1):
            held_ms.append(await kill_in_first_step(worker))
            worker, gap_ms = await replace_worker(pool, death, steps=0)
            vacant_ms.append(gap_ms)
        worker.allow_steps(None)
        assert (await asked).error is None
        record = await whole_record(pool)

    ms, in_turn = record["ms"], ["tokenize", "route", *["lost", "reroute"] * num_deaths]
    assert [ms["route"]] == durations_ms(record, "route") == [route_ms]
    assert names(record) == [*in_turn, "queue", "prefill", "decode"]
    for name, least_ms in ("lost", held_ms), ("reroute", vacant_ms):
        assert all(a >= b for a, b in zip(durations_ms(record, name), least_ms, strict=True))
    for earlier, later in pairwise(record["stages"][: len(in_turn) + 1]):
        end_ms = earlier["start_ms"] + earlier["duration_ms"]
        assert end_ms == pytest.approx(later["start_ms"], abs=ROUNDING_MS)
    lost_ms = sum(durations_ms(record, "lost") + durations_ms(record, "reroute"))
    assert ms["failover"] == pytest.approx(lost_ms, abs=ROUNDING_MS)
    for handover in record["handovers"]:
        assert (handover["pause_ms"], handover["recomputed_tokens"]) == (None, None)
    assert record["handovers"][-1]["target"] == record["plan"]["decode"] == worker.id


async def test_a_death_in_a_reply_is_a_pause_between_two_workers_decoding(
    tiny_model, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "baton.frontend.telemetry.monitor")
    always = RouterSettings(disaggregation="always")
    async with running_pool(tiny_model, tmp_path, router=always) as pool:
        prefill, old = await pool.add("prefill"), await pool.add(steps=20)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await (await pool.serving_at(20)).kill()
        new, vacant_ms = await replace_worker(pool, 1)
        assert (await asked).error is None
        record = await whole_record(pool)

    ms, (handover,) = record["ms"], record["handovers"]
    assert names(record)[-3:] == ["decode", "pause", "decode"]
    assert durations_ms(record, "pause") == [pytest.approx(handover["pause_ms"], abs=ROUNDING_MS)]
    assert handover["pause_ms"] >= vacant_ms
    decoding_ms = ms["total"] - ms["first_token"] - handover["pause_ms"]
    assert sum(durations_ms(record, "decode")) == pytest.approx(decoding_ms, abs=ROUNDING_MS)
    assert "failover" not in ms
    assert f"on {old.id}, prefilled by {prefill.id}, then on {new.id}" in caplog.text


@pytest.mark.parametrize(("steps", "ending"), [(0, ["lost", "reroute"]), (5, ["decode", "pause"])])
async def test_a_wait_for_a_worker_that_never_comes_is_not_shown_as_work(
    tiny_model, tmp_path, steps, ending
):
    async with running_pool(tiny_model, tmp_path, failover_timeout=0.2) as pool:
        only = await pool.add(steps=steps)
        asked = asyncio.create_task(stream(pool.http, PROMPT))
        await pool.serving_at(steps) if steps else await until(lambda: only.engine.load().running)
        await only.kill()
        assert "--failover-timeout" in (await asked).error
        record = await whole_record(pool)

    last = record["stages"][-1]
    assert names(record)[-2:] == ending
    assert last["duration_ms"] >= 200
    end_ms = last["start_ms"] + last["duration_ms"]
    assert end_ms == pytest.approx(record["ms"]["total"], abs=ROUNDING_MS)


def test_a_lost_embed_worker_is_not_shown_as_encoding():
    lost = Handover("w-old", "lost", 0, idle_from_ms=2, left_ms=30, target="w-new")
    record = RequestRecord("id", embed_worker="w-new", handovers=[lost], tokenized_ms=1)
    record.routed_ms, record.total_ms = 500, 520
    assert list(stages(record))[1:] == [
        ("route", "frontend", 1, 1),
        ("lost", "embed", 2, 28),
        ("reroute", "frontend", 30, 470),
        ("encode", "embed", 500, 20),
    ]


def test_a_wait_for_a_first_worker_is_neither_tokenizing_nor_routing():
    record = RequestRecord("id", tokenized_ms=105, routed_ms=310, total_ms=400)
    record.pending_ms = (1, 101), (106, 306)
    assert frontend_ms(record) == {"tokenize": 5, "pending": 300, "route": 5}
