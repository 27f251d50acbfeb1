"""`LLM`: the frontend's text layer on an engine in this process, with no socket between."""

import asyncio
import logging
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count, islice
from os import PathLike, fspath
from typing import Any, Self

from pydantic import ValidationError
from tqdm import tqdm

from baton.background import BackgroundLoop
from baton.engine.loading.loader import load_engine
from baton.engine.protocol import Engine
from baton.frontend.api import errors
from baton.frontend.api.openai.body import ChatFields
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice, prepare_choices
from baton.frontend.text.request import Json, Prompt
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.outputs import Finished, RequestOutput, to_output
from baton.runtime.errors import RequestError, Unavailable
from baton.runtime.requests import Output
from baton.runtime.settings.sources import settings_from_keywords
from baton.runtime.tasks import in_background
from baton.sampling_params import SamplingParams, model_defaults, to_ask

log = logging.getLogger(__name__)

_BARE = "{l_bar}{bar}|"

PromptLike = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class _Stopped(Exception):
    """A stop string has ended a reply that the engine would go on with."""


class LLM:
    """`settings` are the engine's, such as `max_model_len` or `quantization`.

    With a `seed`, a program repeats its texts even where its `SamplingParams` have none.
    """

    def __init__(
        self, model: str | PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        self._settings = settings_from_keywords(settings | {"model": fspath(model)})
        with tqdm(desc="Loading", total=1, leave=False, disable=None, bar_format=_BARE) as bar:
            loaded = load_engine(self._settings, lambda done: bar.update(done - bar.n))
        if loaded.kernels.warning:
            log.warning("%s", loaded.kernels.warning)
        self._engine: Engine = loaded.engine
        self._codec = ModelTokenizer(loaded.text_files)
        self._seed, self._numbers = seed, count()
        self._background = BackgroundLoop(in_background(self._engine.run()))
        on_close = ExitStack()
        if loaded.slot:
            on_close.callback(loaded.slot.release)
        on_close.callback(self._background.close)
        self._finalizer = weakref.finalize(self, on_close.close)

    def generate(
        self,
        prompts: PromptLike | Sequence[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`."""
        listed: Any = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], int) else listed
        return self._run(list(map(_to_prompt, listed)), "prompt", sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Json] | Sequence[Sequence[Json]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Json] = (),
        tool_choice: str | Json = "auto",
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """One conversation or several, in OpenAI's form."""
        fields = {
            "tools": list(tools or ()),
            "tool_choice": tool_choice,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        several: Any = [messages] if messages and isinstance(messages[0], Mapping) else messages
        try:
            bodies = [ChatFields.model_validate(fields | {"messages": each}) for each in several]
        except ValidationError as error:
            raise errors.explain(error) from None
        return self._run([body.to_chat() for body in bodies], "messages", sampling_params, use_tqdm)

    def close(self) -> None:
        """Stop its threads. That also happens once nothing refers to it."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, prompts: Sequence[Prompt], param: str, given: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        """Every prompt is checked before any is run."""
        if not self._finalizer.alive:
            raise Unavailable("this LLM has been closed")
        params = _for_each(given or model_defaults(), len(prompts))
        jobs = [
            job
            for n, pair in enumerate(zip(prompts, params, strict=True))
            for job in self._jobs(n, *pair, param)
        ]
        with tqdm(desc="Generating", total=len(jobs), unit="reply", disable=not use_tqdm) as bar:
            running = self._background.submit(self._finish_all(jobs, bar.update))
            try:
                finished = iter(running.result())
            finally:
                running.cancel()  # After Ctrl-C, the engine is free for the next call.
        return [to_output(list(islice(finished, each.n)), each) for each in params]

    def _jobs(
        self, index: int, prompt: Prompt, params: SamplingParams, param: str
    ) -> list[PreparedChoice]:
        number, ask = next(self._numbers), replace(to_ask(params), prompts=[prompt], param=param)
        if ask.seed is None and self._seed is not None:
            ask = replace(ask, seed=hash((self._seed, number)))
        try:
            return prepare_choices(self._codec, self._engine.card, ask, str(number))
        except RequestError as error:
            raise type(error)(f"at index {index}, {error}", error.param) from None

    async def _finish_all(
        self, jobs: Sequence[PreparedChoice], on_each: Callable[[], object]
    ) -> list[Finished]:
        """Only a few batches' worth are handed over at once, for a long queue slows every step."""
        finished: dict[int, Finished] = {}
        waiting = enumerate(jobs)

        async def work() -> None:
            for index, job in waiting:
                finished[index] = await self._finish(job)
                on_each()

        tasks = [asyncio.create_task(work()) for _ in range(2 * self._settings.max_num_seqs)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [finished[index] for index in range(len(jobs))]

    async def _finish(self, job: PreparedChoice) -> Finished:
        pieces: list[OutputDelta] = []
        num_cached = 0

        def take(output: Output) -> None:
            nonlocal num_cached
            num_cached = output.prompt.cached_tokens if output.prompt else num_cached
            pieces.append(job.processor.push(output))
            if pieces[-1].finish_reason:
                raise _Stopped

        with suppress(_Stopped):
            await self._engine.generate(job.request, take)
        return Finished(job, pieces, num_cached)


def _for_each(given: Any, num_prompts: int) -> list[SamplingParams]:
    is_several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    params = list(given) if is_several else [given]
    for each in params:
        if not isinstance(each, SamplingParams):
            problem = f"sampling_params must be SamplingParams(...), not {type(each).__name__}"
            raise RequestError(problem, "sampling_params")
    if is_several and len(params) != num_prompts:
        problem = f"there are {num_prompts} prompts but {len(params)} sampling_params"
        raise RequestError(problem, "sampling_params")
    return params if is_several else params * num_prompts


def _to_prompt(given: Any) -> Prompt:
    first = given[0] if isinstance(given, list | tuple) and given else given
    if isinstance(first, Mapping) and "role" in first:
        raise RequestError("generate() takes text or token ids; give messages to chat()", "prompt")
    if isinstance(given, Mapping):
        given = given.get("prompt_token_ids", given.get("prompt"))
    if isinstance(given, str):
        return given
    with suppress(TypeError):
        return list(map(operator.index, given))
    raise RequestError(f"a prompt must be text or token ids, not {type(given).__name__}", "prompt")
