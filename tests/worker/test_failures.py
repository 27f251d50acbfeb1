"""Real worker processes, killed and frozen in the middle of a KV transfer."""

import asyncio
import signal
from contextlib import ExitStack

import psutil
import pytest

from baton.runtime.errors import Unavailable
from baton.runtime.settings.router import RouterSettings
from baton.runtime.telemetry import tracing
from support.fakes.gated_transport import GatedTransport
from support.fault_checks import assert_no_leaks, text_of, undisturbed_texts
from support.in_process import (
    TRANSPORTS,
    at_rest,
    complete,
    generate,
    random_prompt,
    request,
    running_cluster,
    running_worker,
    send_request,
    undisturbed,
    workers_in_state,
)
from support.processes import started
from support.waiting import until, wait_for

pytestmark = [
    pytest.mark.parametrize("transport", TRANSPORTS),
    pytest.mark.parametrize(
        "signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"]
    ),
]

REQUEST = request(random_prompt(200))
STAGES = ["before", "queued", "first read", "confirming", "computing", "later read"]


def worker_process(role, model, folder, transport, *flags):
    flags = "--engine", "mock", "--kv-transport", transport, "--discovery-dir", folder, *flags
    return started(f"{role}-worker", "--model", model, *flags)


def kill_or_freeze(process, signal_number):
    process.popen.send_signal(signal_number)
    if signal_number == signal.SIGKILL:
        process.popen.wait()
    else:
        wait_for(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)


@pytest.mark.slow
async def test_a_sender_lost_at_any_stage_costs_only_a_recompute(
    tiny_model, tmp_path, transport, signal_number, caplog, monkeypatch
):
    async def lose(sender, card, stage, decode):
        gate = GatedTransport.install(decode)
        when = {"first read": ("before_read", 1), "confirming": ("after_read", 1)}
        when["later read"] = "before_read", 2
        if stage in when:
            hook, number = when[stage]
            setattr(
                gate, hook, lambda: gate.reads == number and kill_or_freeze(sender, signal_number)
            )
        if stage == "before":
            kill_or_freeze(sender, signal_number)
        others = [request(random_prompt(1000, seed=1))] * (stage == "queued")
        answers = asyncio.gather(
            *(send_request(decode.card, sent, card) for sent in [*others, REQUEST])
        )
        if stage in ("queued", "computing"):
            await until(lambda: decode.engine.cached_hashes())
            kill_or_freeze(sender, signal_number)
        answer = (await answers)[-1]
        # A read of a frozen peer may hold its blocks until that peer dies or thaws.
        sender.popen.send_signal(signal.SIGKILL if stage == "first read" else signal.SIGCONT)
        await at_rest(decode)
        return answer

    async def run(sender, card, stage):
        async with running_worker(tiny_model, "decode", tmp_path, kv_transport=transport) as decode:
            await all_started.wait()
            return await lose(sender, card, stage, decode)

    # The handler outlives the test, so its filter must not.
    only_this_request = [lambda _: tracing.current().request_id == REQUEST.id]
    monkeypatch.setattr(caplog.handler, "filters", only_this_request)
    flags = "--mock-speedup", 0.03, "--max-num-batched-tokens", 32, "--max-num-seqs", 1
    with ExitStack() as stack:
        senders = [
            stack.enter_context(worker_process("prefill", tiny_model, tmp_path, transport, *flags))
            for _ in STAGES
        ]
        cards, all_started = [p.card(tmp_path) for p in senders], asyncio.Barrier(len(STAGES))
        answers = await asyncio.gather(*map(run, senders, cards, STAGES))

    expected_tokens = await undisturbed(tiny_model, REQUEST)
    for stage, answer in zip(STAGES, answers, strict=True):
        assert (stage, answer.tokens, bool(answer.prompt.fallback)) == (
            stage,
            expected_tokens,
            True,
        )
        kept_some = stage in ("computing", "later read")
        assert stage == "queued" or (answer.prompt.transferred_tokens > 0) == kept_some
    assert caplog.text.count("the request falls back") == len(STAGES)


async def test_a_fallback_is_counted_and_the_sender_leaves_routing(
    tiny_model, tmp_path, transport, signal_number
):
    decode = "decode", {"kv_transport": transport}
    always = RouterSettings(disaggregation="always")
    (expected_tokens,) = await undisturbed_texts(tiny_model, [REQUEST.prompt])
    async with running_cluster(tiny_model, tmp_path, decode, router=always) as (http, decode):
        with worker_process("prefill", tiny_model, tmp_path, transport) as sender:
            await workers_in_state(http, "ready", 2)
            async with assert_no_leaks(http, decode):
                GatedTransport.install(decode).before_read = lambda: kill_or_freeze(
                    sender, signal_number
                )
                reply, record = await complete(http, REQUEST.prompt)
                assert (bool(record["fallback"]), text_of(reply)) == (True, expected_tokens)
                metrics = (await http.get("/metrics")).text
                assert f'baton_prefill_fallbacks_total{{model="{tiny_model}"}} 1.0' in metrics
                await workers_in_state(http, "ready", 1)
                _, record = await complete(http, random_prompt(100, seed=2))
                assert (record["fallback"], record["prefill_worker"]) == (None, None)
                if signal_number == signal.SIGSTOP:
                    sender.popen.send_signal(signal.SIGCONT)
                    await workers_in_state(http, "ready", 2)
            sender.popen.kill()  # A drain would wait for the frontend, whose loop we would block.


async def test_a_lost_receiver_releases_the_blocks_pinned_for_it(
    tiny_model, tmp_path, transport, signal_number
):
    settings = {"kv_transport": transport, "mock_speedup": 0.1, "max_num_batched_tokens": 16}
    with worker_process("decode", tiny_model, tmp_path, transport) as receiver:
        card = receiver.card(tmp_path)
        async with (
            running_worker(tiny_model, "prefill", tmp_path, **settings) as prefill,
            assert_no_leaks(None, prefill),
        ):
            asked = asyncio.create_task(
                send_request(card, request(random_prompt(900)), prefill.card)
            )
            await until(lambda: prefill.engine.load().steps >= 3)
            assert prefill.engine.load().used_blocks == 56
            kill_or_freeze(receiver, signal_number)
            await asyncio.wait_for(at_rest(prefill), 15)
            with pytest.raises(Unavailable):
                await asked
            sent = request(random_prompt(40), max_tokens=2)  # It finds the blocks that were held.
            answer = await generate(prefill.engine, sent)
    assert (answer.tokens, answer.prompt.cached_tokens) == (await undisturbed(tiny_model, sent), 32)
