"""Versions of a model under one name: each request is rendered for one, and stays on it."""

import asyncio
import json
import weakref
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from baton.engine.loading.loader import load_engine
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.discovery.file import FileDiscovery
from baton.runtime.settings.commands import RouterServiceSettings
from baton.runtime.settings.router import RouterSettings
from baton.wiring.router import serve_router
from support import models
from support.in_process import (
    complete,
    random_prompt,
    running_frontend,
    settings_for,
)
from support.models import edit_json
from support.rolling_update import ClientLoad, replace_workers
from support.waiting import until
from support.worker_pool import WorkerPool, alone, running_pool, stream

NAMED = {"served_model_name": ["m"]}
REAL = NAMED | {"engine": "builtin"}
ALWAYS = RouterSettings(disaggregation="always")
TEXT = "The Runner hands the baton to the next runner, and the race goes on. " * 3
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Q"}], "max_tokens": 1}
NEXT_TURN = [{"role": "assistant", "content": "A"}, {"role": "user", "content": "Q"}]


@pytest.fixture(scope="module")
def retrained(tiny_model, tmp_path_factory):
    """Other weights, with the same text files."""
    folder = models.copy(tiny_model, tmp_path_factory.mktemp("models") / "retrained")
    models.save_llama(folder, intermediate_size=64)
    return folder


@pytest.fixture(scope="module")
def stranger(tiny_model, tmp_path_factory):
    """Another family, with a shorter context, no template, and other ids for most tokens."""
    folder = models.copy(tiny_model, tmp_path_factory.mktemp("models") / "stranger")
    models.save_model(folder, "gpt2", max_position_embeddings=256)
    bpe = json.loads((folder / "tokenizer.json").read_text())["model"]
    last = models.VOCAB_SIZE + 2
    bpe["vocab"] = {token: id_ if id_ < 3 else last - id_ for token, id_ in bpe["vocab"].items()}
    edit_json(folder / "tokenizer.json", model=bpe, post_processor=None)
    edit_json(folder / "tokenizer_config.json", chat_template=...)
    return folder


async def versions(http):
    """The version of each worker."""
    workers = (await http.get("/admin/cluster")).json()["workers"]
    return {worker["id"]: worker["version"] for worker in workers}


async def chat(http, **fields):
    return (await http.post("/v1/chat/completions", json=CHAT | fields)).raise_for_status().json()


async def drain(pool, worker):
    (await pool.http.post(f"/admin/workers/{worker.id}/drain")).raise_for_status()


async def kill(pool, worker):
    """Kills a worker, and waits until the frontend has noticed."""
    await worker.kill()

    async def has_gone():
        workers = (await pool.http.get("/admin/cluster")).json()["workers"]
        return (worker.id, "ready") not in [(each["id"], each["state"]) for each in workers]

    await until(has_gone)


@pytest.mark.parametrize("has_model_path", [False, True])
async def test_a_chat_has_the_template_of_the_worker_that_serves_it(
    tiny_model, tmp_path, has_model_path
):
    own = {"model": str(tiny_model), **NAMED} if has_model_path else {}
    async with WorkerPool(tiny_model, tmp_path, NAMED) as pool:
        pool.http = await pool.enter_async_context(running_frontend(tmp_path, **own))
        old = await pool.add(chat_template="{{ messages[0].content }}QQ")
        new = await pool.add(chat_template="{{ messages[0].content }}QQQQQQ")
        lengths = {}

        async def both_have_served():
            reply = await chat(pool.http)
            worker = (await pool.latest())["decode_worker"]
            lengths.setdefault(worker, set()).add(reply["usage"]["prompt_tokens"])
            return len(lengths) == 2

        await until(both_have_served)
        assert lengths == {old.id: {3}, new.id: {7}}
        await kill(pool, old)
        assert (await chat(pool.http))["usage"]["prompt_tokens"] == 7


async def test_new_sampling_defaults_and_end_tokens_come_with_their_worker(model_copy, tmp_path):
    greedy = await alone(model_copy, tmp_path, TEXT, REAL, temperature=0)
    async with running_pool(model_copy, tmp_path, REAL) as pool:
        old = await pool.add()
        assert (await stream(pool.http, TEXT)).deltas != greedy.deltas
        edit_json(model_copy / "generation_config.json", temperature=0, eos_token_id=[*range(331)])
        await pool.add()
        await kill(pool, old)
        assert (await stream(pool.http, TEXT)).deltas == greedy.deltas
        assert (await stream(pool.http, TEXT, ignore_eos=False)).usage["completion_tokens"] == 1


