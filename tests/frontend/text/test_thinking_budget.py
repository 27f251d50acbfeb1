"""A thinking budget closes the reasoning, on any engine and any route."""

import asyncio

import pytest

from baton import LLM, SamplingParams
from baton.runtime.thinking import BudgetEnforcer, ThinkingBudget
from support.adapters import external_cluster
from support.fakes.scripted_model import HELLO, gist, model_with, scripted_cluster
from support.fakes.vllm import Vllm
from support.worker_pool import running_pool

REAL = {"engine": "builtin"}
OK = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "ok"}}}


def enforced(script, max_tokens, opener="<t>"):
    """The reply of a model that writes `script` in bytes, and goes on with it after forced ones."""
    budget = ThinkingBudget(max_tokens, opener, "</t>", b"</t>")

    def new_enforcer():
        return BudgetEnforcer(budget, lambda tokens: bytes(tokens).decode(errors="replace"))

    enforcer, reply, rest = new_enforcer(), [], list(script.encode())
    while rest:
        forced = enforcer.forced_token([0, *reply], start=1)
        assert new_enforcer().forced_token(reply) == forced  # As after a failover.
        reply.append(rest.pop(0) if forced is None else forced)
    return bytes(reply).decode()


@pytest.mark.parametrize(
    ("script", "max_tokens", "opener", "reply"),
    [
        ("<t>abcd", 5, "<t>", "<t>ab</t>cd"),
        ("\n<t>ab", 0, "<t>", "\n<t></t>ab"),
        ("abcd", 2, "", "ab</t>cd"),
        ("ab", 0, "", "</t>ab"),
        ("a🙂b", 2, "", "a🙂</t>b"),
        ("a</t>bcd", 6, "", "a</t>bcd"),
        ("a</t>bcd", 3, "", "a</t>bcd"),
        ("a<t>bcd", 5, "<t>", "a<t>bcd"),
        ("<tab", 1, "<t>", "<tab"),
    ],
)
def test_only_open_reasoning_is_closed(script, max_tokens, opener, reply):
    assert enforced(script, max_tokens, opener) == reply


def test_nothing_is_read_within_the_budget():
    enforcer = BudgetEnforcer(ThinkingBudget(3, "", "a", [1]), pytest.fail)
    assert enforcer.forced_token([5, 5]) is None


@pytest.mark.parametrize("has_marks", [False, True])
async def test_the_answer_follows_in_each_api_and_under_a_grammar(tiny_model, tmp_path, has_marks):
    async with scripted_cluster(tiny_model, tmp_path, "thinker", has_marks) as scripted:
        scripted.says(*"123" + "4" * 20)
        limited = {"thinking_token_budget": 3}
        reasoning, answer, _, finish_reason = gist(await scripted.chat(extra_body=limited))
        assert (reasoning, set(answer), finish_reason) == ("123", {"4"}, "stop")
        shaped = await scripted.chat(extra_body=limited, response_format=OK)
        assert gist(shaped) == ("123", '"ok"', [], "stop")
        free = await scripted.chat(extra_body={"thinking_token_budget": -1})
        assert gist(free)[:2] == ("123" + "4" * 20, "")

        thinking = {"type": "enabled", "budget_tokens": 3}
        message = await scripted.anthropic.messages.create(
            model="model", messages=HELLO, max_tokens=99, thinking=thinking
        )
        assert (message.content[0].thinking, message.content[1].text) == ("123", answer)


async def ask(http, **fields):
    body = {"messages": HELLO, "max_tokens": 24, "seed": 1, "thinking_token_budget": 5} | fields
    response = await http.post("/v1/chat/completions", json=body | {"ignore_eos": True})
    assert response.is_success, response.text
    return response.json()["choices"][0], response.json()["usage"]


async def test_failovers_inside_the_closing_tokens_change_nothing(tiny_model, tmp_path):
    model, positions = model_with(tiny_model, tmp_path, "thinker"), (4, 8, 12)
    async with running_pool(model, tmp_path, REAL, max_attempts=9) as pool:
        first = await pool.add()
        right, _ = await ask(pool.http, logprobs=True)
        assert right["message"]["content"]
        await first.kill()
        await asyncio.gather(*(pool.add(steps=4) for _ in range(len(positions) + 1)))
        asked = asyncio.create_task(ask(pool.http, logprobs=True, max_tokens=16))
        for position in positions:
            await (await pool.serving_at(position)).kill()
        tokens = (await asked)[0]["logprobs"]["content"]
    assert tokens == right["logprobs"]["content"][:16]
    assert "</think>" in "".join(each["token"] for each in tokens[5:])


async def test_wrong_and_right_proposals_change_nothing(tiny_model, tmp_path):
    async with scripted_cluster(tiny_model, tmp_path, "thinker", has_marks=True) as scripted:
        scripted.says(*"123456789")
        engine = scripted.decode.worker.engine

        async def propose_the_script(sequences, *_):
            starts = {each: len(each.tokens) - len(each.request.prompt) for each in sequences}
            return {each: scripted._script[start:] for each, start in starts.items()}

        engine._steps.speculator.propose = propose_the_script
        choice = await scripted.chat(extra_body={"thinking_token_budget": 4})
        assert gist(choice) == ("1234", "6789", [], "stop")
        assert (await scripted.pool.latest())["tokens"]["accepted"] >= 6


async def test_an_external_engine_is_resumed_after_the_closing_tokens(tiny_model, tmp_path):
    model = model_with(tiny_model, tmp_path, "thinker")
    async with running_pool(model, tmp_path / "own", REAL) as pool:
        await pool.add()
        right, usage = await ask(pool.http, temperature=0)
    async with (
        Vllm(model) as server,
        external_cluster("vllm", model, tmp_path, [server]) as cluster,
    ):
        choice, other_usage = await ask(cluster[0], temperature=0)
        assert (choice, other_usage["completion_tokens"]) == (right, usage["completion_tokens"])
        assert choice["message"]["content"]
        # A grammar cannot be resumed there, so the reply says that it is incomplete.
        choice, _ = await ask(cluster[0], temperature=0, response_format=OK)
        assert (choice["finish_reason"], choice["message"]["content"] or "") == ("length", "")


def test_a_raw_prompt_may_have_opened_the_reasoning(tiny_model, tmp_path):
    params = SamplingParams(temperature=0, thinking_token_budget=0, ignore_eos=True)
    with LLM(model_with(tiny_model, tmp_path, "thinker"), engine="mock") as llm:
        opened, closed = llm.generate(["a<think>", "<think>a</think>"], params)
    assert opened.outputs[0].text.startswith("</think>")
    assert "</think>" not in closed.outputs[0].text
