"""Checks that a model is supported and fits in memory and on disk, without loading its weights.

For a hub id, only the config and tokenizer are downloaded, and sizes come from the hub. If the
weights are on disk and the model has a family, each tensor is checked against the config.
"""

import asyncio
import errno
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from baton.cli.doctor.finding import Finding, failure_from_error, format_size, pluralize
from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.formats.tensor_index import TensorIndex
from baton.engine.loading.choice import Decoder, TransformersDecoder, choose_decoder
from baton.engine.loading.devices import quantization_of, usable_gpus
from baton.engine.loading.shared_weights import can_share
from baton.engine.loading.sizing import capacity_of, count_blocks, spec_for
from baton.engine.loading.speculation import DraftModel
from baton.engine.models.architecture import Architecture
from baton.engine.models.dummy_weights import dummy_dtype
from baton.engine.models.encoder import is_encoder, require_stated_task
from baton.engine.ranks.topology import Topology
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.kernels.dtypes import DTYPES
from baton.kernels.layout import KvLayout
from baton.kernels.matrices import INT8
from baton.runtime.errors import ModelError, SetupError, Unavailable
from baton.runtime.host import resources
from baton.runtime.host.registry import MemoryBudget
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles, find_model, is_on_disk, measure_on_hub
from baton.runtime.model_files.overrides import load_served_text
from baton.runtime.settings.commands import (
    EncoderSettings,
    EngineSettings,
    KvWorkerSettings,
    ServeSettings,
)
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.supervisor.placement import share_memory
from baton.task_worker.encoders.loading import examine_encoder

_FIX_FILE = "fix that file, or download it again"
_DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)


@dataclass(frozen=True, slots=True)
class ModelNeeds:
    layout: KvLayout
    max_positions: int
    weight_bytes: int
    download_bytes: int
    is_packed: bool = True  # False on the transformers back end, whose weights are never shared.


@dataclass(frozen=True, slots=True)
class HostCapacity:
    memory_bytes: int
    available_bytes: int
    disk_bytes: int


def examine_model(settings: ServeSettings, model: str) -> list[Finding]:
    worker = KvWorkerSettings.take_from(settings, model=model)
    if settings.uses_external_engine:
        return [examine_external_engine(worker)]
    try:
        files = find_model(model, settings.revision, weights=False)
        if is_encoder(files) or settings.runner == "pooling":
            if settings.runner != "pooling":
                require_stated_task(files)
            return [judge_encoder(settings)]
        decoder = choose_decoder(worker, files)
        text_files = load_served_text(files, worker)
        formats = ModelTokenizer(text_files).describe_formats()
        weight_bytes, download_bytes = _sizes(worker, files, decoder)
    except SetupError as error:
        if model == DEFAULT_MODEL and not settings.model and _is_hub_unreachable(error):
            message = f"the hub is unreachable, so the default model, {model}, is not checked"
            return [Finding("note", "model", f"{message}; `baton doctor FOLDER` checks your own")]
        return [failure_from_error("model", error, _FIX_FILE)]
    path = decoder.notice if isinstance(decoder, TransformersDecoder) else "on the native path"
    supported = "; ".join(filter(None, [f"{model} is supported, {path}", formats]))
    findings = [Finding("ok", "model", supported)]
    if isinstance(decoder, TransformersDecoder):
        message = "on that path, its tensors are compared with its config only as they load"
        findings.append(Finding("note", "model", message))
    if not text_files.chat_template:
        message = "it has no chat template, so only completions work"
        findings.append(Finding("warning", "model", message, "give one with --chat-template"))
    weight_bytes *= Topology.of(worker).split.copies
    if draft := settings.speculative_config.model:
        try:
            draft_bytes, missing_bytes = _sizes(*DraftModel(worker, text_files).found)
        except SetupError as error:
            return [*findings, failure_from_error("model", error, _FIX_FILE)]
        message = (
            f"the draft {draft} has the same tokenizer, and {format_size(draft_bytes)} of weights"
        )
        findings.append(Finding("ok", "model", message))
        weight_bytes, download_bytes = weight_bytes + draft_bytes, download_bytes + missing_bytes
    sizes, is_packed = (weight_bytes, download_bytes), not isinstance(decoder, TransformersDecoder)
    needs = ModelNeeds(decoder.layout, decoder.max_positions, *sizes, is_packed)
    free_bytes, disk_bytes = psutil.virtual_memory().available, shutil.disk_usage(files.path).free
    host = HostCapacity(resources.memory_bytes(), free_bytes, disk_bytes)
    return [*findings, *judge_fit(settings, needs, host)]


