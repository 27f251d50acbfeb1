"""The threads that turn prompts into tokens."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.frontend.text import jobs
from baton.frontend.text.ask import Ask, Chat, Prompt
from baton.frontend.text.codec import Codec
from baton.frontend.text.jobs import Job
from baton.runtime import machine
from baton.runtime.cards import ModelCard

Result = TypeVar("Result")

_LONG_CHARACTERS = 32_000
_CHARACTERS_PER_MESSAGE = 100  # What rendering one costs, in characters tokenized.


class Lanes:
    """Long prompts wait for each other, and hold up neither short ones nor the loop's own threads,
    which discovery needs. Few run at once: a tokenizer takes a hundred bytes for each character.
    """

    def __init__(self) -> None:
        self._short = ThreadPoolExecutor(4, "encode-short")
        self._long = ThreadPoolExecutor(min(4, max(2, machine.count_cores() // 2)), "encode-long")

    async def make_jobs(self, codec: Codec, model: ModelCard, ask: Ask, id_: str) -> list[Job]:
        if jobs.is_light(ask):
            return jobs.make_jobs(codec, model, ask, id_)
        size = _LONG_CHARACTERS + 1 if ask.shape else sum(map(size_of, ask.prompts))
        return await self.run(size, partial(jobs.make_jobs, codec, model, ask, id_))

    async def run(self, size: int, work: Callable[[], Result]) -> Result:
        """`size` is the work's, in characters to tokenize."""
        lane = self._long if size > _LONG_CHARACTERS else self._short
        return await asyncio.get_running_loop().run_in_executor(lane, work)


def size_of(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt)
    if prompt.toolbox:  # Its grammar may take long to compile, whatever its length.
        return _LONG_CHARACTERS + 1
    return sum(len(each["content"]) + _CHARACTERS_PER_MESSAGE for each in prompt.messages)
