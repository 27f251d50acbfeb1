"""Clients see the same replies with and without speculation. Only the telemetry knows of it."""

import asyncio
import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from baton import LLM, SamplingParams
from baton.cli.status_view import render_status
from baton.planner.autoscale.controller import _snapshot
from baton.planner.replay.profile import read_profile
from baton.runtime.timing import Speculation
from support.fakes.scripted_model import HELLO, TOOLS, WEATHER, hermes, scripted_cluster
from support.in_process import complete, random_prompt, running_cluster
from support.speculation import Rig
from support.waiting import until
from support.worker_pool import alone, running_pool, stream

CALLS = hermes("weather", {"city": "東京"}), hermes("time", {})
SCRIPT = "<think>\nthe race is on\n</think>\n\nWell, é 🙂 END of it\n" + "\n".join(CALLS) + " Bye"
CHAT = {"messages": HELLO, "logprobs": True, "top_logprobs": 2}
RESPONSES = {"input": "the race", "include": ["message.output_text.logprobs"]}
RESPONSES |= {"tools": [{"type": "function", **WEATHER}]}
MESSAGES = {"messages": HELLO, "max_tokens": 300}
MESSAGES |= {"tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]}
REQUESTS = [
    (
        "completions",
        {"prompt": "the", "max_tokens": 99, "stop": "END", "echo": True, "logprobs": 2},
    ),
    ("completions", {"prompt": "the", "max_tokens": 99, "stop": "e", "min_tokens": 5, "n": 2}),
    ("chat/completions", CHAT | {"stop": "🙂 E"}),
    ("chat/completions", CHAT | {"tools": TOOLS}),
    ("chat/completions", CHAT | {"tools": TOOLS, "parallel_tool_calls": False}),
    ("responses", RESPONSES),
    ("responses", RESPONSES | {"parallel_tool_calls": False}),
    ("messages", MESSAGES),
    ("messages", MESSAGES | {"stop_sequences": ["END"]}),
]


@pytest.fixture
def rig(monkeypatch):
    """On a busy machine a draft would be measured as slow, and then rightly left unused."""
    return Rig(monkeypatch)


async def replies(http, salt):
    """Each reply's body, without what differs between any two requests."""
    bodies = []
    for number, (route, fields) in enumerate(REQUESTS):
        for is_stream in {False, "n" not in fields}:  # Choices interleave in any order.
            body = fields | {"model": "model", "temperature": 0, "stream": is_stream}
            body["cache_salt"] = f"{salt}{number}{is_stream}"
            response = await http.post(f"/v1/{route}", json=body)
            assert response.status_code == 200, response.text
            text = response.text.replace(response.headers["x-request-id"], "ID")
            bodies.append(re.sub(r'"(created|created_at|completed_at)":\d+', "", text))
    return bodies


async def test_no_api_shows_how_many_tokens_a_step_gave(tiny_model, tmp_path):
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as cluster:
        cluster.says(SCRIPT)
        engine, size = cluster.decode.worker.engine, 200

        async def propose_the_script(sequences, *_):
            starts = {each: len(each.tokens) - len(each.request.prompt) for each in sequences}
            ahead = {each: cluster._script[at : at + size] for each, at in starts.items()}
            return {each: tokens[: each.num_tokens_left - 1] for each, tokens in ahead.items()}

        engine._steps.speculator.propose = propose_the_script
        await replies(cluster.http, "warm")  # Not every API takes a cache salt.
        size, num_accepted = 0, engine.load().accepted
        expected = await replies(cluster.http, "plain")
        assert engine.load().accepted == num_accepted
        for size in 6, 200:
            assert await replies(cluster.http, size) == expected
        assert engine.load().accepted > num_accepted + 1000


def test_an_llm_stops_within_a_step(rig, tiny_model):
    def run(config, **params):
        with LLM(tiny_model, engine="mock", mock_speedup=10, speculative_config=config) as llm:
            params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, **params)
            return llm.generate("the race", params)[0].outputs[0], llm._engine.load().accepted

    stop = re.findall("[a-z]{2}", run({"method": "none"})[0].text)[-2]
    plain, _ = run({"method": "none"}, stop=[stop], logprobs=2)
    drafted, num_accepted = run({"model": str(tiny_model)}, stop=[stop], logprobs=2)
    assert (drafted, plain.stop_reason) == (plain, stop)
    assert num_accepted > 0


async def test_records_metrics_and_workers_count_the_same_tokens(rig, tiny_model, tmp_path, capsys):
    drafting = {"speculative_config": {"model": str(tiny_model)}}
    async with running_cluster(tiny_model, tmp_path, ("decode", drafting)) as (http, worker):
        reply, record = await complete(http, random_prompt(40), max_tokens=60)
        proposed, accepted = (record["tokens"][key] for key in ("proposed", "accepted"))
        assert proposed >= accepted == 60 - worker.engine.load().steps > 10
        assert reply["usage"]["completion_tokens"] == record["tokens"]["generated"] == 60

        families = text_string_to_metric_families((await http.get("/metrics")).text)
        metrics = {each.name: each.value for family in families for each in family.samples}
        assert metrics["baton_spec_decode_num_draft_tokens_total"] == proposed
        assert metrics["baton_spec_decode_num_accepted_tokens_total"] == accepted
        assert metrics["baton_inter_token_latency_seconds_count"] == 59
        decoding_ms = record["ms"]["total"] - record["ms"]["first_token"]
        assert 1000 * metrics["baton_inter_token_latency_seconds_sum"] <= decoding_ms + 0.02

        async def caught_up():
            cluster = (await http.get("/admin/cluster")).json()
            return cluster["workers"][0]["steps"] == 60 - accepted and cluster

        status = await until(caught_up)
        (shown,) = status["workers"]
        *totals, per_step = shown["speculation"].values()
        assert totals == ["draft_model", "tiny", proposed, accepted]
        assert per_step["accepted"] == pytest.approx(accepted / (59 - accepted), rel=0.5)
        assert per_step["draft_ms"] > 0
        file = tmp_path / "profile"
        file.write_text((await http.get(f"/admin/workers/{shown['id']}/profile")).text)
        measured = Speculation(**per_step)
        assert read_profile(file).speculation == _snapshot(shown).load.speculation == measured

        status |= {"url": "", "router": None, "requests": [], "usage": None}
        status["activity"] = json.loads((await http.get("/admin/activity")).text)
        Console(width=80).print(render_status(status))
        assert f"with tiny: {accepted} of {proposed} proposed" in capsys.readouterr().out


async def test_a_record_adds_up_the_workers_of_a_failover(rig, tiny_model, tmp_path):
    prompt, drafting = random_prompt(40), {"speculative_config": {"model": str(tiny_model)}}
    expected = await alone(tiny_model, tmp_path / "alone", prompt, max_tokens=200)
    async with running_pool(tiny_model, tmp_path, drafting) as pool:
        first = await pool.add(steps=8)  # Too few for the reply, even if all proposals are right.
        first.speculates_when_limited = True
        reading = asyncio.create_task(stream(pool.http, prompt, max_tokens=200))
        await pool.latest(lambda record: record["tokens"]["accepted"] > 5)
        await first.kill()
        before = (await pool.latest(lambda record: record["handovers"]))["tokens"]["accepted"]
        second = await pool.add()
        assert (await reading).deltas == expected.deltas
        after = second.engine.load().accepted
        assert (await pool.latest())["tokens"]["accepted"] == before + after > before