def judge_encoder(settings: EncoderSettings) -> Finding:
    try:
        examined = examine_encoder(settings)
    except SetupError as error:
        return failure_from_error("model", error, _FIX_FILE)
    spec = examined.spec
    kind = "a reranker" if spec.card.task == "rerank" else "an embedding model"
    message = (
        f"{settings.model} is supported, as {kind} for up to {spec.max_tokens:,} tokens, "
        f"with {format_size(examined.weight_bytes)} of weights"
    )
    if examined.kv_bytes:
        message += f" and {format_size(examined.kv_bytes)} of KV, on the native path"
    return Finding("ok", "model", message)


def _is_hub_unreachable(error: SetupError) -> bool:
    is_disks_fault = getattr(error.__cause__, "errno", None) in _DISK_ERRORS
    return str(error).startswith("cannot download") and not is_disks_fault


def _sizes(settings: EngineSettings, files: ModelFiles, decoder: Decoder) -> tuple[int, int]:
    """Returns the bytes that the weights take in memory, and the bytes still to download."""
    assert settings.model
    if settings.engine == "mock":
        return 0, 0
    if isinstance(decoder, TransformersDecoder):
        return _sizes_on_transformers(settings, settings.model, files, decoder)
    if settings.load_format == "dummy":
        program = decoder.architecture.dummy_program(dummy_dtype(files, settings.dtype))
        return program.num_bytes(quantization_of(settings)), 0
    return _weight_sizes(settings, settings.model, files, decoder.architecture)


def _weight_sizes(
    settings: EngineSettings, model: str, files: ModelFiles, architecture: Architecture
) -> tuple[int, int]:
    try:
        checkpoint = Checkpoint(files, architecture.quant_method, settings.dtype, lambda _: None)
    except ModelError:
        if is_on_disk(model) or isinstance(files, GgufModel):
            raise
        if not (hub := measure_on_hub(model, settings.revision)).missing_bytes:
            raise
        # The weights are not downloaded, so their size is estimated from the config and the hub.
        num_bytes, is_float = hub.file_bytes, not architecture.quant_method
        if settings.quantization == "int8" and is_float:
            num_bytes = round(architecture.num_weights * INT8.bytes_per_weight)
        elif settings.dtype == "float32" or (settings.dtype != "auto" and is_float):
            num_bytes = architecture.num_weights * DTYPES[settings.dtype].itemsize
        return num_bytes, hub.missing_bytes
    return architecture.program(checkpoint).num_bytes(quantization_of(settings)), 0


def _sizes_on_transformers(
    settings: EngineSettings, model: str, files: ModelFiles, decoder: TransformersDecoder
) -> tuple[int, int]:
    from baton.engine.transformers_backend.weights import choose_dtype  # It imports torch.

    gpu, download_bytes = next(iter(usable_gpus(settings)), None), 0
    dtype = DTYPES[choose_dtype(decoder.architecture, settings.dtype, gpu)]
    try:
        TensorIndex(files)  # This raises if a file is missing or damaged.
    except ModelError:
        if is_on_disk(model):
            raise
        if not (download_bytes := measure_on_hub(model, settings.revision).missing_bytes):
            raise
    return decoder.architecture.num_weights * dtype.itemsize, download_bytes


