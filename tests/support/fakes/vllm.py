"""A stand-in for vLLM's server, after the source of its release 0.36.0.

It takes only the fields that vLLM has, within vLLM's ranges. Baton's engine generates the tokens.
"""

import asyncio
import json
import os
import secrets
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from hashlib import sha256
from typing import Annotated, Any

import msgspec
import zmq
import zmq.asyncio
from aiohttp import web
from llguidance import grammar_from
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from baton.runtime.model_files.locate import find_model
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.requests import Request, Sampling
from baton.runtime.tasks import in_background
from support.in_process import running_engine
from support.programs.servers import free_ports

BLOCK_SIZE, NUM_BLOCKS, MAX_MODEL_LEN = 16, 500, 512
_LEASES = {}  # What prefill servers hold for decode servers, by request.
_FORMATS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}


class Completion(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    model: str
    prompt: list[Annotated[int, Field(ge=0)]] = Field(min_length=1)
    max_tokens: int = Field(16, ge=1)
    min_tokens: int = Field(0, ge=0)
    stream: bool = False
    echo: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, gt=0)
    seed: int = Field(0, ge=-(2**63), lt=2**63)
    logit_bias: dict[str, float] = {}
    logprobs: int | None = Field(None, ge=0)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")
    structured_outputs: dict[str, Any] | None = Field(None, min_length=1, max_length=1)
    kv_transfer_params: dict[str, Any] | None = None


def _error(status, message):
    kind = "BadRequestError" if status == 400 else "InternalServerError"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}


class Publisher:
    """`old` is as up to release 0.23: events are lists, hashes bytes, and replays have no topic."""

    def __init__(self, old=False, buffer_steps=10_000):
        self.old, self.is_deaf, self._buffer_steps = old, False, buffer_steps
        self.hashes, self._sent = [], []

    @asynccontextmanager
    async def running(self):
        context = zmq.asyncio.Context.instance()
        with context.socket(zmq.XPUB) as self._pub, context.socket(zmq.ROUTER) as self._router:
            self._pub.linger = self._router.linger = 0
            sockets = self._pub, self._router
            self.ports = [each.bind_to_random_port("tcp://127.0.0.1") for each in sockets]
            async with in_background(self._replay()):
                yield self

    async def await_subscriber(self):
        await self._pub.recv()

    def config(self, host="*"):
        endpoint, replay = (f"tcp://{host}:{port}" for port in self.ports)
        return {"enable_kv_cache_events": True, "endpoint": endpoint, "replay_endpoint": replay}

    async def store(self, tokens, salt=None):
        """Publishes the prompt's blocks. Returns how many tokens were already cached."""
        chain = [None]
        for end in range(BLOCK_SIZE, len(tokens) + 1, BLOCK_SIZE):
            digest = sha256(repr((salt, tokens[:end])).encode()).digest()
            chain.append(digest if self.old else int.from_bytes(digest[:8]))
        held = sum(each in self.hashes for each in chain[1:])
        if new := chain[1 + held :]:
            self.hashes += new
            keys = [[salt] if salt and not held + n else None for n in range(len(new))]
            await self.publish(
                "BlockStored",
                block_hashes=new,
                parent_block_hash=chain[held],
                token_ids=tokens[held * BLOCK_SIZE : (held + len(new)) * BLOCK_SIZE],
                block_size=BLOCK_SIZE,
                lora_id=None,
                medium="GPU",
                lora_name=None,
                extra_keys=keys,
            )
        return held * BLOCK_SIZE

    async def evict(self, count):
        self.hashes, gone = self.hashes[:-count], self.hashes[-count:]
        await self.publish("BlockRemoved", block_hashes=gone, medium="GPU")

    async def publish(self, kind, **fields):
        event = [kind, *fields.values()] if self.old else {"type": kind, **fields}
        frames = [len(self._sent).to_bytes(8), msgspec.msgpack.encode([time.time(), [event], 0])]
        self._sent.append(frames)
        if not self.is_deaf:
            await self._pub.send_multipart([b"", *frames])

    async def _replay(self):
        while True:
            client, empty, start = await self._router.recv_multipart()
            first = max(int.from_bytes(start), len(self._sent) - self._buffer_steps)
            for frames in *self._sent[first:], [(-1).to_bytes(8, signed=True), b""]:
                await self._router.send_multipart([client, empty, *[b""] * (not self.old), *frames])


