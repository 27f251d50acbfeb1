"""llama.cpp's `llama-server`, through its own `/completion` route."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Self

import msgspec

from baton.runtime.errors import EngineError, ModelError
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.requests import PlainGrammar, Request, Sampling, Score
from baton.runtime.settings.commands import KvWorkerSettings
from baton.worker.adapters.dialect import Chunk, ContextFull, Expected, Facts, Gauges
from baton.worker.adapters.llamacpp_schemas import refuse_unheeded
from baton.worker.adapters.lost_tokens import Speller
from baton.worker.adapters.server import Json, Server
from baton.worker.adapters.weights import identify_weights

log = logging.getLogger(__name__)

_LEAST_LOGPROB = -9999.0
_UNKNOWN = Score(_LEAST_LOGPROB, (), ())  # Stands for a logprob until it has been asked for again.
_LIKELY_RANK = 256  # Most tokens that are drawn are among so many candidates.
_SLACK_TOKENS = 8
_DEFAULT_SLOTS = 4
_CONTEXT_FULL = "Context size has been exceeded"  # It has no code of its own.


class _Meta(msgspec.Struct):
    n_vocab: int
    n_embd: int
    n_params: int
    size: int


class _Model(msgspec.Struct):
    id: str
    meta: _Meta


class _Models(msgspec.Struct):
    data: tuple[_Model]


class _Slot(msgspec.Struct):
    n_ctx: int


class _Props(msgspec.Struct):
    default_generation_settings: _Slot
    total_slots: int
    endpoint_metrics: bool = False
    model_path: str = ""


class _Logprob(msgspec.Struct):
    id: int
    logprob: float
    top_logprobs: "tuple[_Logprob, ...]" = ()


class _Progress(msgspec.Struct):
    cache: int


class _Event(msgspec.Struct):
    content: str = ""
    tokens: list[int] = []
    tokens_predicted: int = 0
    stop: bool = False
    stop_type: str = ""
    prompt_progress: _Progress | None = None
    completion_probabilities: list[_Logprob] = []


@dataclass(frozen=True, slots=True)
class LlamaCpp:
    server: Server
    facts: Facts
    speller: Speller
    end_tokens: frozenset[int]
    has_metrics: bool

    @classmethod
    async def meet(cls, server: Server, expected: Expected, settings: KvWorkerSettings) -> Self:
        props = await server.call("/props", _Props)
        (model,) = (await server.call("/v1/models", _Models)).data
        meta, texts = model.meta, expected.text_files
        if (width := _width(expected.files)) not in (None, meta.n_embd):
            raise ModelError(
                f"{server.url} serves {model.id}, of width {meta.n_embd}, and not "
                f"{expected.source}, of width {width}; give its model as --model"
            )
        if not props.endpoint_metrics:
            log.warning("%s has no --metrics, so its other clients' load is unknown", server.url)
        context, slots = props.default_generation_settings.n_ctx, props.total_slots
        # Left to itself it has one context for all of its slots, and /props does not tell.
        is_shared = slots == _DEFAULT_SLOTS
        pool_tokens = settings.kv_cache_tokens or (context if is_shared else slots * context)
        weights = await asyncio.to_thread(identify_weights, props.model_path or model.id)
        facts = Facts(
            weights=f"{weights} ({meta.n_params} in {meta.size} bytes)",
            kv_dtype="auto",
            max_model_len=context,
            max_num_seqs=slots,
            vocab_size=meta.n_vocab,
            block_size=settings.block_size,
            num_blocks=max(1, pool_tokens // settings.block_size),
            handoff="none",
            capabilities=("json_schema", "choice", "gbnf", "logprobs"),
            shared_tokens=pool_tokens if pool_tokens < slots * context else None,
        )
        speller = await asyncio.to_thread(Speller.of, texts)
        return cls(server, facts, speller, texts.eos_token_ids, props.endpoint_metrics)

    async def tokenize(self, text: str) -> list[int]:
        return (await self.server.call("/tokenize", _Event, {"content": text})).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        return (await self.server.call("/detokenize", _Event, {"tokens": tokens})).content

    async def gauges(self) -> Gauges:
        samples = await self.server.samples("llamacpp:") if self.has_metrics else []
        values = {each.name.removeprefix("llamacpp:"): each.value for each in samples}
        names = "requests_processing", "requests_deferred", "n_decode_total"
        running, waiting, steps = (int(values.get(name, 0)) for name in names)
        return Gauges(running, waiting, steps=steps)

    async def prefill(self, request: Request) -> str:
        raise EngineError("llama-server hands over no KV")

    async def stream(self, request: Request, handoff: str | None) -> AsyncGenerator[Chunk]:
        try:
            async with aclosing(self._reply(request)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except EngineError as error:
            if _CONTEXT_FULL in str(error):
                raise ContextFull(str(error)) from error
            raise

    async def _reply(self, request: Request) -> AsyncGenerator[Chunk]:
        known, num_left = list(request.prompt), request.max_tokens
        # A reply that its limit cuts inside a character ends with tokens that never come. Those
        # are asked for again, with room to finish the character. A grammar cannot be taken up so.
        for slack in (0,) if request.grammar else (0, _SLACK_TOKENS):
            rest = replace(request, prompt=known, max_tokens=num_left + slack)
            async with aclosing(self._scored_chunks(rest)) as chunks:
                async for chunk in chunks:
                    tokens = chunk.tokens[:num_left]
                    stops = (n for n, each in enumerate(tokens) if each in request.stop_token_ids)
                    if (stop := next(stops, None)) is not None:  # It knows only its own.
                        chunk = chunk._replace(finish_reason="stop")
                        tokens = tokens[: stop + 1]
                    elif len(tokens) == num_left:
                        chunk = chunk._replace(finish_reason="length")
                    elif chunk.finish_reason == "length":
                        break
                    known, num_left = known + list(tokens), num_left - len(tokens)
                    yield chunk._replace(tokens=tokens, scores=chunk.scores[: len(tokens)])
                    if chunk.finish_reason:
                        return
        yield Chunk((), "length")

    async def _scored_chunks(self, request: Request) -> AsyncGenerator[Chunk]:
        """It gives no logprob for a token that ends inside a character, nor always for a draft's.

        Those are asked for once the reply has ended, when its slot is free and has it cached. A
        request beside it would need the prompt's KV again, which could fill a shared context.
        """
        known, held = list(request.prompt), list[Chunk]()
        async with aclosing(self._chunks(request)) as chunks:
            async for chunk in chunks:
                if held or _UNKNOWN in chunk.scores:
                    held.append(chunk)
                    yield Chunk(())  # A sign of life.
                else:
                    known += chunk.tokens
                    yield chunk
        for chunk in held:
            scores = []
            for token, score in zip(chunk.tokens, chunk.scores, strict=True):
                is_known = score is not _UNKNOWN
                scores.append(score if is_known else await self._score(request, known, token))
                known.append(token)
            yield chunk._replace(scores=scores)

    async def _score(self, request: Request, prompt: list[int], token: int) -> Score:
        """Its candidates are the model's own, whichever token it is then made to write."""
        body = self._body(Request(request.id, prompt, Sampling(0), 1))
        body |= {"stream": False, "response_fields": ["completion_probabilities"]}
        body["grammar"] = 'root ::= "a"'  # A whole character, or it would list no candidates.
        for count in _LIKELY_RANK, self.facts.vocab_size:
            event = await self.server.call("/completion", _Event, body | {"n_probs": count})
            for place in event.completion_probabilities[:1]:
                if own := next((each for each in place.top_logprobs if each.id == token), None):
                    return _as_score(own, place.top_logprobs[: request.num_logprobs])
        raise EngineError(f"the engine gave no logprob for token {token}")

    async def _chunks(self, request: Request) -> AsyncGenerator[Chunk]:
        num_seen, cached = 0, 0
        async with aclosing(self.server.events("/completion", _Event, self._body(request))) as all_:
            async for event in all_:
                if event.stop:
                    yield Chunk((), "stop" if event.stop_type == "eos" else "length")
                    return
                if event.prompt_progress:
                    cached = event.prompt_progress.cache
                    yield Chunk(())  # A sign of life.
                    continue
                tokens, count = event.tokens, event.tokens_predicted - num_seen
                if count > len(tokens) == 1:
                    tokens = self.speller.recover(event.content, tokens[0], count)
                num_seen = event.tokens_predicted
                yield Chunk(tokens, None, _scores(event, tokens, request), cached_tokens=cached)

    def _body(self, request: Request) -> Json:
        sampling, wants_scores = request.sampling, request.num_logprobs is not None
        return {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "stream": True,
            "return_tokens": True,
            "return_progress": True,
            "response_fields": ["stop", "stop_type"],  # Of the last event.
            "cache_prompt": True,
            "stop": [],
            "ignore_eos": self.end_tokens.isdisjoint(request.stop_token_ids),
            # In Baton's order, and without any that the server's own flags turn on.
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
            "temperature": sampling.temperature,
            # Even at temperature 0, it would take a softmax over all that top-k leaves.
            "top_k": sampling.top_k if sampling.temperature else 1,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repeat_last_n": len(request.prompt) + request.max_tokens,
            "repeat_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "seed": sampling.seed % 2**31,
            "logit_bias": list(request.logit_bias.items()),
            "n_probs": max(1, request.num_logprobs or 0) if wants_scores else 0,
            **_constraint(request.plain_grammar),
        }