def judge_fit(settings: ServeSettings, needs: ModelNeeds, host: HostCapacity) -> Iterator[Finding]:
    yield _judge_memory(settings, needs, host)
    if needs.download_bytes:
        message = f"the download takes {format_size(needs.download_bytes)}, "
        message += f"and the hub's cache has {format_size(host.disk_bytes)} free"
        if needs.download_bytes > host.disk_bytes:
            yield Finding("failure", "disk", message, "free some, or set HF_HOME to a larger disk")
        else:
            yield Finding("ok", "disk", message)


def _judge_memory(settings: ServeSettings, needs: ModelNeeds, host: HostCapacity) -> Finding:
    layout, weight_bytes = needs.layout, needs.weight_bytes
    weights = f"{format_size(weight_bytes)} of weights"
    num_workers = settings.num_prefill + settings.decode
    num_sharers = num_workers if needs.is_packed and can_share(settings, weight_bytes) else 1
    try:
        if usable_gpus(settings):
            message = f"each worker has {weights}, and sizes its KV pool as it starts"
            return Finding("note", "fit", message)
        host_bytes = max(resources.host_memory_bytes(), host.memory_bytes)
        budget = MemoryBudget(host.memory_bytes, host_bytes, unreserved_bytes=host.memory_bytes)
        each = share_memory(settings)
        spec = spec_for(each, layout)
        num_blocks = count_blocks(
            each,
            layout,
            needs.max_positions,
            weight_bytes,
            budget,
            num_sharers=num_sharers,
            spec=spec,
        )
        capacity = capacity_of(each, needs.max_positions, num_blocks, spec)
    except SetupError as error:
        return failure_from_error("fit", error, "raise it, or leave it unset")
    pool_bytes = capacity.num_blocks * layout.block_bytes
    total_bytes = num_workers // num_sharers * weight_bytes + num_workers * pool_bytes
    weights += " between them," * (num_sharers > 1)
    message = (
        f"{pluralize(num_workers, 'worker')} with {weights} and a KV pool of "
        f"{format_size(pool_bytes)} ({capacity.pool_tokens:,} tokens) each: "
        f"{format_size(total_bytes)} of {format_size(host.memory_bytes)}"
    )
    shrink = "lower --kv-cache-tokens, --prefill or --decode"
    # Each worker checks --kv-cache-tokens against the whole machine, so only this checks the sum.
    if total_bytes > host.memory_bytes:
        return Finding("failure", "fit", message, shrink)
    if total_bytes > host.available_bytes:
        message += f", but only {format_size(host.available_bytes)} is free now"
        return Finding("warning", "fit", message, f"stop other programs, or {shrink}")
    longest = f"the longest sequence is {capacity.max_model_len:,} ({capacity.limited_by})"
    return Finding("ok", "fit", f"{message}; {longest}")


def examine_external_engine(settings: KvWorkerSettings) -> Finding:
    """Checks that a vLLM or llama.cpp server is usable, without generating anything."""
    try:
        return asyncio.run(_examine_server(settings))
    except SetupError as error:
        return failure_from_error("model", error, "check --model and --engine-url")


async def _examine_server(settings: KvWorkerSettings) -> Finding:
    from baton.worker.adapters.connect import connect_engine, load_expected_model
    from baton.worker.adapters.engine_supervisor import parse_command
    from baton.worker.adapters.server import Server

    expected = load_expected_model(settings, "decode")
    if not (url := settings.engine_url):
        parse_command(settings.engine_command or "")
        return Finding("note", "model", f"{expected.source} has a tokenizer; no server was started")
    async with Server(url, settings.engine_api_key) as server:
        try:
            info = (await connect_engine(server, expected, settings, "decode")).info
        except Unavailable as error:
            problem = f"there is no healthy server at {url} ({error})"
            return Finding("failure", "model", problem, "start it")
    message = f"{url} serves {expected.source}, for up to {info.max_model_len:,} tokens"
    return Finding("ok", "model", message)
