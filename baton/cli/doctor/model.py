"""Whether a model is supported and fits, by a worker's own rules but without its weights."""

import errno
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from baton.cli.doctor.finding import Finding, counted, from_refusal, size
from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.loading.devices import quantization_of, usable_gpus
from baton.engine.loading.sizing import capacity_of, count_blocks, plan_layout
from baton.engine.models.encoder import is_encoder, require_stated_task
from baton.engine.models.families import read_architecture
from baton.engine.models.family import Architecture
from baton.engine.ranks.topology import Topology
from baton.kernels.layout import KvLayout
from baton.kernels.matrices import INT8
from baton.kernels.spec import DTYPES
from baton.runtime.errors import ModelError, SetupError
from baton.runtime.host import resources
from baton.runtime.host.registry import MemoryBudget
from baton.runtime.model_files.gguf import GgufModel
from baton.runtime.model_files.locate import ModelFiles, find_model, is_on_disk, measure_on_hub
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.settings.commands import (
    EncoderSettings,
    KvWorkerSettings,
    LLMSettings,
    ServeSettings,
)
from baton.runtime.settings.engine import EngineSection
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.supervisor.placement import share_memory
from baton.task_worker.encoders.loading import examine_encoder

_DISK_ERRORS = (errno.EACCES, errno.EDQUOT, errno.ENOSPC, errno.ENOTDIR, errno.EROFS)


@dataclass(frozen=True, slots=True)
class Needs:
    layout: KvLayout
    max_positions: int
    weight_bytes: int
    download_bytes: int


@dataclass(frozen=True, slots=True)
class Room:
    memory_bytes: int
    available_bytes: int
    disk_bytes: int


def examine_model(settings: ServeSettings, model: str) -> list[Finding]:
    try:
        files = find_model(model, settings.revision, weights=False)
        if is_encoder(files):
            require_stated_task(files)
            return [judge_encoder(settings)]
        architecture = read_architecture(files)
        layout, topology = (
            plan_layout(settings, architecture.spec),
            Topology.of(KvWorkerSettings.take_from(settings)),
        )
        topology.check(architecture.spec, layout)
        text_files = load_text_files(files, settings.chat_template, settings.tokenizer)
        weight_bytes, download_bytes = _weigh(settings, model, files, architecture)
    except SetupError as error:
        if model == DEFAULT_MODEL and not settings.model and _is_hub_unreachable(error):
            message = f"the hub is out of reach, so the default, {model}, goes unchecked"
            return [Finding("note", "model", f"{message}; `baton doctor FOLDER` checks your own")]
        return [from_refusal("model", error, otherwise="mend that file, or fetch it again")]
    findings = [Finding("ok", "model", f"{model} is supported")]
    if not text_files.chat_template:
        message = "it has no chat template, so only completions work"
        findings.append(Finding("warning", "model", message, "give one with --chat-template"))
    weight_bytes *= topology.split.copies
    needs = Needs(layout, architecture.max_positions, weight_bytes, download_bytes)
    available_bytes = psutil.virtual_memory().available
    room = Room(resources.memory_bytes(), available_bytes, shutil.disk_usage(files.path).free)
    return [*findings, *judge_fit(settings, needs, room)]


def judge_encoder(settings: EncoderSettings) -> Finding:
    try:
        recipe, _ = examine_encoder(settings)
    except SetupError as error:
        return from_refusal("model", error, otherwise="mend that file, or fetch it again")
    kind = "a reranker" if recipe.card.task == "rerank" else "an embedding model"
    message = (
        f"{settings.model} is supported, as {kind} for up to {recipe.max_tokens:,} tokens, "
        f"with {size(4 * recipe.config.num_weights)} of weights"
    )
    return Finding("ok", "model", message)


def _is_hub_unreachable(error: SetupError) -> bool:
    is_disks_fault = getattr(error.__cause__, "errno", None) in _DISK_ERRORS
    return str(error).startswith("cannot download") and not is_disks_fault


def _weigh(
    settings: LLMSettings, model: str, files: ModelFiles, architecture: Architecture
) -> tuple[int, int]:
    """The bytes that the weights take in memory, and those still to download."""
    if settings.engine == "mock":
        return 0, 0
    try:
        checkpoint = Checkpoint(files, architecture.quant_method, settings.dtype, lambda _: None)
    except ModelError:
        if is_on_disk(model) or isinstance(files, GgufModel):
            raise
        if not (hub := measure_on_hub(model, settings.revision)).missing_bytes:
            raise
        return _estimate(settings, architecture, hub.file_bytes), hub.missing_bytes
    return architecture.weights(checkpoint).num_bytes(quantization_of(settings)), 0


def _estimate(settings: EngineSection, architecture: Architecture, file_bytes: int) -> int:
    """From the config and the size of the files, for weights that are not here yet."""
    if settings.quantization == "int8" and not architecture.quant_method:
        return round(architecture.num_weights * INT8.bytes_per_weight)
    if settings.dtype == "float32" or (settings.dtype != "auto" and not architecture.quant_method):
        return architecture.num_weights * DTYPES[settings.dtype].itemsize
    return file_bytes


def judge_fit(settings: ServeSettings, needs: Needs, room: Room) -> Iterator[Finding]:
    yield _judge_memory(settings, needs, room)
    if needs.download_bytes:
        message = f"the download takes {size(needs.download_bytes)}, "
        message += f"and the hub's cache has {size(room.disk_bytes)} free"
        if needs.download_bytes > room.disk_bytes:
            yield Finding("failure", "disk", message, "free some, or set HF_HOME to a larger disk")
        else:
            yield Finding("ok", "disk", message)


def _judge_memory(settings: ServeSettings, needs: Needs, room: Room) -> Finding:
    layout, weight_bytes = needs.layout, needs.weight_bytes
    try:
        if usable_gpus(settings):
            message = (
                f"each worker has {size(weight_bytes)} of weights, and sizes its pool as it starts"
            )
            return Finding("note", "fit", message)
        host_bytes = max(resources.host_memory_bytes(), room.memory_bytes)
        budget = MemoryBudget(room.memory_bytes, host_bytes, unreserved_bytes=room.memory_bytes)
        each = share_memory(settings)
        num_blocks = count_blocks(each, layout, needs.max_positions, weight_bytes, budget)
        capacity = capacity_of(each, needs.max_positions, num_blocks)
    except SetupError as error:
        return from_refusal("fit", error, otherwise="raise it, or leave it unset")
    num_workers = settings.prefill + settings.decode
    pool_bytes = capacity.num_blocks * layout.block_bytes
    total_bytes = num_workers * (weight_bytes + pool_bytes)
    message = (
        f"{counted(num_workers, 'worker')} with {size(weight_bytes)} of weights and a KV pool of "
        f"{size(pool_bytes)} ({capacity.num_blocks * layout.block_size:,} tokens) each: "
        f"{size(total_bytes)} of {size(room.memory_bytes)}"
    )
    shrink = "lower --kv-cache-tokens, --prefill or --decode"
    # A worker holds --kv-cache-tokens against the whole machine, knowing nothing of the others.
    if total_bytes > room.memory_bytes:
        return Finding("failure", "fit", message, shrink)
    if total_bytes > room.available_bytes:
        message += f", but only {size(room.available_bytes)} is free now"
        return Finding("warning", "fit", message, f"stop other programs, or {shrink}")
    longest = f"the longest sequence is {capacity.max_model_len:,} ({capacity.limited_by})"
    return Finding("ok", "fit", f"{message}; {longest}")
