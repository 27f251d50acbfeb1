"""Tools and reasoning through the official client. Each chat is made plain and streamed."""

import asyncio
import json

import jsonschema
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from support.fakes.scripted_model import (
    HELLO,
    TEMPLATES,
    TOOLS,
    WEATHER,
    gist,
    hermes,
    scripted_cluster,
)

MARKS = pytest.mark.parametrize("has_marks", [False, True], ids=["text marks", "special marks"])
OSLO = '{"city": "Oslo"}'
ONE_OR_TWO = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 2]}}}
SCRIPTS = {
    "hermes": f"{hermes('weather', {'city': 'Oslo'})}\n{hermes('time', {})}",
    "llama": f'<|python_tag|>{{"name": "weather", "parameters": {OSLO}}}; {{"name": "time"}}',
    "mistral": f'[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO}}}, {{"name": "time"}}]',
    "mistral named": f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]time[ARGS]{{}}",
}
SCRIPTS["plain"] = SCRIPTS["hermes"]


@MARKS
@pytest.mark.parametrize("template", SCRIPTS)
async def test_each_format_is_parsed_and_can_be_forced(tiny_model, tmp_path, template, has_marks):
    async with scripted_cluster(tiny_model, tmp_path, template, has_marks) as scripted:
        scripted.says(SCRIPTS[template])
        choice = await scripted.chat(tools=TOOLS)
        assert gist(choice) == ("", "", [("weather", OSLO), ("time", "{}")], "tool_calls")
        assert "Tells the weather." in scripted.prompts[-1]
        deltas = [d for chunk in scripted.chunks for d in chunk.choices[0].delta.tool_calls or ()]
        assert [d.index for d in deltas] == sorted(d.index for d in deltas)
        firsts = [deltas[0], next(d for d in deltas if d.index == 1)]
        assert [d for d in deltas if d.id] == [d for d in deltas if d.function.name] == firsts
        assert firsts[0].id != firsts[1].id

        choice = await scripted.chat(tools=TOOLS, parallel_tool_calls=False)
        assert gist(choice) == ("", "", [("weather", OSLO)], "tool_calls")

        scripted.says("I would rather talk about the race")
        assert gist(await scripted.chat(tools=TOOLS))[1:] == (
            "I would rather talk about the race",
            [],
            "stop",
        )
        choice = await scripted.chat(tools=TOOLS, tool_choice="required")
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        named = {"type": "function", "function": {"name": "weather"}}
        (call,) = (await scripted.chat(tools=TOOLS, tool_choice=named)).message.tool_calls
        assert call.function.name == "weather"
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])

        history = [
            *HELLO,
            choice.message,
            {"role": "tool", "tool_call_id": call.id, "content": "Rain"},
        ]
        await scripted.chat(tools=TOOLS, messages=history)
        assert "Rain" in scripted.prompts[-1]
        assert scripted.prompts[-1].count(choice.message.tool_calls[0].function.name) >= 2


async def test_with_tool_choice_none_or_no_tools_a_call_is_plain_content(tiny_model, tmp_path):
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as scripted:
        scripted.says(text := hermes("time", {}))
        for fields in {"tools": TOOLS, "tool_choice": "none"}, {"tools": []}, {}:
            assert gist(await scripted.chat(**fields)) == ("", text, [], "stop")
            assert "weather" not in scripted.prompts[-1]


@MARKS
@pytest.mark.parametrize("template", ["hermes", "llama", "mistral"])
async def test_a_strict_tool_may_be_left_alone_but_not_called_wrongly(
    tiny_model, tmp_path, template, has_marks
):
    strict = [{"type": "function", "function": WEATHER | {"strict": True}}]
    async with scripted_cluster(tiny_model, tmp_path, template, has_marks) as scripted:
        scripted.says("No need <to> call")
        assert gist(await scripted.chat(tools=strict)) == ("", "No need <to> call", [], "stop")
        scripted.says(SCRIPTS[template].replace("Oslo", "Rome"))
        calls = (await scripted.chat(tools=strict)).message.tool_calls
        assert calls
        for call in calls:
            jsonschema.validate(json.loads(call.function.arguments), WEATHER["parameters"])


@MARKS
async def test_a_forced_llama_call_may_have_its_tag_or_not(tiny_model, tmp_path, has_marks):
    async with scripted_cluster(tiny_model, tmp_path, "llama", has_marks) as scripted:
        for tag in "", "<|python_tag|>":
            scripted.says(f'{tag}{{"name": "weather", "parameters": {OSLO}}}')
            choice = await scripted.chat(tools=TOOLS, tool_choice="required")
            assert gist(choice) == ("", "", [("weather", OSLO)], "tool_calls")


@pytest.mark.parametrize("demand", [{"required": ["city"]}, {"minProperties": 1}])
async def test_a_forced_call_may_need_properties_that_are_not_listed(tiny_model, tmp_path, demand):
    function = {"name": "f", "parameters": {"properties": {}} | demand}
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as scripted:
        scripted.says(hermes("f", {"city": "Oslo"}))
        tools = [{"type": "function", "function": function}]
        assert gist(await scripted.chat(tools=tools, tool_choice="required"))[2] == [("f", OSLO)]


