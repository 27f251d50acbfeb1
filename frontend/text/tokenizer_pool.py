"""The threads that turn prompts into tokens."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import TypeVar

from baton.frontend.text import preprocess
from baton.frontend.text.preprocess import PreparedChoice
from baton.frontend.text.request import Chat, GenerationRequest, Prompt
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.cards import ModelCard
from baton.runtime.host import resources

Result = TypeVar("Result")

_LONG_CHARACTERS = 32_000
_CHARACTERS_PER_MESSAGE = 100  # What rendering one costs, in characters tokenized.


class TokenizerPool:
    """Long prompts wait for each other, and hold up neither short ones nor the loop's own threads,
    which discovery needs. Few run at once: a tokenizer takes a hundred bytes for each character.
    """

    def __init__(self) -> None:
        self._short = ThreadPoolExecutor(4, "encode-short")
        self._long = ThreadPoolExecutor(min(4, max(2, resources.count_cores() // 2)), "encode-long")

    async def prepare_choices(
        self, codec: ModelTokenizer, model: ModelCard, ask: GenerationRequest, id_: str
    ) -> list[PreparedChoice]:
        if preprocess.is_light(ask):
            return preprocess.prepare_choices(codec, model, ask, id_)
        # A grammar may take long to compile, whatever its length.
        size = (
            _LONG_CHARACTERS + 1
            if _has_grammar(ask)
            else sum(map(estimate_characters, ask.prompts))
        )
        return await self.run(size, partial(preprocess.prepare_choices, codec, model, ask, id_))

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """`size` is the work's, in characters to tokenize."""
        lane = self._long if size > _LONG_CHARACTERS else self._short
        return await asyncio.get_running_loop().run_in_executor(lane, work)


def estimate_characters(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt)
    tools = prompt.tool_options.tools if prompt.tool_options else ()
    calls = (call for each in prompt.messages for call in each.get("tool_calls") or ())
    texts = chain((each["content"] for each in prompt.messages), map(str, chain(tools, calls)))
    return sum(len(text) + _CHARACTERS_PER_MESSAGE for text in texts)


def _has_grammar(ask: GenerationRequest) -> bool:
    boxes = (each.tool_options for each in ask.prompts if isinstance(each, Chat))
    return bool(ask.structured_output) or any(box and box.needs_grammar for box in boxes)