class Vllm:
    def __init__(
        self, model, has_nixl=False, old=False, root=None, api_key=None, port=None, uds=None
    ):
        self._uds = uds
        self.bodies, self.num_running, self.num_foreign, self.num_aborted = [], 0, 0, 0
        self.is_dead, self.failure, self.events = False, None, Publisher(old)
        self.max_logprobs, self.is_overloaded = 20, False
        self.spoil_logprobs = lambda logprobs: logprobs
        self.tokens_allowed = None  # If set, streams pause after this many more tokens.
        self._model, self._root, self._has_nixl = model, root or str(model), has_nixl
        self._api_key, self._port = api_key, port or free_ports(1)[0]
        self._tokenizer = load_text_files(find_model(str(model), weights=False)).tokenizer
        self.url = f"http://127.0.0.1:{self._port}"

    async def __aenter__(self):
        self._stack = AsyncExitStack()
        enter, app = self._stack.enter_async_context, web.Application()
        self._engine = await enter(running_engine(self._model, engine="builtin"))
        await enter(self.events.running())
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
                web.get("/v1/models", self._models),
                *[web.get("/kv_event_sources", self._sources)] * (not self.events.old),
                web.post("/tokenize", self._tokenize),
                web.post("/detokenize", self._detokenize),
                web.post("/v1/completions", self._complete),
            ]
        )
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.001)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        if self._uds:
            await web.UnixSite(runner, self._uds).start()
        else:
            await web.TCPSite(runner, "127.0.0.1", self._port).start()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    kill = __aexit__

    async def _health(self, _):
        return web.Response(status=503 if self.is_dead else 200)

    async def _metrics(self, _):
        labels, running = 'engine="0",model_name="served"', self.num_running + self.num_foreign
        cache = f'block_size="{BLOCK_SIZE}",cache_dtype="auto",num_gpu_blocks="{NUM_BLOCKS}"'
        lines = [
            "# TYPE vllm:num_requests_running gauge",
            f"vllm:num_requests_running{{{labels}}} {running:.1f}",
            f"vllm:num_requests_waiting{{{labels}}} 0.0",
            f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} 77.0',
            f"vllm:kv_cache_usage_perc{{{labels}}} {running / 100}",
            f"vllm:cache_config_info{{{cache}}} 1.0",
            *[f"vllm:nixl_num_failed_transfers_total{{{labels}}} 0.0"] * self._has_nixl,
        ]
        return web.Response(text="\n".join(lines) + "\n")

    async def _models(self, http):
        if self._api_key and http.headers.get("authorization") != f"Bearer {self._api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        card = {"id": "served", "root": self._root, "parent": None, "max_model_len": MAX_MODEL_LEN}
        return web.json_response({"object": "list", "data": [card]})

    async def _sources(self, _):
        return web.json_response({"0": self.events.config() | {"topic": "", "hwm": 100_000}})

    async def _tokenize(self, http):
        body = await http.json()
        adds = body.get("add_special_tokens", True)
        tokens = self._tokenizer.encode(body["prompt"], add_special_tokens=adds).ids
        return web.json_response({"count": len(tokens), "tokens": tokens})

    async def _detokenize(self, http):
        return web.json_response({"prompt": self._tokenizer.decode((await http.json())["tokens"])})

    async def _complete(self, http):
        self.bodies.append(await http.json())
        try:
            body = Completion.model_validate_json(await http.read())
        except ValidationError as errors:
            error = errors.errors()[0]
            return web.json_response(_error(400, f"{error['loc'][0]}: {error['msg']}"), status=400)
        if (body.logprobs or 0) > self.max_logprobs:
            return web.json_response(_error(400, "too many logprobs"), status=400)
        if self.is_overloaded:
            return web.json_response(_error(503, "too many requests"), status=503)
        assert body.model == "served"
        assert body.min_tokens <= body.max_tokens <= MAX_MODEL_LEN - len(body.prompt)
        self.num_running += 1
        try:
            await self.events.store(body.prompt, body.cache_salt)
            return await (self._stream(http, body) if body.stream else self._prefill(body))
        except (asyncio.CancelledError, ConnectionError):
            self.num_aborted += 1
            raise
        finally:
            self.num_running -= 1

    async def _prefill(self, body):
        assert (body.max_tokens, body.kv_transfer_params["do_remote_decode"]) == (1, True)
        await self._wait_until_allowed()
        if self.failure:
            return web.json_response(_error(500, self.failure), status=500)
        params = {"do_remote_prefill": True, "do_remote_decode": False, "remote_host": "127.0.0.1"}
        params |= {"remote_block_ids": [[3, 1]], "remote_request_id": secrets.token_hex(4)}
        _LEASES[params["remote_request_id"]] = params, body.prompt
        choice = {"index": 0, "text": "", "token_ids": [5], "finish_reason": "length"}
        return web.json_response({"choices": [choice], "kv_transfer_params": params})

    async def _stream(self, http, body):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(http)
        if params := body.kv_transfer_params:
            assert _LEASES.pop(params["remote_request_id"]) == (params, body.prompt)
        outputs = []
        await self._engine.generate(_request(body), outputs.append)
        for index, output in enumerate(outputs):
            await self._wait_until_allowed()
            if self.failure == "abort":
                choice = {"index": 0, "text": "", "token_ids": [], "finish_reason": "abort"}
                await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
                break
            if self.failure and (params or self.failure != "the KV did not load"):
                await response.write(f"data: {json.dumps(_error(500, self.failure))}\n\n".encode())
                break
            choice = {"index": 0, "text": "", "finish_reason": output.finish_reason}
            choice["logprobs"] = self.spoil_logprobs(_logprobs(body, output))
            choice["token_ids"] = output.tokens if body.return_token_ids else None
            has_prompt = not index and (body.echo or body.return_token_ids)
            choice["prompt_token_ids"] = body.prompt if has_prompt else None
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    async def _wait_until_allowed(self):
        while self.tokens_allowed == 0 and not self.failure:  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        if self.tokens_allowed:
            self.tokens_allowed -= 1


