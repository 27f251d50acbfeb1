"""The adapter for vLLM's server, which uses `/v1/completions`.

It follows the source of vLLM 0.36.0, and is tested only against a stand-in. For disaggregation,
both servers need the NixlConnector: the prefill server's `kv_transfer_params` are passed to the
decode server, and a client's never are.
"""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Self, cast
from urllib.parse import urlsplit

import msgspec

from baton.runtime.cards import ALL_CAPABILITIES
from baton.runtime.errors import EngineError, ModelError, Unavailable
from baton.runtime.grammars import as_lark
from baton.runtime.host.network import join_address
from baton.runtime.http_client import Json
from baton.runtime.model_files.locate import default_names
from baton.runtime.requests import FinishReason, PlainGrammar, Request, Score
from baton.runtime.settings.commands import KvWorkerSettings
from baton.runtime.settings.engine import DEFAULT_MAX_NUM_SEQS
from baton.runtime.settings.kv_cache import KvEventsConfig
from baton.worker.adapters.protocol import ExpectedModel, OutputChunk, ServerInfo, ServerMetrics
from baton.worker.adapters.server import Server
from baton.worker.adapters.weights import identify_weights

log = logging.getLogger(__name__)

_METRIC_NAMES = (
    "vllm:num_requests_running",
    "vllm:num_requests_waiting",
    "vllm:kv_cache_usage_perc",
    "vllm:iteration_tokens_total_count",
    "vllm:num_preemptions_total",
)
_MIN_TOP_P = 1e-9  # vLLM refuses 0.


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    parent: str | None = None  # Set for a LoRA adapter.
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Source(msgspec.Struct):
    endpoint: str
    replay_endpoint: str | None = None
    topic: str = ""


class _Tokens(msgspec.Struct):
    tokens: list[int]


class _Text(msgspec.Struct):
    prompt: str


class _Logprobs(msgspec.Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    kv_transfer_params: dict[str, Any] | None = None


@dataclass(frozen=True, slots=True)
class VllmAdapter:
    server: Server
    info: ServerInfo
    model: str  # The name under which the server serves the model.

    @classmethod
    async def connect(
        cls, server: Server, expected: ExpectedModel, settings: KvWorkerSettings
    ) -> Self:
        model = _find_model((await server.call("/v1/models", _Models)).data, expected, server.url)
        if not model.max_model_len:
            raise EngineError("its /v1/models gives no max_model_len")
        samples = await server.samples("vllm:cache_config_info", "vllm:nixl_num_failed_transfers")
        cache = next((each.labels for each in samples if "cache" in each.name), {})
        block_size, num_blocks = (cache.get(key, "") for key in ("block_size", "num_gpu_blocks"))
        if not (block_size.isdigit() and num_blocks.isdigit()):
            raise EngineError("its /metrics has no cache figures; leave out --disable-log-stats")
        info = ServerInfo(
            weights=await asyncio.to_thread(identify_weights, model.root or model.id),
            kv_dtype=cache.get("cache_dtype", "auto"),
            max_model_len=model.max_model_len,
            max_num_seqs=settings.max_num_seqs or DEFAULT_MAX_NUM_SEQS,
            vocab_size=expected.text_files.num_token_ids,
            block_size=int(block_size),
            num_blocks=int(num_blocks),
            handoff="vllm-nixl" if any("nixl" in each.name for each in samples) else "none",
            capabilities=ALL_CAPABILITIES,
            kv_events=await _find_events(server, settings.kv_events_config),
        )
        return cls(server, info, model.id)

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return (await self.server.call("/tokenize", _Tokens, body)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.model, "tokens": tokens}
        return (await self.server.call("/detokenize", _Text, body)).prompt

    async def metrics(self) -> ServerMetrics:
        """Sums over ranks, since with data parallelism each has its own sample."""
        samples = await self.server.samples(*_METRIC_NAMES)
        found = [[each.value for each in samples if each.name == name] for name in _METRIC_NAMES]
        running, waiting, _, steps, preemptions = (int(sum(values)) for values in found)
        return ServerMetrics(running, waiting, max(found[2], default=None), steps, preemptions)

    async def prefill(self, request: Request) -> str:
        body = self._prompt(request) | {"max_tokens": 1, "stream": False}
        body["kv_transfer_params"] = {"do_remote_decode": True, "do_remote_prefill": False}
        completion = await self.server.call("/v1/completions", _Completion, body)
        if not completion.kv_transfer_params:
            raise EngineError("the engine gave no kv_transfer_params")
        return json.dumps(completion.kv_transfer_params)

    async def stream(self, request: Request, kv_params: str | None) -> AsyncGenerator[OutputChunk]:
        body = self._prompt(request) | _sampling(request) | {"stream": True}
        if kv_params:
            body["kv_transfer_params"] = json.loads(kv_params)
        num_echoed = len(request.prompt) * request.scores_prompt
        async with aclosing(self.server.events("/v1/completions", _Completion, body)) as events:
            async for event in events:
                for choice in event.choices:
                    yield (chunk := _chunk(choice, request, num_echoed))
                    num_echoed = 0
                    if chunk.finish_reason:
                        return

    def _prompt(self, request: Request) -> Json:
        body = {"model": self.model, "prompt": request.prompt, "return_token_ids": True}
        return body | ({"cache_salt": request.cache_salt} if request.cache_salt else {})


def _find_model(models: list[_Model], expected: ExpectedModel, url: str) -> _Model:
    """Matches the hub id or path that vLLM loaded. Served names count only for a local folder."""
    sources = {name.lower() for name in default_names(expected.source)}
    names = {name.lower() for name in expected.names}
    bases = [model for model in models if model.parent is None]
    for model in bases:
        root = model.root or model.id
        if sources & {name.lower() for name in default_names(root)} or (
            root.startswith(("/", ".")) and model.id.lower() in sources | names
        ):
            return model
    served = ", ".join(dict.fromkeys(n for model in bases for n in (model.id, model.root) if n))
    raise ModelError(f"{url} serves {served}, and not {expected.source}; give its model as --model")


async def _find_events(server: Server, given: KvEventsConfig) -> KvEventsConfig | None:
    """Uses the endpoints in `--kv-events-config`, or else asks the server for its own."""
    if not given.enable_kv_cache_events:
        return None
    if not given.endpoint:
        sources = {}
        with suppress(EngineError):  # Older releases do not have this route.
            sources = await server.call("/kv_event_sources", dict[str, _Source])
        if len(sources) != 1:  # With data parallelism, vLLM itself picks a rank's cache.
            log.warning("%s has no single KV event source, so routers guess its cache", server.url)
            return None
        given = KvEventsConfig(**msgspec.structs.asdict(*sources.values()))

    def reachable(endpoint: str) -> str:
        """Replaces a wildcard host, as in tcp://*:5557, with the host of `--engine-url`."""
        address, _, port = endpoint.rpartition(":")
        if address not in ("tcp://*", "tcp://0.0.0.0", "tcp://[::]"):
            return endpoint
        return f"tcp://{join_address(urlsplit(server.url).hostname or '', int(port))}"

    endpoints = {"endpoint": given.endpoint, "replay_endpoint": given.replay_endpoint}
    return given.model_copy(update={k: reachable(v) for k, v in endpoints.items() if v})


def _sampling(request: Request) -> Json:
    """Sets every parameter, since vLLM would fill in the model's defaults for any left out."""
    sampling = request.sampling
    body: Json = {
        "max_tokens": request.max_tokens,
        "min_tokens": request.min_tokens,
        "ignore_eos": True,  # Any EOS that should end the reply is in `stop_token_ids`.
        "stop_token_ids": sorted(request.stop_token_ids),
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, _MIN_TOP_P),
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "seed": sampling.seed % 2**63,
    }
    if request.logit_bias:
        body["logit_bias"] = {str(token): bias for token, bias in request.logit_bias.items()}
    if request.num_logprobs is not None or request.scores_prompt:
        body |= {"logprobs": request.num_logprobs or 0, "return_tokens_as_token_ids": True}
    if request.scores_prompt:
        # With `return_token_ids`, vLLM would not echo the prompt. The logprobs have the ids anyway.
        body |= {"echo": True, "return_token_ids": False}
    if request.grammar:
        body["structured_outputs"] = _constraint(request.plain_grammar, request.grammar)
    return body


