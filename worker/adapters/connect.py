"""From settings and a server to an engine. Whatever disagrees between them is refused here."""

import asyncio
from collections.abc import Awaitable, Callable

from baton.engine.models.tasks import require_generator
from baton.runtime.cards import Fingerprint, ModelCard, Role
from baton.runtime.errors import EngineError, ModelError, RequestError, SettingsError
from baton.runtime.model_files.locate import default_names, find_description
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.settings.commands import EngineSettings, KvWorkerSettings
from baton.worker.adapters.dialect import Dialect, Expected
from baton.worker.adapters.engine import ExternalEngine
from baton.worker.adapters.llamacpp import LlamaCpp
from baton.worker.adapters.server import Server
from baton.worker.adapters.vllm import Vllm

_DIALECTS: dict[str, Callable[[Server, Expected, KvWorkerSettings], Awaitable[Dialect]]] = {
    "llamacpp": LlamaCpp.meet,
    "vllm": Vllm.meet,
}
PROBE = "The quick brown fox passed the baton in 1987, unbelievably: naïve 你好"
_NUM_SAMPLED_IDS = 256
_MEETING_TIMEOUT_S = 30.0
# The server has its own flags for these, and Baton's would go unheeded.
_BUILTIN_ONLY = (
    *("tensor_parallel_size", "pipeline_parallel_size", "kv_cache_distributed_size", "nnodes"),
    *("quantization", "dtype", "kernels", "device", "host_cache_size", "disk_cache_dir"),
    *("gpu_memory_utilization", "enforce_eager", "max_num_batched_tokens"),
)


def expect_model(settings: KvWorkerSettings, role: Role) -> Expected:
    """Blocks while it fetches the tokenizer. The architecture is the server's business."""
    engine = f"--engine {settings.engine}"
    if settings.model is None:
        raise SettingsError(f"{engine} needs --model too, for its tokenizer and template")
    if bool(settings.engine_url) == bool(settings.engine_command):
        raise SettingsError(f"{engine} needs either --engine-url or --engine-command")
    if role == "prefill" and settings.engine == "llamacpp":
        raise SettingsError("llama-server hands over no KV, so it can only be a decode worker")
    for name in _BUILTIN_ONLY:
        if getattr(settings, name) != EngineSettings.model_fields[name].default:
            flag = f"--{name.replace('_', '-')}"
            raise SettingsError(f"{flag} is for Baton's own engine; with {engine}, tell the server")
    files = find_description(settings.model, settings.revision)
    require_generator(files)
    text_files = load_text_files(files, settings.chat_template, settings.tokenizer)
    names = settings.served_model_name or default_names(settings.model)
    return Expected(settings.model, names, files, text_files)


async def adopt(
    server: Server, expected: Expected, settings: KvWorkerSettings, role: Role
) -> ExternalEngine:
    """Of a healthy server. The engine has yet to be run and calibrated."""
    try:
        async with asyncio.timeout(_MEETING_TIMEOUT_S):
            dialect = await _DIALECTS[settings.engine](server, expected, settings)
            await _compare_tokenizers(dialect, expected, server.url)
    except (EngineError, RequestError, TimeoutError) as error:
        raise SettingsError(
            f"{server.url} cannot be adopted as {settings.engine} ({str(error) or 'timed out'}); "
            "check --engine and --engine-url"
        ) from error
    facts = dialect.facts
    if role == "prefill" and facts.handoff == "none":
        raise SettingsError(f"{server.url} has no NixlConnector; give it --kv-transfer-config")
    if (asked := settings.max_model_len or 0) > facts.max_model_len:
        problem = f"--max-model-len is {asked}, but {server.url} takes {facts.max_model_len}"
        raise SettingsError(f"{problem}; lower it, or give the server a longer context")
    card = ModelCard(
        names=expected.names,
        source=expected.source,
        max_model_len=asked or facts.max_model_len,
        vocab_size=facts.vocab_size,
        fingerprint=Fingerprint(facts.weights, "", "", facts.kv_dtype, facts.block_size),
        tokenizer=expected.text_files.tokenizer_digest,
        layout=settings.engine,
        text=expected.text_files.digest,
    )
    return ExternalEngine(server, dialect, card)


async def _compare_tokenizers(dialect: Dialect, expected: Expected, url: str) -> None:
    """Both ways: a text's ids, and the text of ids from all over the vocabulary."""
    tokenizer = expected.text_files.tokenizer
    size = min(expected.text_files.num_token_ids, dialect.facts.vocab_size)
    spread = range(size - 1, -1, -max(1, size // _NUM_SAMPLED_IDS))
    added = tokenizer.get_added_tokens_decoder()
    ids = [n for n in spread if n not in added and tokenizer.decode([n]).strip().isalnum()]
    ours = tokenizer.encode(PROBE, add_special_tokens=False).ids
    if (theirs := await dialect.tokenize(PROBE)) != ours:
        difference = f"it makes {theirs[:8]}... of a text that is {ours[:8]}..."
    elif "".join((await dialect.detokenize(ids)).split()) != "".join(tokenizer.decode(ids).split()):
        difference = "it spells some ids otherwise"
    else:
        return
    raise ModelError(
        f"the tokenizer of {url} is not that of {expected.source}: {difference}; "
        "give the server's model as --model, or its tokenizer as --tokenizer"
    )
