"""Connects to an external server, and checks that it matches the worker's settings.

The server gets only token ids, and the frontend still handles templates, stop strings and tools. So
the worker needs `--model` for the tokenizer and the template, though it fetches no safetensors. A
server with another model or tokenizer is refused.
"""

import asyncio
from collections.abc import Awaitable, Callable

from baton.engine.models.tasks import require_generator
from baton.runtime.cards import Fingerprint, ModelCard, Role
from baton.runtime.errors import EngineError, ModelError, RequestError, SettingsError
from baton.runtime.model_files.locate import default_names, find_description
from baton.runtime.model_files.overrides import load_served_text
from baton.runtime.settings.commands import EngineSettings, KvWorkerSettings
from baton.runtime.settings.speculation import SpeculativeConfig
from baton.worker.adapters.engine import ExternalEngine
from baton.worker.adapters.llamacpp import LlamaCppAdapter
from baton.worker.adapters.protocol import Adapter, ExpectedModel
from baton.worker.adapters.server import Server
from baton.worker.adapters.vllm import VllmAdapter

_ADAPTERS: dict[str, Callable[[Server, ExpectedModel, KvWorkerSettings], Awaitable[Adapter]]] = {
    "llamacpp": LlamaCppAdapter.connect,
    "vllm": VllmAdapter.connect,
}
PROBE_TEXT = "The quick brown fox passed the baton in 1987, unbelievably: naïve 你好"
_NUM_SAMPLED_IDS = 256
_CONNECT_TIMEOUT_S = 30.0
_SPECULATION_FLAGS = {"vllm": "--speculative-config", "llamacpp": "--model-draft or --spec-type"}
# These settings would have no effect, since the server has its own flags for them.
_BUILTIN_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "kv_cache_distributed_size", "nnodes"),
    *("quantization", "dtype", "kernels", "device", "host_cache_size", "disk_cache_dir"),
    *("gpu_memory_utilization", "enforce_eager", "max_num_batched_tokens", "kv_cache_dtype"),
    *("hf_overrides", "load_format"),
)


def load_expected_model(settings: KvWorkerSettings, role: Role) -> ExpectedModel:
    """Checks the settings and loads the tokenizer, which blocks. Any architecture is accepted."""
    engine = f"--engine {settings.engine}"
    if settings.model is None:
        raise SettingsError(f"{engine} needs --model too, for its tokenizer and template")
    if bool(settings.engine_url) == bool(settings.engine_command):
        raise SettingsError(f"{engine} needs either --engine-url or --engine-command")
    if role == "prefill" and settings.engine == "llamacpp":
        raise SettingsError("llama-server cannot transfer KV, so it can only be a decode worker")
    if settings.runner == "pooling":
        raise SettingsError(f"{engine} only generates; for --runner pooling, use Baton's engine")
    if settings.engine == "llamacpp" and not settings.enable_prefix_caching:
        raise SettingsError("llama-server shares its cache; leave out --no-enable-prefix-caching")
    if settings.speculative_config != SpeculativeConfig():
        raise SettingsError(
            f"--speculative-config is for Baton's own engine; with {engine}, give the server its "
            f"own {_SPECULATION_FLAGS[settings.engine]}"
        )
    for name in _BUILTIN_ONLY:
        if getattr(settings, name) != EngineSettings.model_fields[name].default:
            problem = f"--{name.replace('_', '-')} is for Baton's own engine"
            raise SettingsError(f"{problem}; with {engine}, set it on the server")
    files = find_description(settings.model, settings.revision)
    require_generator(files)
    text_files = load_served_text(files, settings)
    names = settings.served_model_name or default_names(settings.model)
    return ExpectedModel(settings.model, names, files, text_files)


async def connect_engine(
    server: Server, expected: ExpectedModel, settings: KvWorkerSettings, role: Role
) -> ExternalEngine:
    """Builds an engine on a healthy server. The caller must then run and calibrate it."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            adapter = await _ADAPTERS[settings.engine](server, expected, settings)
            await _compare_tokenizers(adapter, expected, server.url)
    except (EngineError, RequestError, TimeoutError) as error:
        raise SettingsError(
            f"cannot use {server.url} as {settings.engine} ({str(error) or 'timed out'}); "
            "check --engine and --engine-url"
        ) from error
    info = adapter.info
    if role == "prefill" and info.handoff == "none":
        raise SettingsError(f"{server.url} has no NixlConnector; give it --kv-transfer-config")
    if (max_model_len := settings.max_model_len or 0) > info.max_model_len:
        problem = f"--max-model-len is {max_model_len}, but {server.url} takes {info.max_model_len}"
        raise SettingsError(f"{problem}; lower it, or give the server a longer context")
    card = ModelCard(
        names=expected.names,
        source=expected.source,
        max_model_len=max_model_len or info.max_model_len,
        vocab_size=info.vocab_size,
        fingerprint=Fingerprint(info.weights, "", "", info.kv_dtype, info.block_size),
        tokenizer=expected.text_files.tokenizer_digest,
        layout=settings.engine,
        text=expected.text_files.digest,
    )
    return ExternalEngine(server, adapter, card, expected.text_files.tokenizer)


async def _compare_tokenizers(adapter: Adapter, expected: ExpectedModel, url: str) -> None:
    """Compares both directions: encoding a text, and decoding ids from across the vocabulary."""
    tokenizer = expected.text_files.tokenizer
    size = min(expected.text_files.num_token_ids, adapter.info.vocab_size)
    spread = range(size - 1, -1, -max(1, size // _NUM_SAMPLED_IDS))
    added = tokenizer.get_added_tokens_decoder()
    ids = [n for n in spread if n not in added and tokenizer.decode([n]).strip().isalnum()]
    ours = tokenizer.encode(PROBE_TEXT, add_special_tokens=False).ids
    if (theirs := await adapter.tokenize(PROBE_TEXT)) != ours:
        difference = f"it encodes a test text as {theirs[:8]}..., and not as {ours[:8]}..."
    elif "".join((await adapter.detokenize(ids)).split()) != "".join(tokenizer.decode(ids).split()):
        difference = "it decodes some token ids to different text"
    else:
        return
    raise ModelError(
        f"the tokenizer of {url} is not that of {expected.source}: {difference}; "
        "give the server's model as --model, or its tokenizer as --tokenizer"
    )
