"""Workers of several processes: serving, lending between unlike splits, and failing."""

import asyncio
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from baton import LLM, SamplingParams
from baton.engine.loading.loader import load_engine
from baton.runtime.errors import SettingsError
from support.deployment.namespaces import Network, end, require_namespaces
from support.in_process import (
    TRANSPORTS,
    at_rest,
    generate,
    random_prompt,
    request,
    running_engine,
    running_worker,
    send_request,
    settings_for,
    undisturbed,
)
from support.processes import BATON, refusal, started
from support.programs.servers import free_ports
from support.waiting import until, wait_for
from support.worker_pool import alone, running_pool, stream

REAL = {"engine": "builtin", "dtype": "float32"}
PROMPT = random_prompt(100)
# Loaded by every child. After five steps, a worker takes no more until the file exists.
PAUSING = """
import asyncio, os, sys

if "decode-worker" in sys.orig_argv:
    from baton.engine.step_loop import StepLoop

    async def pause(loop):
        while loop._scheduler.num_steps >= 5 and not os.path.exists(FILE):
            loop._publish_changes()
            await asyncio.sleep(0.01)

    StepLoop._let_batch_fill = pause
"""


def ranks_of(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [
        c
        for c in children
        if c.status() != psutil.STATUS_ZOMBIE and "baton.wiring.rank_process" in c.cmdline()
    ]


def has_ended(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_blocks_cross_between_unlike_splits_both_ways(tiny_model, tmp_path, transport):
    own = REAL | {"kv_transport": transport}
    splits = (
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2, "kv_cache_distributed_size": 2},
    )
    async with (
        running_worker(tiny_model, "decode", tmp_path, **own, **splits[0]) as one,
        running_worker(tiny_model, "decode", tmp_path, **own, **splits[1]) as other,
    ):
        assert len(ranks_of()) == 1 + 3
        for seed, (decode, prefill) in enumerate([(one, other), (other, one)]):
            asked = request(random_prompt(100, seed))
            answer = await send_request(decode.card, asked, prefill.card)
            assert (answer.prompt.transferred_tokens, answer.prompt.transport) == (96, transport)
            assert answer.tokens == await undisturbed(tiny_model, asked, **REAL)
        await at_rest(one, other)
    assert not ranks_of()


async def test_ranks_meet_although_the_temporary_folder_is_too_long_for_a_socket(
    tiny_model, tmp_path, monkeypatch
):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    asked, split = request(PROMPT), {"tensor_parallel_size": 2}
    async with running_worker(tiny_model, "decode", tmp_path, **REAL, **split) as worker:
        answer = await send_request(worker.card, asked)
    assert answer.tokens == await undisturbed(tiny_model, asked, **REAL)


async def test_a_pipeline_has_a_step_in_each_stage_and_survives_preemption(tiny_model):
    requests = [request(random_prompt(20, seed), max_tokens=40) for seed in range(4)]
    async with running_engine(
        tiny_model, **REAL, pipeline_parallel_size=2, kv_cache_tokens=160
    ) as engine:
        run, steps, depths = engine.step_thread.run, [], []

        def counting(*arguments):
            steps.append(run(*arguments))
            depths.append(sum(not step.done() for step in steps))
            return steps[-1]

        engine.step_thread.run = counting
        answers = await asyncio.gather(*(generate(engine, each) for each in requests))
        assert (max(depths), engine.load().preemptions > 0) == (2, True)
    assert [a.tokens for a in answers] == [
        await undisturbed(tiny_model, r, **REAL) for r in requests
    ]


def test_a_prompt_three_times_one_ranks_pool_is_answered_at_context_4(tiny_model):
    prompt, params = random_prompt(770), SamplingParams(temperature=0, ignore_eos=True)
    (expected,) = LLM(tiny_model, dtype="float32").generate(prompt, params)
    with LLM(tiny_model, dtype="float32", kv_cache_distributed_size=4, kv_cache_tokens=1024) as llm:
        assert llm._engine.memory.num_blocks * 16 == 256
        assert llm.generate(prompt, params)[0].outputs[0].token_ids == expected.outputs[0].token_ids
    wait_for(lambda: not ranks_of())


@pytest.mark.parametrize("fault", ["kill", pytest.param("suspend", marks=pytest.mark.slow)])
async def test_a_dead_or_frozen_rank_takes_its_worker_out_and_no_token_is_lost(
    tiny_model, tmp_path, overrides, fault
):
    overrides.run_in_children(f"FILE = {str(tmp_path / 'go on')!r}{PAUSING}")
    fields = {"temperature": 0, "max_tokens": 200}
    expected = await alone(tiny_model, tmp_path, PROMPT, REAL, **fields)
    flags = "--model", tiny_model, "--dtype=float32", "--kv-transport=tcp", "--threads=1"
    flags += "--discovery-dir", tmp_path / "pool", "--tensor-parallel-size=2"
    async with running_pool(tiny_model, tmp_path / "pool", REAL) as pool:
        with started("decode-worker", *flags) as process:
            await until(lambda: " serves " in process.log)
            await pool.await_state(process.card(tmp_path / "pool"), "ready")
            (rank,) = ranks_of(process.pid)
            streaming = asyncio.create_task(stream(pool.http, PROMPT, **fields))
            await pool.latest(lambda record: record["tokens"]["generated"] >= 5)
            getattr(rank, fault)()
            (tmp_path / "go on").touch()
            await pool.add()
            assert (await streaming).answer == expected.answer
            assert (await pool.latest())["attempts"] == 2
            if fault == "kill":
                await until(lambda: process.popen.poll() == 1)
                assert process.log.splitlines()[-1] == "baton: rank 1 has gone"
            else:
                process.popen.kill()
            await until(lambda: has_ended(rank))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 3}, "6 heads and 2 KV heads; give 1, 2 or 6"),
        ({"pipeline_parallel_size": 3}, "has 2 layers with KV of their own; give from 1 to 2"),
        ({"tensor_parallel_size": 2, "kv_cache_distributed_size": 3}, "multiple.*such as 2 or 4"),
        ({"tensor_parallel_size": 2, "kv_cache_distributed_size": 1}, "multiple"),
        ({"kv_cache_distributed_size": 10**6}, "1,024 at most"),
        ({"tensor_parallel_size": 6, "nnodes": 4}, "give 1, 2, 3 or 6"),
        ({"tensor_parallel_size": 2, "nnodes": 2}, "needs --master-addr"),
        ({"node_rank": 1}, "below --nnodes"),
        ({"tensor_parallel_size": 2, "host_cache_size": 10**6}, "--host-cache-size needs"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "master_addr": "192.0.2.1"}, "--cluster-secret"),
    ],
)
def test_a_split_that_cannot_work_is_refused_with_those_that_would(tiny_model, settings, message):
    with pytest.raises(SettingsError, match=message):
        load_engine(settings_for(tiny_model, **REAL, **settings), lambda _: None)
    assert not ranks_of()


