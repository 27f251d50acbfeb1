"""`LLM`, the offline Python API: the frontend's text layer and an engine in one process."""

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
from baton.engine.loading.devices import max_seqs
from baton.engine.loading.loader import load_engine
from baton.engine.protocol import Engine
from baton.frontend.api import errors
from baton.frontend.api.openai.body import ChatFields
from baton.frontend.text.output.deltas import OutputDelta
from baton.frontend.text.preprocess import PreparedChoice, prepare_choices
from baton.frontend.text.request import Json, Prompt
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.launch.translate import translate_keywords
from baton.outputs import FinishedChoice, RequestOutput, to_output
from baton.runtime.errors import RequestError, SchemaViolation, Unavailable
from baton.runtime.model_files.hub import hub_variables
from baton.runtime.requests import Output, Route
from baton.runtime.settings.sources import settings_from_keywords
from baton.runtime.tasks import in_background
from baton.sampling_params import SamplingParams, model_defaults, to_generation_request

log = logging.getLogger(__name__)

_BAR_ONLY = "{l_bar}{bar}|"

PromptLike = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class _ReplyEnded(Exception):
    """Aborts the engine's request once the reply has ended, for example at a stop string."""


class LLM:
    """Generates text in this process, with the interface of vLLM's `LLM`.

    `settings` are config keys such as `max_model_len`, `quantization` and `threads`, or vLLM's
    keywords. `seed` makes output repeatable even where `SamplingParams` have no seed.

    The engine runs on a thread, so a script needs no `__main__` guard and a notebook works. Ctrl-C
    ends the current call and keeps the model loaded. Deliberate errors are `baton.BatonError`s.
    """

    def __init__(
        self, model: str | PathLike[str], *, seed: int | None = None, **settings: Any
    ) -> None:
        given = settings | {"model": model}
        given = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in given.items()}
        own, translation = translate_keywords(given)
        self._settings = settings_from_keywords(own)
        if translation.notice:
            log.warning("%s", translation.notice)
        with (
            hub_variables(translation.variables),
            tqdm(desc="Loading", total=1, leave=False, disable=None, bar_format=_BAR_ONLY) as bar,
        ):
            loaded = load_engine(self._settings, lambda done: bar.update(done - bar.n))
        if loaded.kernels.warning:
            log.warning("%s", loaded.kernels.warning)
        self._engine: Engine = loaded.engine
        self._tokenizer = ModelTokenizer(loaded.text_files)
        self._seed, self._request_numbers = seed, count()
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
        """Completes one prompt or a list of them, in batches, and returns a result for each.

        A prompt is text, token ids, `{"prompt": text}` or `{"prompt_token_ids": ids}`.
        `sampling_params` is one for all prompts, or a list with one for each. Without it,
        `max_tokens` is 16 and sampling follows the model's generation_config.json. All prompts are
        checked before any is run, and an invalid one raises a `ValueError` with its index.
        """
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
        """Like `generate`, for one conversation or a list of them, in OpenAI's format."""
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
        """Stops the engine. Leaving a `with` block or garbage collection does so too."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, prompts: Sequence[Prompt], param: str, given: Params, use_tqdm: bool
    ) -> list[RequestOutput]:
        if not self._finalizer.alive:
            raise Unavailable("this LLM has been closed")
        params = _params_per_prompt(given or model_defaults(), len(prompts))
        choices: list[PreparedChoice] = []
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            choices += self._prepare(index, prompt, each, param)
        disable = None if use_tqdm else True  # With None, tqdm draws only on a terminal.
        with tqdm(desc="Generating", total=len(choices), unit="reply", disable=disable) as bar:
            running = self._background.submit(self._generate_all(choices, bar.update))
            try:
                finished = iter(running.result())
            finally:
                running.cancel()  # After Ctrl-C, this frees the engine for the next call.
        return [to_output(list(islice(finished, each.n)), each) for each in params]

    def _prepare(
        self, index: int, prompt: Prompt, params: SamplingParams, param: str
    ) -> list[PreparedChoice]:
        number = next(self._request_numbers)
        request = replace(to_generation_request(params), prompts=[prompt], param=param)
        if request.seed is None and self._seed is not None:
            request = replace(request, seed=hash((self._seed, number)))
        try:
            return prepare_choices(self._tokenizer, self._engine.card, request, str(number))
        except RequestError as error:
            raise type(error)(f"at index {index}, {error}", error.param) from None

    async def _generate_all(
        self, choices: Sequence[PreparedChoice], on_each: Callable[[], object]
    ) -> list[FinishedChoice]:
        """Keeps only two batches' worth in the engine, since a long queue slows every step."""
        finished: dict[int, FinishedChoice] = {}
        waiting = enumerate(choices)

        async def work() -> None:
            for index, choice in waiting:
                finished[index] = await self._generate_one(choice)
                try:
                    await choice.processor.verify()
                except SchemaViolation as error:
                    earlier = sum(
                        not each.request.sampling.choice for each in choices[1 : index + 1]
                    )
                    raise SchemaViolation(f"at index {earlier}, {error}") from None
                on_each()

        tasks = [asyncio.create_task(work()) for _ in range(2 * max_seqs(self._settings))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return [finished[index] for index in range(len(choices))]

    async def _generate_one(self, choice: PreparedChoice) -> FinishedChoice:
        deltas: list[OutputDelta] = []
        num_cached = 0

        def on_output(output: Output) -> None:
            nonlocal num_cached
            num_cached = output.prompt.cached_tokens if output.prompt else num_cached
            deltas.extend(choice.processor.push(output))
            if deltas[-1].finish_reason:
                raise _ReplyEnded

        with suppress(_ReplyEnded):
            route = Route(fork_points=choice.fork_points)
            await self._engine.generate(choice.request, on_output, route)
        return FinishedChoice(choice, deltas, num_cached)


def _params_per_prompt(given: Any, num_prompts: int) -> list[SamplingParams]:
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