def _request(body):
    assert body.ignore_eos, "otherwise the model's own end would count"
    sampling = body.model_dump(include=set(Sampling.__dataclass_fields__))
    ((kind, text),) = (body.structured_outputs or {None: None}).items()
    return Request(
        secrets.token_hex(4),
        body.prompt,
        Sampling(**sampling),
        body.max_tokens,
        frozenset(body.stop_token_ids),
        min_tokens=body.min_tokens,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        grammar=_grammar(kind, text) if kind else "",
        num_logprobs=body.logprobs,
        scores_prompt=body.echo,
    )


def _grammar(kind, text):
    """In llguidance's JSON form, which is the one that Baton's engine takes."""
    grammar = grammar_from(_FORMATS[kind], text)
    is_json = grammar.startswith("{")
    return grammar if is_json else json.dumps({"grammars": [{"lark_grammar": grammar}]})


def _logprobs(body, output):
    """Each token's own entry comes first among its candidates, whatever its rank."""
    if body.logprobs is None:
        return None
    assert body.return_tokens_as_token_ids
    pairs = [*zip(output.tokens, output.scores.tokens, strict=True)]
    if body.echo and output.prompt and not body.return_token_ids:
        pairs = [*zip(body.prompt, [None, *output.scores.prompt], strict=True), *pairs]

    def candidates(token, score):
        found = {token: score.logprob} | dict(
            zip(score.top_tokens, score.top_logprobs, strict=True)
        )
        return {f"token_id:{each}": float(logprob) for each, logprob in found.items()}

    return {
        "tokens": [f"token_id:{token}" for token, _ in pairs],
        "token_logprobs": [score and float(score.logprob) for _, score in pairs],
        "top_logprobs": [score and candidates(token, score) for token, score in pairs],
    }


async def _serve(model, *flags):
    """Acts as `vllm serve MODEL --uds FILE --kv-events-config JSON`, without the IPC events."""
    given = dict(zip(flags[::2], flags[1::2], strict=True))
    assert json.loads(given["--kv-events-config"])["endpoint"].startswith("ipc://")
    async with Vllm(model, uds=given["--uds"], api_key=os.environ.get("VLLM_API_KEY")):
        await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