def _constraint(grammar_spec: PlainGrammar | None, grammar: str) -> Json:
    match grammar_spec:
        case PlainGrammar("json_schema", text):
            return {"json": text}
        case PlainGrammar("choice", text):
            return {"choice": json.loads(text)}
        case PlainGrammar(kind, text):
            return {"regex" if kind == "regex" else "grammar": text}
    return {"grammar": as_lark(grammar)}


def _chunk(choice: _Choice, request: Request, num_echoed: int) -> OutputChunk:
    """The choice's logprobs start with those of `num_echoed` prompt tokens."""
    if choice.finish_reason == "abort":  # vLLM is shutting down, though /health still passes.
        raise Unavailable("it aborted a reply")
    if choice.finish_reason not in (None, "stop", "length"):
        raise EngineError(f"the engine ended the reply with {choice.finish_reason!r:.40}")
    logprobs = choice.logprobs or _Logprobs([], [], [])
    named = [_token_id(name) for name in logprobs.tokens[num_echoed:]]
    if (tokens := named if request.scores_prompt else choice.token_ids) is None:
        raise EngineError("the engine gave no token_ids; it must support return_token_ids")
    scores = _scores(logprobs, request.num_logprobs or 0)
    of_prompt, of_reply = (
        [score for score in part if score]  # The prompt's first token has none.
        for part in (scores[:num_echoed], scores[num_echoed:])
    )
    if num_echoed and [*map(_token_id, logprobs.tokens[1:num_echoed])] != [*request.prompt[1:]]:
        raise EngineError(f"the engine gave no logprobs for the prompt's {num_echoed} tokens")
    return OutputChunk(tokens, cast(FinishReason | None, choice.finish_reason), of_reply, of_prompt)


def _scores(logprobs: _Logprobs, num_top: int) -> list[Score | None]:
    scores: list[Score | None] = []
    for logprob, top in zip(logprobs.token_logprobs, logprobs.top_logprobs, strict=False):
        best = sorted((top or {}).items(), key=lambda pair: -pair[1])[:num_top]
        ids, values = [_token_id(name) for name, _ in best], [value for _, value in best]
        scores.append(None if logprob is None else Score(logprob, ids, values))
    return scores


def _token_id(name: str) -> int:
    prefix, _, number = name.partition(":")
    if prefix != "token_id" or not number.isdecimal():
        raise EngineError(
            "the engine gave no token ids; it must support return_tokens_as_token_ids"
        )
    return int(number)