@pytest.fixture
def two_nodes(tiny_model, tmp_path):
    (port,) = free_ports(1)
    flags = (
        "--tensor-parallel-size=2",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    return "decode-worker", f"--model={tiny_model}", f"--discovery-dir={tmp_path}", *flags


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (0, ["no rank 1 came", "127.0.0.1 on lo", "--node-rank 1"]),
        (1, ["rank 0 at 127.0.0.1:", "127.0.0.1 on lo"]),
    ],
)
def test_a_missing_rank_times_out_naming_the_address_and_interface(two_nodes, node, words):
    line = refusal(*two_nodes, f"--node-rank={node}", "--rank-timeout=0.3", "--log-level=error")
    assert all(word in line for word in words), line


def test_hosts_with_unlike_flags_are_refused_by_name(two_nodes):
    with started(*two_nodes, "--node-rank=1", "--block-size=32") as other:
        assert "--block-size differs (16 and 32)" in refusal(*two_nodes, "--log-level=error")
        assert other.popen.wait(30) == 1


@pytest.mark.slow
def test_tensor_2_by_pipeline_2_serves_across_two_network_namespaces(tiny_model):
    require_namespaces()
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 20}
    (expected,) = LLM(tiny_model, dtype="float32").generate(
        PROMPT, SamplingParams(temperature=0, max_tokens=20)
    )
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        Network(Path(folder)) as network,
        ExitStack() as stack,
    ):
        first, second = (network.add_host([name], {}) for name in ("first", "second"))

        def start(host, *arguments):
            shared = f"--discovery-dir={folder}/workers", f"--host={host.address}"
            variables = {"HOME": folder, "BATON_CLUSTER_SECRET": "0123456789abcdef" * 2}
            program, *rest = host.command([str(BATON), *arguments, *shared], "1", variables)
            process = stack.enter_context(started(*rest, program=program))
            stack.callback(end, process.popen)
            return process

        model = f"--model={tiny_model}", "--dtype=float32", "--kv-transport=tcp"
        split = "--tensor-parallel-size=2", "--pipeline-parallel-size=2", "--nnodes=2"
        split += (f"--master-addr={first.address}",)
        start(first, "frontend", "--disaggregation=always", "--admin-networks=0.0.0.0/0").await_log(
            "http://"
        )
        workers = (
            start(first, "decode-worker", *model, *split),
            start(first, "prefill-worker", *model),
        )
        follower = start(second, "decode-worker", *model, *split, "--node-rank=1")
        for worker in workers:
            worker.await_log(r"w-\w+ serves")
        http = network.publish(8000, first, 8000)
        wait_for(
            lambda: [i["state"] for i in http.get("/health").json()["instances"]] == ["ready"] * 2
        )
        reply = http.post("/v1/completions", json=body)
        assert reply.json()["choices"][0]["text"] == expected.outputs[0].text
        record = http.get(f"/admin/requests/{reply.headers['x-request-id']}").json()
        assert record["tokens"]["transferred"] == 96

        ranks = ranks_of(workers[0].pid) + ranks_of(follower.pid)
        assert len(ranks) == 3
        ranks[-1].kill()
        assert (workers[0].popen.wait(30), follower.popen.wait(30)) == (1, 1)
        wait_for(lambda: all(map(has_ended, ranks)))
