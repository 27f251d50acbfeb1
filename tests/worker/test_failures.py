"""Real worker processes, killed and frozen in the middle of a borrow."""

import asyncio
import signal
from contextlib import ExitStack

import psutil
import pytest

from baton.runtime.errors import Unavailable
from baton.runtime.settings.router import RouterSettings
from baton.runtime.telemetry import tracing
from support.aftermath import clean_afterwards, text_of, undisturbed_texts
from support.engines import (
    TRANSPORTS,
    ask,
    at_rest,
    complete,
    generate,
    random_prompt,
    request,
    running_cluster,
    running_worker,
    undisturbed,
    workers_in_state,
)
from support.gates import GatedTransport
from support.processes import started
from support.waiting import until, wait_for

pytestmark = [
    pytest.mark.parametrize("transport", TRANSPORTS),
    pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"]),
]

JOB = request(random_prompt(200))
STAGES = ["before", "queued", "first read", "confirming", "computing", "later read"]


def worker_process(role, model, folder, transport, *flags):
    flags = "--engine", "mock", "--kv-transport", transport, "--discovery-dir", folder, *flags
    return started(f"{role}-worker", "--model", model, *flags)


def strike(process, blow):
    process.popen.send_signal(blow)
    if blow == signal.SIGKILL:
        process.popen.wait()
    else:
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.slow
async def test_the_sender_at_each_stage(tiny_model, tmp_path, transport, blow, caplog, monkeypatch):
    async def lose(lender, card, stage, decode):
        gate = GatedTransport.install(decode)
        when = {"first read": ("before_read", 1), "confirming": ("after_read", 1)}
        when["later read"] = "before_read", 2
        if stage in when:
            hook, number = when[stage]
            setattr(gate, hook, lambda: gate.reads == number and strike(lender, blow))
        if stage == "before":
            strike(lender, blow)
        others = [request(random_prompt(1000, seed=1))] * (stage == "queued")
        answers = asyncio.gather(*(ask(decode.card, job, card) for job in [*others, JOB]))
        if stage in ("queued", "computing"):
            await until(lambda: decode.engine.cached_hashes())
            strike(lender, blow)
        answer = (await answers)[-1]
        # A read of a frozen peer may hold its blocks until that peer dies or thaws.
        lender.popen.send_signal(signal.SIGKILL if stage == "first read" else signal.SIGCONT)
        await at_rest(decode)
        return answer

    async def run(lender, card, stage):
        async with running_worker(tiny_model, "decode", tmp_path, kv_transport=transport) as decode:
            await all_started.wait()
            return await lose(lender, card, stage, decode)

    # The handler outlives the test, so its filter must not.
    only_the_jobs = [lambda _: tracing.current().request_id == JOB.id]
    monkeypatch.setattr(caplog.handler, "filters", only_the_jobs)
    flags = "--mock-speedup", 0.03, "--max-num-batched-tokens", 32, "--max-num-seqs", 1
    with ExitStack() as stack:
        lenders = [
            stack.enter_context(worker_process("prefill", tiny_model, tmp_path, transport, *flags))
            for _ in STAGES
        ]
        cards, all_started = [p.card(tmp_path) for p in lenders], asyncio.Barrier(len(STAGES))
        answers = await asyncio.gather(*map(run, lenders, cards, STAGES))

    right = await undisturbed(tiny_model, JOB)
    for stage, answer in zip(STAGES, answers, strict=True):
        assert (stage, answer.tokens, bool(answer.prompt.fallback)) == (stage, right, True)
        kept_some = stage in ("computing", "later read")
        assert stage == "queued" or (answer.prompt.transferred_tokens > 0) == kept_some
    assert caplog.text.count("the request falls back") == len(STAGES)


async def test_a_fallback_is_counted_and_the_sender_leaves_routing(
    tiny_model, tmp_path, transport, blow
):
    decode = "decode", {"kv_transport": transport}
    always = RouterSettings(disaggregation="always")
    (right,) = await undisturbed_texts(tiny_model, [JOB.prompt])
    async with running_cluster(tiny_model, tmp_path, decode, router=always) as (http, decode):
        with worker_process("prefill", tiny_model, tmp_path, transport) as lender:
            await workers_in_state(http, "ready", 2)
            async with clean_afterwards(http, decode):
                GatedTransport.install(decode).before_read = lambda: strike(lender, blow)
                reply, record = await complete(http, JOB.prompt)
                assert (bool(record["fallback"]), text_of(reply)) == (True, right)
                metrics = (await http.get("/metrics")).text
                assert f'baton_prefill_fallbacks_total{{model="{tiny_model}"}} 1.0' in metrics
                await workers_in_state(http, "ready", 1)
                _, record = await complete(http, random_prompt(100, seed=2))
                assert (record["fallback"], record["prefill_worker"]) == (None, None)
                if blow == signal.SIGSTOP:
                    lender.popen.send_signal(signal.SIGCONT)
                    await workers_in_state(http, "ready", 2)
            lender.popen.kill()  # A drain would wait for the frontend, whose loop we would block.


async def test_the_borrower_while_blocks_are_held_for_it(tiny_model, tmp_path, transport, blow):
    settings = {"kv_transport": transport, "mock_speedup": 0.1, "max_num_batched_tokens": 16}
    with worker_process("decode", tiny_model, tmp_path, transport) as borrower:
        card = borrower.card(tmp_path)
        async with (
            running_worker(tiny_model, "prefill", tmp_path, **settings) as prefill,
            clean_afterwards(None, prefill),
        ):
            asked = asyncio.create_task(ask(card, request(random_prompt(900)), prefill.card))
            await until(lambda: prefill.engine.load().steps >= 3)
            assert prefill.engine.load().used_blocks == 56
            strike(borrower, blow)
            await asyncio.wait_for(at_rest(prefill), 15)
            with pytest.raises(Unavailable):
                await asked
            job = request(random_prompt(40), max_tokens=2)  # It finds the blocks that were held.
            answer = await generate(prefill.engine, job)
    assert (answer.tokens, answer.prompt.cached_tokens) == (await undisturbed(tiny_model, job), 32)
