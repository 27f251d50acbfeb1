"""A model's files change under `baton serve`."""

import json
import shutil

import psutil
import pytest

from support import models
from support.processes import serving, workers
from support.waiting import wait_for

CHAT = {"messages": [{"role": "user", "content": "Q"}], "max_tokens": 1}


def test_an_edited_template_comes_with_the_next_worker(tiny_model, tmp_path):
    def count_prompt_tokens():
        reply = http.post("/v1/chat/completions", json=CHAT).raise_for_status()
        return reply.json()["usage"]["prompt_tokens"]

    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    flags = "--engine=mock", "--prefill=0", "--chat-template", template
    with serving(tiny_model, *flags) as (_, http):
        template.write_text("{{ messages[0].content }}QQ")
        assert count_prompt_tokens() == 1
        (worker,) = workers(http)
        http.post(f"/admin/workers/{worker['id']}/drain").raise_for_status()
        assert count_prompt_tokens() == 3


@pytest.mark.slow
def test_a_reply_ends_with_an_error_when_its_worker_comes_back_with_other_weights(
    model_copy, tmp_path
):
    def greedy():
        reply = http.post("/v1/completions", json=body | {"max_tokens": 20}).raise_for_status()
        return reply.json()["choices"][0]["text"]

    other = models.copy(model_copy, tmp_path / "other")
    models.save_llama(other, max_position_embeddings=1 << 15, intermediate_size=64)
    models.save_llama(model_copy, max_position_embeddings=1 << 15)
    body = {"prompt": "the race", "temperature": 0, "ignore_eos": True}
    flags = "--prefill=1", "--decode=1", "--failover-timeout=20"
    with serving(model_copy, *flags) as (_, http):
        before = greedy()
        for name in "model.safetensors", "config.json":
            shutil.copyfile(other / name, model_copy / name)  # In place, as `cp` writes.
        assert greedy() == before
        (decode,) = (worker for worker in workers(http) if worker["role"] == "decode")
        long = body | {"max_tokens": 32_000, "stream": True}
        with http.stream("POST", "/v1/completions", json=long) as response:
            psutil.Process(decode["pid"]).kill()
            last = response.read().decode().split("data: ")[-1]
        assert "no other of version" in json.loads(last)["error"]["message"]
        health = wait_for(lambda: (got := http.get("/health")).is_success and got.json())
        assert (health["status"], len(health["versions"])) == ("degraded", 2)
        assert greedy() != before