def _width(files: ModelFiles) -> object:
    if isinstance(files, GgufModel):
        return files.metadata.get(f"{files.metadata.get('general.architecture')}.embedding_length")
    config = files.json("config.json")
    return config.get("hidden_size", config.get("n_embd"))


def _constraint(shape: PlainGrammar | None) -> Json:
    """A grammar that begins with %llguidance aborts most builds, but that one is Lark."""
    match shape:
        case PlainGrammar("json_schema", text):
            refuse_unheeded(schema := json.loads(text))
            return {"json_schema": schema}
        case PlainGrammar("choice", text):
            return {"grammar": "root ::= " + " | ".join(map(_literal, json.loads(text)))}
        case PlainGrammar("gbnf", text):
            return {"grammar": text}
    return {}


def _literal(text: str) -> str:
    return '"' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'


def _scores(event: _Event, tokens: list[int], request: Request) -> list[Score]:
    if request.num_logprobs is None:
        return []
    scores = [_UNKNOWN] * len(tokens)
    for last in event.completion_probabilities[-1:]:
        # Some builds give a draft's tokens no candidates, and a logprob of 0.
        if tokens[-1:] == [last.id] and last.top_logprobs:
            scores[-1] = _as_score(last, last.top_logprobs[: request.num_logprobs])
    return scores


def _as_score(own: _Logprob, top: Sequence[_Logprob]) -> Score:
    logprob, *others = (max(each.logprob, _LEAST_LOGPROB) for each in (own, *top))
    return Score(logprob, [each.id for each in top], others)
