"""Real models take each other's place under one name, in real processes and under load."""

import asyncio
from contextlib import ExitStack

import pytest

from support.in_process import complete, running_cluster, running_frontend
from support.processes import started
from support.rolling_update import ClientLoad, replace_workers

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2",
)
STORY = (
    "The runner passed the baton at the bend, and the crowd rose to its feet. Nobody had expected "
    "the team from the harbour town to reach the final, least of all their coach. "
)
PROMPTS = ["My favourite city is", "The best way to learn", f"{STORY}Then", f"{STORY}Years later,"]
FIELDS = {"max_tokens": 16, "temperature": 0}
SMALL = {"kv_cache_tokens": 2048, "max_model_len": 512}


async def test_three_real_models_replace_each_other_with_no_error(tmp_path):
    right = []
    for model in MODELS:
        alone = "decode", {"engine": "builtin"} | SMALL
        async with running_cluster(model, tmp_path / "alone", alone) as (http, _):
            replies = [(await complete(http, prompt, **FIELDS))[0] for prompt in PROMPTS]
        right.append({p: r["choices"][0]["text"] for p, r in zip(PROMPTS, replies, strict=True)})
    assert all(len({texts[prompt] for texts in right}) == len(MODELS) for prompt in PROMPTS)

    async def start(model, role):
        flags = "--served-model-name=m", "--kv-cache-tokens=2048", "--kv-transport=tcp"
        command = f"{role}-worker", "--model", model, "--discovery-dir", tmp_path, *flags
        process = processes.enter_context(started(*command))
        return (await asyncio.to_thread(process.card, tmp_path)).id

    async with running_frontend(tmp_path, router={"disaggregation": "always"}) as http:
        with ExitStack() as processes:
            load = ClientLoad(http, PROMPTS, model="m", **FIELDS)
            versions = await replace_workers(http, load, MODELS, start, patience_s=300)
        records = (await http.get("/admin/requests?limit=1000")).json()["requests"]
    counts = [load.count_by_version()[version] for version in versions]
    moved = sum(bool(record["handovers"]) for record in records)
    print(f"replies by model: {counts}; errors: {len(load.errors)}; moved by a drain: {moved}")
    assert load.errors == []
    for version, prompt, text in load.replies:
        assert text == right[versions.index(version)][prompt]