async def test_stop_strings_leave_forced_calls_and_json_whole(tiny_model, tmp_path):
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as scripted:
        scripted.says(hermes("time", {}))
        choice = await scripted.chat(tools=TOOLS, tool_choice="required", stop=["\n"])
        assert gist(choice) == ("", "", [("time", "{}")], "tool_calls")
        scripted.says(OSLO)
        assert (
            gist(await scripted.chat(response_format={"type": "json_object"}, stop=":"))[1] == OSLO
        )
        assert (
            gist(await scripted.chat(extra_body={"guided_regex": ".*"}, stop=":"))[1] == '{"city"'
        )


async def test_a_limit_inside_a_call_ends_with_length(tiny_model, tmp_path):
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as scripted:
        scripted.says(hermes("weather", {"city": "x" * 100}))
        choice = await scripted.chat(tools=TOOLS, max_tokens=80)
        assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments[-2:]) == (
            "length",
            "xx",
        )


async def test_past_calls_are_rendered_as_transformers_renders_them(tiny_model, tmp_path):
    def history(arguments):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return [
            *HELLO,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
        ]

    oracle = AutoTokenizer.from_pretrained(tiny_model)
    options = {"chat_template": TEMPLATES["hermes"], "tokenize": False}
    async with scripted_cluster(tiny_model, tmp_path, "hermes") as scripted:
        sent = history('{"é":[1,2]}')
        sent[1]["content"] = None
        await scripted.chat(messages=sent, tools=TOOLS)
        right = oracle.apply_chat_template(
            history({"é": [1, 2]}), TOOLS, add_generation_prompt=True, **options
        )
        assert scripted.prompts[-1] == right

        begun = [*HELLO, {"role": "assistant", "content": "the baton "}]
        await scripted.chat(messages=begun, extra_body={"continue_final_message": True})
        assert scripted.prompts[-1] == oracle.apply_chat_template(
            begun, continue_final_message=True, **options
        )


@MARKS
async def test_the_parser_starts_where_the_rendered_prompt_leaves_off(
    tiny_model, tmp_path, has_marks
):
    async with scripted_cluster(tiny_model, tmp_path / "a", "thinker", has_marks) as scripted:
        scripted.says("hm\n</think>\n\nYes")
        assert gist(await scripted.chat()) == ("hm", "Yes", [], "stop")
    async with scripted_cluster(tiny_model, tmp_path / "b", "hermes", has_marks) as scripted:
        scripted.says(f"<think>\nwhich?\n</think>\n\n{hermes('time', {})}")
        assert gist(await scripted.chat(tools=TOOLS)) == (
            "which?",
            "",
            [("time", "{}")],
            "tool_calls",
        )
        scripted.says("Yes")
        off = {"chat_template_kwargs": {"enable_thinking": False}}
        for fields in {"extra_body": off}, {"reasoning_effort": "none"}:
            assert gist(await scripted.chat(**fields)) == ("", "Yes", [], "stop")
            assert scripted.prompts[-1].endswith("</think>\n\n")


@MARKS
@pytest.mark.parametrize(("template", "opening"), [("thinker", ""), ("hermes", "<think>")])
async def test_a_schema_constrains_the_answer_and_leaves_the_reasoning_free(
    tiny_model, tmp_path, template, opening, has_marks
):
    async with scripted_cluster(tiny_model, tmp_path, template, has_marks) as scripted:
        scripted.says(f"{opening}not {{JSON}} at all</think>", "three")
        reasoning, content, _, ending = gist(await scripted.chat(response_format=ONE_OR_TWO))
        assert (reasoning, content in ("1", "2"), ending) == ("not {JSON} at all", True, "stop")


async def test_the_sdk_parses_answers_and_calls_into_models(tiny_model, tmp_path):
    class Verdict(pydantic.BaseModel):
        is_fast: bool

    async with scripted_cluster(tiny_model, tmp_path, "plain") as scripted:
        chats, fields = scripted.openai.chat.completions, {"model": "model", "messages": HELLO}
        assert isinstance(
            (await chats.parse(**fields, response_format=Verdict)).choices[0].message.parsed,
            Verdict,
        )
        scripted.says(hermes("Verdict", {"is_fast": True}))
        async with chats.stream(**fields, tools=[openai.pydantic_function_tool(Verdict)]) as stream:
            (call,) = (await stream.get_final_completion()).choices[0].message.tool_calls
        assert call.function.parsed_arguments == Verdict(is_fast=True)


@pytest.mark.parametrize("position", [5, 30, 60])
async def test_a_failover_within_reasoning_or_a_forced_call_changes_nothing(
    tiny_model, tmp_path, position
):
    async with scripted_cluster(tiny_model, tmp_path, "thinker") as scripted:
        scripted.says("let me see</think>", "no")
        fields = {
            "model": "model",
            "messages": HELLO,
            "tools": TOOLS[:1],
            "tool_choice": "required",
            "parallel_tool_calls": False,
        }
        right = await scripted.openai.chat.completions.create(**fields)
        await scripted.pool.at_rest()
        scripted.decode.allow_steps(position)
        asked = asyncio.create_task(scripted.openai.chat.completions.create(**fields))
        await scripted.pool.latest(
            lambda r: r["outcome"] == "running" and r["tokens"]["generated"] == position
        )
        scripted.attach((await scripted.pool.add()).worker)
        await scripted.decode.kill()
        assert gist((await asked).choices[0]) == gist(right.choices[0])
        assert right.choices[0].finish_reason == "tool_calls"