@pytest.mark.parametrize("n", [1, 3])
async def test_a_reply_never_goes_on_with_other_weights(tiny_model, retrained, tmp_path, n):
    async with running_pool(tiny_model, tmp_path, REAL, failover_timeout=0.2) as pool:
        old = await pool.add(steps=5)
        asked = asyncio.create_task(stream(pool.http, TEXT, n=n))
        await pool.serving_at(1)
        new = await pool.add(model=retrained)
        await old.kill()
        streamed = await asked
        assert (streamed.finish_reason, new.num_computed) == (None, 0)
        assert "no other of version" in streamed.error


async def test_a_reply_waits_for_its_own_version_while_another_serves(
    tiny_model, retrained, tmp_path
):
    right = await alone(tiny_model, tmp_path, TEXT, REAL)
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        old = await pool.add(steps=5)
        asked = asyncio.create_task(stream(pool.http, TEXT))
        await pool.serving_at(5)
        other = await pool.add(model=retrained)
        await kill(pool, old)
        await pool.add()
        assert ((await asked).answer, other.num_computed) == (right.answer, 0)


@pytest.mark.parametrize("num_old", [1, 2])
async def test_the_last_workers_of_a_version_finish_its_replies_as_they_drain(
    tiny_model, retrained, tmp_path, monkeypatch, num_old
):
    right = await alone(tiny_model, tmp_path, TEXT, REAL)
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        olds = [await pool.add(steps=5) for _ in range(num_old)]
        asked = asyncio.create_task(stream(pool.http, TEXT))
        first = await pool.serving_at(5)
        new, planned = await pool.add(model=retrained), asyncio.Event()

        async def hash_slowly(*_):  # The second drains while the move to it is being planned.
            await planned.wait()
            return []

        monkeypatch.setattr("baton.frontend.dispatch.choice.hash_prompt", hash_slowly)
        for old in sorted(olds, key=lambda each: each is not first):
            await drain(pool, old)
        planned.set()
        first.allow_steps(None)
        assert ((await asked).answer, new.num_computed) == (right.answer, 0)
        await asyncio.gather(*(old.task for old in olds))


@pytest.mark.parametrize("fields", [{}, {"n": 3}, {"echo": True, "logprobs": 1}], ids=str)
async def test_a_request_with_no_output_yet_is_rendered_again_for_another_version(
    tiny_model, stranger, tmp_path, fields
):
    async with running_pool(stranger, tmp_path / "alone", REAL) as pool:
        await pool.add()
        right, _ = await complete(pool.http, TEXT, **fields)
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        old = await pool.add(steps=0)
        asked = asyncio.create_task(complete(pool.http, TEXT, **fields))
        await pool.latest(lambda record: record["attempts"])
        await pool.add(model=stranger)
        await old.kill()
        reply, record = await asked
    for key in "choices", "system_fingerprint", "usage":
        assert reply[key] == right[key]
    assert (record["outcome"], record["version"]) == ("length", right["system_fingerprint"])


async def test_a_choice_that_has_begun_follows_the_others_to_another_version(
    tiny_model, stranger, tmp_path, monkeypatch
):
    async with running_pool(stranger, tmp_path / "alone", REAL) as pool:
        await pool.add()
        right, _ = await complete(pool.http, TEXT, n=2)
    named, has_drained = [], asyncio.Event()

    async def hash_slowly(*_):  # The worker drains between the two choices' starts.
        named.append(1)
        if len(named) > 1:
            await has_drained.wait()
        return []

    monkeypatch.setattr("baton.frontend.dispatch.choice.hash_prompt", hash_slowly)
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        old = await pool.add(steps=0)
        asked = asyncio.create_task(complete(pool.http, TEXT, n=2))
        await until(lambda: len(named) == 2)
        new = await pool.add(model=stranger)
        await drain(pool, old)
        has_drained.set()
        await until(lambda: new.num_computed)
        old.allow_steps(None)
        reply, _ = await asked
    assert reply["choices"] == right["choices"]


