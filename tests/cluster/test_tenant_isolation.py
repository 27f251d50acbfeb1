"""Tenants share no cached blocks, and neither models nor messages can bring code."""

import ast
import re

import pytest

from baton.runtime.errors import ModelError
from baton.runtime.settings.router import RouterSettings
from support.deployment.dockerfile import ROOT
from support.in_process import (
    at_rest,
    complete,
    random_prompt,
    request,
    running_cluster,
    running_worker,
    send_request,
)
from support.models import edit_json
from support.waiting import until

PROMPT = random_prompt(100)
OURS, THEIRS, UNSALTED = (request(PROMPT, 2, salt) for salt in ("ours", "theirs", ""))


async def test_neither_the_router_nor_a_pool_matches_across_salts(tiny_model, tmp_path):
    async def expected(salt):
        plan = await http.post("/admin/route", json={"prompt": PROMPT, "cache_salt": salt})
        return max(candidate["cached_tokens"] for candidate in plan.json()["candidates"])

    async def knows_ours():
        return await expected("ours") == 96

    policy = RouterSettings(disaggregation="always")
    async with running_cluster(tiny_model, tmp_path, "decode", "prefill", router=policy) as up:
        http = up[0]
        await complete(http, PROMPT, cache_salt="ours")
        await until(knows_ours)
        assert await expected("theirs") == 0
        for fields, cached in ({"cache_salt": "theirs"}, 0), ({}, 0), ({"cache_salt": "ours"}, 96):
            _, record = await complete(http, PROMPT, **fields)
            assert record["tokens"]["cached"] == cached


async def test_a_peer_sends_nothing_across_salts(tiny_model, tmp_path):
    async with (
        running_worker(tiny_model, "decode", tmp_path) as holder,
        running_worker(tiny_model, "decode", tmp_path) as receiver,
    ):
        await send_request(holder.card, OURS)
        for salted, transferred in (THEIRS, 0), (UNSALTED, 0), (OURS, 96):
            answer = await send_request(receiver.card, salted, holder=holder.card)
            assert answer.prompt.transferred_tokens == transferred


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_tier_restores_nothing_across_salts(tiny_model, tmp_path, tier):
    where = {"disk_cache_dir": tmp_path / "kv"} if tier == "disk" else {"host_cache_size": "1MB"}
    small = {"kv_cache_tokens": 112, "mock_speedup": 1}  # Each request evicts the one before.
    async with running_worker(tiny_model, "decode", tmp_path, **where, **small) as worker:
        for salted, restored in (OURS, 0), (THEIRS, 0), (UNSALTED, 0), (OURS, 96):
            assert (await send_request(worker.card, salted)).prompt.restored_tokens == restored
            await at_rest(worker)


def test_the_source_has_no_way_to_load_code_from_data():
    banned = re.compile(
        r"(^|\.)(\w*pickle|marshal|shelve|dill|joblib|multiprocessing|trust_remote_code)(\.|$)"
        r"|^(eval|exec|torch\.(jit\.|hub\.)?load|yaml\.(unsafe_)?load)$"
    )
    files = [file for top in ROOT.glob("*/__init__.py") for file in top.parent.rglob("*.py")]
    files = [file for file in files if not file.is_relative_to(ROOT / "benchmarks")]
    assert len(files) > 100
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            match node:
                # A `pytorch_model.bin` is read for its tensors alone, and may be refused.
                case ast.ImportFrom(module="pickle", names=[ast.alias(name="UnpicklingError")]):
                    pass
                case ast.Call(func=func, keywords=keywords) if ast.unparse(func) == "torch.load":
                    assert "weights_only=True" in map(ast.unparse, keywords), file
                case ast.keyword(arg="trust_remote_code", value=ast.Constant(value=False)):
                    pass
                case ast.Call(func=ast.Attribute(attr="from_pretrained" | "from_config")):
                    assert "trust_remote_code=False" in map(ast.unparse, node.keywords), file
                case ast.alias(name=name) | ast.ImportFrom(module=name) | ast.keyword(arg=name):
                    assert not banned.search(name or ""), file
                case ast.Call(func=ast.Name() | ast.Attribute(value=ast.Name() | ast.Attribute())):
                    assert not banned.search(ast.unparse(node.func)), file


async def test_code_in_a_models_folder_is_never_run(model_copy, tmp_path):
    mark = tmp_path / "it ran"
    for name in "custom.py", "__init__.py":
        (model_copy / name).write_text(f"open({str(mark)!r}, 'w')")
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"], "custom.Own")
    for name in "config.json", "tokenizer_config.json":
        edit_json(model_copy / name, auto_map=classes)
    async with running_cluster(model_copy, tmp_path, ("decode", {"engine": "builtin"})) as up:
        await complete(up[0], "Hello")

    for file in model_copy.glob("*.safetensors"):
        file.unlink()
    (model_copy / "pytorch_model.bin").write_bytes(f"cbuiltins\nopen\n(V{mark}\nVw\ntR.".encode())
    with pytest.raises(ModelError, match="safetensors"):
        running_worker(model_copy, "decode", tmp_path, engine="builtin")
    assert not mark.exists()
