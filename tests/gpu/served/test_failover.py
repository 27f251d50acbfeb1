"""A worker that is killed in the middle of a reply, on a GPU or else on the native kernels."""

import json

import psutil
import pytest

from support.gpu.served import TRANSPORT, ServedModel, body, record_of
from support.processes import workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(500)]
NUM_TOKENS = 600


def kill_during_reply(model, http, prompt):
    """Returns the reply, or None if the worker had finished before it could be killed."""
    pids = {worker["id"]: worker["pid"] for worker in workers(http)}
    request = body(prompt, NUM_TOKENS, stream=True, temperature=1, seed=0)
    with http.stream("POST", "/v1/completions", json=request) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        events = [next(lines)]
        worker = psutil.Process(pids[record_of(http, response)["decode_worker"]])
        worker.suspend()
        is_early = record_of(http, response)["outcome"] == "running"
        (worker.kill if is_early else worker.resume)()
        events += lines
    choices = [choice for event in events for choice in json.loads(event[6:])["choices"]]
    return model.reply(prompt, choices, record_of(http, response)) if is_early else None


def test_the_reply_goes_on_at_another_worker_and_matches_transformers(tmp_path, measured):
    model = ServedModel(tmp_path, "llama")
    with model.serve("--decode=2") as http:
        attempts = (kill_during_reply(model, http, model.random_prompt(n)) for n in range(300, 320))
        reply = next(each for each in attempts if each and each.record["handovers"])
    (handover,) = reply.record["handovers"]
    assert (reply.record["outcome"], len(reply.tokens)) == ("length", NUM_TOKENS)
    assert (handover["cause"], reply.record["transport"]) == ("lost", TRANSPORT)
    assert handover["source"] != handover["target"]
    assert 0 < handover["at_token"] < NUM_TOKENS
    pause = f"the reply paused for {handover['pause_ms']:.0f} ms at token {handover['at_token']};"
    measured(f"{pause} {model.compare([reply])}")