@pytest.mark.parametrize("is_standalone", [False, True])
async def test_prefill_and_kv_transfer_stay_within_a_version(tiny_model, tmp_path, is_standalone):
    """These differ only in their templates, so that their blocks would fit each other."""
    async with AsyncExitStack() as stack:
        routing = {"router": ALWAYS}
        if is_standalone:
            router = serve_router(RouterServiceSettings(discovery_dir=tmp_path, **routing))
            routing = {"router_endpoint": await stack.enter_async_context(router)}
        pool = await stack.enter_async_context(running_pool(tiny_model, tmp_path, NAMED, **routing))
        for template in "{{ 'a' }}", "{{ 'b' }}":
            for role in "prefill", "decode":
                await pool.add(role, chat_template=template)
        known, prefilled, seeds = await versions(pool.http), set(), iter(range(10_000))

        async def both_have_prefilled():
            reply, record = await complete(pool.http, random_prompt(70, next(seeds) // 2))
            roles = "decode", "prefill", "prefix_holder"
            used = {
                known[plan[role]] for plan in record["candidates"] for role in roles if plan[role]
            }
            assert used == {reply["system_fingerprint"]}
            prefilled.update(used if record["prefill_worker"] else ())
            return len(prefilled) == 2

        await until(both_have_prefilled)


async def test_idle_versions_share_requests_as_they_share_workers(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        few = await pool.add(chat_template="{{ 'a' }}")
        await pool.add()
        await pool.add()
        served_by = [(await complete(pool.http, TEXT))[1]["decode_worker"] for _ in range(12)]
        assert served_by.count(few.id) == 4


async def test_a_preview_names_the_version_that_the_next_request_gets(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        await pool.add()
        await pool.add(chat_template="{{ messages }}")
        for _ in range(3):
            plan = (await pool.http.post("/admin/route", json=CHAT)).json()
            assert (await chat(pool.http))["system_fingerprint"] == plan["version"]


async def test_each_chat_stays_on_the_version_that_has_its_cache(tiny_model, retrained, tmp_path):
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        await pool.add()
        await pool.add(model=retrained)
        served_by = []
        for opening in "AB":
            messages, replies = [{"role": "user", "content": opening + TEXT}], []
            for _ in range(3):
                replies.append(await chat(pool.http, messages=messages))
                messages += NEXT_TURN
            assert all(r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies[1:])
            served_by += {reply["system_fingerprint"] for reply in replies}
        assert sorted(served_by) == sorted((await versions(pool.http)).values())


async def test_a_chat_leaves_a_version_that_is_far_busier_than_another(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        busy = await pool.add(served_model_name=["m", "busy"])
        idle = await pool.add(chat_template="{{ messages }}")
        ids = await versions(pool.http)
        assert (await chat(pool.http))["system_fingerprint"] == ids[busy.id]

        async def next_turn_goes_to():
            body = CHAT | {"messages": CHAT["messages"] + NEXT_TURN}
            return (await pool.http.post("/admin/route", json=body)).json()["version"]

        assert await next_turn_goes_to() == ids[busy.id]
        busy.allow_steps(0)
        asked = asyncio.create_task(stream(pool.http, TEXT, model="busy", n=8))
        await pool.latest(lambda record: record["id"].endswith("+7") and record["decode_worker"])
        assert await next_turn_goes_to() == ids[idle.id]
        busy.allow_steps(None)
        await asked


async def test_a_request_goes_to_the_version_that_can_take_it(tiny_model, stranger, tmp_path):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        await pool.add(model=stranger)
        able = await pool.add()
        version = (await versions(pool.http))[able.id]
        for _ in range(10):
            assert (await chat(pool.http))["system_fingerprint"] == version
            assert (await complete(pool.http, "Q" * 300))[0]["system_fingerprint"] == version
            assert "takes 1024" in (await stream(pool.http, "Q" * 1100)).error


async def test_token_ids_keep_the_meaning_that_tokenize_gives_them(tiny_model, stranger, tmp_path):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        old = await pool.add()
        await pool.add(model=stranger)
        for _ in range(10):
            ids = (await pool.http.post("/tokenize", json={"prompt": TEXT})).json()["tokens"]
            assert ids == Tokenizer.from_file(f"{tiny_model}/tokenizer.json").encode(TEXT).ids
            assert (await complete(pool.http, ids))[1]["decode_worker"] == old.id
            _, record = await complete(pool.http, TEXT, logit_bias={str(ids[1]): 5})
            assert record["decode_worker"] == old.id


async def test_a_version_that_is_full_leaves_requests_to_another(tiny_model, tmp_path):
    no_queue = RouterSettings(max_queued=0, admission="patient")
    async with running_pool(tiny_model, tmp_path, NAMED, router=no_queue) as pool:
        full = await pool.add(steps=0, max_num_seqs=1)
        full.allow_steps(1)
        asked = asyncio.create_task(stream(pool.http, TEXT))
        await pool.serving_at(1)
        free = await pool.add(chat_template="{{ 'a' }}")
        for _ in range(15):
            assert (await complete(pool.http, TEXT))[1]["decode_worker"] == free.id
        full.allow_steps(None)
        await asked


async def test_a_second_name_stands_for_the_version_that_was_given_it(tiny_model, tmp_path):
    async with running_pool(tiny_model, tmp_path) as pool:
        workers = {
            name: await pool.add(served_model_name=["m", name], chat_template=f"{{{{ '{name}' }}}}")
            for name in ("v1", "v2")
        }
        for name in ["v1", "v2"] * 5:
            _, record = await complete(pool.http, TEXT, model=name)
            assert record["decode_worker"] == workers[name].id


async def test_versions_are_listed_and_a_prefill_pool_of_another_is_missing(
    tiny_model, retrained, tmp_path
):
    async with running_pool(tiny_model, tmp_path, REAL) as pool:
        prefill, decode = await pool.add("prefill"), await pool.add(model=retrained)
        known, health = await versions(pool.http), (await pool.http.get("/health")).json()
        assert (health["status"], health["missing"]) == ("degraded", ["prefill"])
        assert health["versions"] == [
            {
                "model": "m",
                "version": known[each.id],
                "weights": each.engine.card.fingerprint.weights,
                "workers": 1,
                "ready": each is decode,
            }
            for each in (prefill, decode)
        ]
        assert (await pool.http.get("/v1/models/m")).json()["versions"] == [known[decode.id]]
        for path, body in ("messages", CHAT), ("responses", {"model": "m", "input": "Q"}):
            for streams in False, True:
                reply = await pool.http.post(f"/v1/{path}", json=body | {"stream": streams})
                assert reply.headers["x-baton-version"] == known[decode.id]
        await pool.add("prefill", model=retrained)
        assert (await pool.http.get("/health")).json()["status"] == "healthy"


def test_a_version_is_what_decides_a_reply_and_not_how_it_is_served(
    tiny_model, model_copy, retrained
):
    def version(folder=tiny_model, **changes):
        card = load_engine(settings_for(folder, **REAL | changes), lambda _: None).engine.card
        return card.version(card.text)

    alike = version(model_copy), version(max_model_len=64, block_size=32, served_model_name=["x"])
    assert {*alike} == {version()}
    others = [{"engine": "mock"}, {"quantization": "int8"}, {"chat_template": "{{ 1 }}"}, {}]
    assert len({version(retrained), *(version(**changes) for changes in others)}) == 5


async def test_a_card_with_no_digest_of_its_text_files_has_the_same_version(
    tiny_model, tmp_path, monkeypatch
):
    async with running_pool(tiny_model, tmp_path, NAMED) as pool:
        await pool.add()
        register = FileDiscovery.register
        monkeypatch.setattr(
            FileDiscovery,
            "register",
            lambda self, card: register(self, replace(card, model=replace(card.model, text=""))),
        )
        await pool.add()
        await pool.add(chat_template="{{ 'a' }}")
        first, second, third = (await versions(pool.http)).values()
        assert first == second != third


async def test_a_version_that_has_gone_is_freed(tiny_model, tmp_path, monkeypatch):
    codecs, make = [], ModelTokenizer.__init__
    monkeypatch.setattr(
        ModelTokenizer,
        "__init__",
        lambda self, *given: codecs.append(weakref.ref(self)) or make(self, *given),
    )
    async with running_pool(tiny_model, tmp_path, NAMED, failover_timeout=0.1) as pool:
        old = await pool.add(steps=5)
        asked = asyncio.create_task(stream(pool.http, TEXT))
        await pool.serving_at(5)
        await pool.add(chat_template="{{ 'a' }}")
        await old.kill()
        assert (await asked).error
        await until(lambda: [bool(codec()) for codec in codecs] == [False, True])


async def test_replacing_workers_under_load_gives_no_error_and_no_mixed_reply(
    tiny_model, retrained, stranger, tmp_path
):
    prompts = [TEXT[: 20 + 25 * n] for n in range(4)]
    folders, fields = [tiny_model, retrained, stranger], {"max_tokens": 30, "temperature": 0}
    right = []
    for folder in folders:
        async with running_pool(folder, tmp_path / "alone", REAL) as pool:
            await pool.add()
            right.append(
                {p: "".join((await stream(pool.http, p, **fields)).deltas) for p in prompts}
            )
    assert all(len({texts[prompt] for texts in right}) == 3 for prompt in prompts)

    async def start(folder, role):
        return (await pool.add(role, model=folder)).id

    async with running_pool(tiny_model, tmp_path, REAL, router=ALWAYS) as pool:
        load = ClientLoad(pool.http, prompts, **fields)
        in_turn = await replace_workers(pool.http, load, folders, start)
    assert load.errors == []
    for version, prompt, text in load.replies:
        assert text == right[in_turn.index(version)][prompt]
