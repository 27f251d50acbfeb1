"""A live cluster whose mock model generates a given text, and chat templates with tool calls."""

import json
from contextlib import asynccontextmanager

import anthropic
import openai
from tokenizers import AddedToken, Tokenizer

from baton.runtime.settings.router import RouterSettings
from support import models
from support.worker_pool import running_pool

# Each template imitates a model family's, with the markers by which Baton detects that family.
_TURNS = (
    "{% if tools %}<|end|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_call_id }}"
    "{% for call in m.tool_calls %}CALL{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: OPENING{% endif %}"
)
_CALL = '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
_SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


def _template(call, opening=""):
    return _TURNS.replace("CALL", call).replace("OPENING", opening)


TEMPLATES = {
    "hermes": _template(f"<tool_call>{_CALL}</tool_call>", _SWITCH),
    "llama": _template(f"<|python_tag|>{_CALL}"),
    "mistral": _template(
        "{% if call.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
        f"[TOOL_CALLS][{_CALL}]"
    ),
    "mistral named": _template("[TOOL_CALLS]{{ call.function.name }}[ARGS]"),
    "thinker": models.TEMPLATE.replace("assistant: ", "assistant: <think>\n"),
    "plain": models.TEMPLATE,
}
MARKS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[ARGS]",
]

WEATHER = {
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"enum": ["Oslo", "東京"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "time"})]
HELLO = [{"role": "user", "content": "the race"}]


def model_with(tiny_model, folder, template, has_marks=False):
    """A model folder for the mock engine. With `has_marks`, the markers are special tokens."""
    model = models.copy(tiny_model, folder / "model")
    models.edit_json(model / "tokenizer_config.json", chat_template=TEMPLATES[template])
    models.edit_json(model / "config.json", max_position_embeddings=4096)
    if has_marks:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokenizer.add_special_tokens([AddedToken(mark, special=True) for mark in MARKS])
        tokenizer.save(str(model / "tokenizer.json"))
        models.edit_json(model / "config.json", vocab_size=tokenizer.get_vocab_size())
    return model


class ScriptedCluster:
    """Its model generates the text given to `says`, except where a grammar forbids a token."""

    def __init__(self, pool, model):
        self.pool, self.http, self.prompts = pool, pool.http, []
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self._script = []
        options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.AsyncOpenAI(
            base_url=f"{pool.http.base_url}/v1", http_client=_plain(openai), **options
        )
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=str(pool.http.base_url), http_client=_plain(anthropic), **options
        )

    def says(self, *texts):
        """Sets the next replies' text. Each argument is tokenized separately."""
        encodings = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        self._script = [token for each in encodings for token in each.ids]

    def attach(self, worker):
        backend = worker.engine.step_thread.backend

        def scripted_token(_, inputs):
            position = len(inputs.tokens) - inputs.num_prompt_tokens
            if position == 0:
                self.prompts.append(
                    self._tokenizer.decode(inputs.tokens, skip_special_tokens=False)
                )
            return self._script[position] if position < len(self._script) else models.EOS

        backend._likeliest_token = scripted_token

    async def chat(self, **fields):
        """Returns a non-streamed reply's choice, after checking that streaming gives the same."""
        fields = {"model": "model", "messages": HELLO, "temperature": 0} | fields
        (plain,) = (await self.openai.chat.completions.create(**fields)).choices
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        self.chunks = [
            c async for c in await self.openai.chat.completions.create(**fields, stream=True)
        ]
        for chunk in self.chunks:
            state.handle_chunk(chunk)
        assert gist(state.current_completion_snapshot.choices[0]) == gist(plain)
        return plain


def _plain(sdk):
    """The SDK's own HTTP client, without the slow loading of CA certificates."""
    return sdk.DefaultAsyncHttpxClient(verify=False)


def gist(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    reasoning = getattr(message, "reasoning_content", "")
    return reasoning, message.content or "", calls, choice.finish_reason


def hermes(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


@asynccontextmanager
async def scripted_cluster(tiny_model, folder, template, has_marks=False, **frontend_settings):
    """Yields a `ScriptedCluster` with one prefill worker and one decode worker."""
    model, always = (
        model_with(tiny_model, folder, template, has_marks),
        RouterSettings(disaggregation="always"),
    )
    async with running_pool(model, folder, router=always, **frontend_settings) as pool:
        scripted = ScriptedCluster(pool, model)
        scripted.decode = await pool.add()
        scripted.attach(scripted.decode.worker)
        await pool.add("prefill")
        async with scripted.openai, scripted.anthropic:
            yield scripted
