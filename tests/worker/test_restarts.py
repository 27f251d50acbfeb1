"""A peer that keeps coming back on one port."""

import gc
import threading

import psutil
import pytest

from baton.kvtransfer import tcp
from baton.runtime.rpc import client
from baton.runtime.settings.router import RouterSettings
from support.fault_checks import assert_no_leaks, text_of, undisturbed_texts
from support.in_process import (
    TRANSPORTS,
    complete,
    random_prompt,
    running_cluster,
    running_worker,
    workers_in_state,
)
from support.programs.servers import free_ports
from support.waiting import until

pytestmark = pytest.mark.slow

NUM_RESTARTS, NUM_TO_WARM_UP = 20, 4


def footprint():
    gc.collect()
    process = psutil.Process()
    return process.num_fds(), threading.active_count(), process.memory_info().rss >> 20


@pytest.mark.parametrize("transport", TRANSPORTS)
async def test_transfers_resume_each_time_and_nothing_piles_up(
    tiny_model, tmp_path, monkeypatch, transport
):
    # What is kept for a peer goes once it has been idle. That must not take a minute here.
    monkeypatch.setattr(client, "_IDLE_CHANNEL_S", 0)
    monkeypatch.setattr(tcp, "IDLE_PEER_S", 0.1)
    prompts = [random_prompt(100, seed) for seed in range(NUM_RESTARTS + 1)]
    texts, (port,) = await undisturbed_texts(tiny_model, prompts), free_ports(1)
    settings, always = {"kv_transport": transport}, RouterSettings(disaggregation="always")
    async with (
        running_cluster(tiny_model, tmp_path, ("decode", settings), router=always) as (
            http,
            decode,
        ),
        assert_no_leaks(http, decode),
    ):
        for number, (prompt, text) in enumerate(zip(prompts, texts, strict=True)):
            async with running_worker(tiny_model, "prefill", tmp_path, rpc_port=port, **settings):
                await workers_in_state(http, "ready", 2)
                reply, record = await complete(http, prompt)
                assert (text_of(reply), record["tokens"]["transferred"]) == (text, 96)
            await workers_in_state(http, "ready", 1)
            if number == NUM_TO_WARM_UP:
                num_fds, num_threads, memory_mib = footprint()

        # One more of anything for each restart would be 16.
        limits = num_fds + 4, num_threads + 4, memory_mib + 16
        await until(lambda: all(now <= most for now, most in zip(footprint(), limits, strict=True)))
