"""The threads that turn prompts into tokens."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from baton.frontend.text.codec import Codec
from baton.frontend.text.template import Message
from baton.runtime import machine

_LONG_CHARACTERS = 32_000
_CHARACTERS_PER_MESSAGE = 100  # What rendering one costs, in characters tokenized.


class Lanes:
    """Long prompts wait for each other, and hold up neither short ones nor the loop's own threads,
    which discovery needs. Few run at once: a tokenizer takes a hundred bytes for each character.
    """

    def __init__(self) -> None:
        self._short = ThreadPoolExecutor(4, "encode-short")
        self._long = ThreadPoolExecutor(min(4, max(1, machine.count_cores() // 2)), "encode-long")

    async def encode_chat(self, codec: Codec, messages: Sequence[Message], limit: int) -> list[int]:
        size = sum(len(each["content"]) + _CHARACTERS_PER_MESSAGE for each in messages)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lane(size), codec.encode_chat, messages, limit)

    async def encode_text(self, codec: Codec, text: str, limit: int) -> list[int]:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._lane(len(text)), codec.encode_text, text, limit)

    def _lane(self, num_characters: int) -> ThreadPoolExecutor:
        return self._long if num_characters > _LONG_CHARACTERS else self._short
