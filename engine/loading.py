"""From settings to an engine that is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from typing import Any

from baton.engine.backend import Backend
from baton.engine.builtin import BuiltinEngine
from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.mock import MockBackend
from baton.engine.model_backend import ModelBackend
from baton.engine.models.families import read_architecture
from baton.engine.sizing import Capacity, plan_capacity, plan_layout
from baton.kernels.layout import KvMemory
from baton.kernels.model import Model
from baton.kernels.native.choice import NativeUnavailable, choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.spec import ModelSpec, Quantization
from baton.kernels.weights import Weights
from baton.runtime import machine
from baton.runtime.cards import Fingerprint, ModelCard
from baton.runtime.errors import SettingsError, SetupError, one_line
from baton.runtime.gguf import GgufModel
from baton.runtime.grammars import Grammars
from baton.runtime.model_files import default_names, find_model
from baton.runtime.settings import Settings
from baton.runtime.text_files import TextFiles, load_text_files


@dataclass(frozen=True, slots=True)
class Kernels:
    name: str
    instruction_set: str | None = None
    warning: str | None = None  # Why these are slower than this machine could be.


@dataclass(frozen=True, slots=True)
class Loaded:
    engine: BuiltinEngine
    backend: Backend
    text_files: TextFiles
    kernels: Kernels
    capacity: Capacity


def load_engine(settings: Settings, on_progress: Callable[[float], object]) -> Loaded:
    """Blocks until the weights are in memory. Whatever can be refused before that, is."""
    if settings.model is None:
        raise SettingsError("a worker needs a model; give --model a hub id or a path")
    files = find_model(settings.model, settings.revision, weights=False)
    architecture = read_architecture(files)
    text_files = load_text_files(files, settings.chat_template, settings.tokenizer)
    spec = architecture.spec
    layout = plan_layout(settings, spec)
    num_token_ids = min(text_files.num_token_ids, spec.vocab_size)

    def allocate(weight_bytes: int) -> tuple[Capacity, KvMemory]:
        capacity = plan_capacity(
            settings, layout, architecture.max_positions, weight_bytes, machine.memory_bytes()
        )
        return capacity, KvMemory(layout, capacity.num_blocks)

    backend: Backend
    if settings.engine == "mock":
        capacity, memory = allocate(weight_bytes=0)
        backend = MockBackend(memory, num_token_ids, settings.mock_speedup)
        kernels, digest, held_as = Kernels("mock"), "mock", "none"
    else:
        kernels, build = _choose_kernels(settings)
        if not isinstance(files, GgufModel):
            files = find_model(settings.model, settings.revision, weights=True)
        checkpoint = Checkpoint(files, architecture.scheme, settings.dtype, on_progress)
        weights, quantization = architecture.weights(checkpoint), quantization_of(settings)
        capacity, memory = allocate(weights.num_bytes(quantization))
        model = build(spec, weights, memory, settings.threads or machine.count_cores())
        backend = ModelBackend(model, memory, num_token_ids, architecture.max_positions)
        digest = _digest(checkpoint.tensors.digest(), replace(spec, rope=None))
        held_as = _describe(weights, quantization)
        on_progress(1)

    card = ModelCard(
        names=settings.served_model_name or default_names(settings.model),
        source=settings.model,
        max_model_len=capacity.max_model_len,
        vocab_size=spec.vocab_size,
        fingerprint=Fingerprint(
            digest, held_as, _digest(spec.rope), layout.dtype, layout.block_size
        ),
        tokenizer=text_files.tokenizer_digest,
        layout=layout.signature,
    )
    engine = BuiltinEngine(
        backend, card, Grammars(text_files), settings.max_num_seqs, settings.max_num_batched_tokens
    )
    return Loaded(engine, backend, text_files, kernels, capacity)


def quantization_of(settings: Settings) -> Quantization | None:
    return None if settings.quantization == "none" else settings.quantization


def _describe(weights: Weights, quantization: Quantization | None) -> str:
    forms = {each.form for each in weights.matrices()}
    names = "+".join(sorted({f if isinstance(f, str) else f"{f.bits}-bit" for f in forms}))
    return f"{quantization} of {names}" if quantization else names


def _choose_kernels(
    settings: Settings,
) -> tuple[Kernels, Callable[[ModelSpec, Weights, KvMemory, int], Model[Any]]]:
    quantization = quantization_of(settings)
    needs_native = f"--quantization {quantization} needs the native kernels"
    warning = None
    if settings.kernels != "torch":
        try:
            native = choose_kernels(settings.instruction_set)
        except NativeUnavailable as error:
            if settings.kernels == "native" or settings.instruction_set != "auto":
                raise SettingsError(
                    f"{error}; leave --kernels and --instruction-set on auto"
                ) from error
            remedy = "install a C++20 compiler, then install Baton again"
            if quantization:
                raise SettingsError(f"{needs_native}, but {error}; {remedy}") from error
            warning = f"on the slow path (PyTorch), because {error}; {remedy}"
        else:
            warning = "; ".join(native.passed_over) or None
            kernels = Kernels("native", native.instruction_set, warning)
            return kernels, partial(NativeModel, native.library, quantization=quantization)

    if quantization:
        raise SettingsError(f"{needs_native}; leave --kernels on auto")
    try:
        from baton.kernels.reference import ReferenceModel  # Importing torch takes seconds.
    except (ImportError, OSError) as error:
        raise SetupError(
            f"without the native kernels a worker needs torch, which does not load "
            f"({one_line(error)}); `baton doctor` says what to do"
        ) from error
    return Kernels("torch", warning=warning), ReferenceModel


def _digest(*parts: object) -> str:
    return blake2b(repr(parts).encode(), digest_size=16).hexdigest()
