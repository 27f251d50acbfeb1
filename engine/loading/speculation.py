"""Builds the proposers that `--speculative-config` asks for, and loads its draft model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from baton.engine.backend import Backend
from baton.engine.loading.backends import find_decoder, load_backend
from baton.engine.loading.choice import Decoder
from baton.engine.loading.devices import max_seqs, quantization_of, step_tokens
from baton.engine.mock import MockBackend
from baton.engine.speculation.draft import DraftProposer
from baton.engine.speculation.draft_cache import MAX_CONTEXT, MAX_SLOTS
from baton.engine.speculation.grammar import GrammarProposer
from baton.engine.speculation.mtp import MtpProposer
from baton.engine.speculation.ngram import NgramProposer
from baton.engine.speculation.proposer import Proposer
from baton.engine.speculation.speculator import MAX_PROPOSALS, Speculator
from baton.kernels.cores import CoreShare
from baton.runtime.errors import SettingsError, SetupError
from baton.runtime.model_files.locate import ModelFiles
from baton.runtime.model_files.text_files import TextFiles, load_text_files
from baton.runtime.settings.commands import EngineSettings
from baton.runtime.settings.speculation import SpeculativeConfig

_MOCK_SPEEDUP, _MOCK_ERROR_RATE = 10, 0.2


class DraftModel:
    """Refuses a draft that does not fit the model, before any weights are read."""

    def __init__(self, settings: EngineSettings, text_files: TextFiles) -> None:
        config = settings.speculative_config
        self._settings = settings.replace(
            model=config.model,
            revision=config.revision,
            model_impl="auto",
            hf_overrides=None,
            quantization=quantization_of(settings) or "none",
            max_model_len=None,
            kv_cache_dtype="auto",
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            kv_cache_distributed_size=None,
            nnodes=1,
            max_num_seqs=min(settings.max_num_seqs or MAX_SLOTS, MAX_SLOTS),
            mock_speedup=settings.mock_speedup * _MOCK_SPEEDUP,
        )
        with _blaming_the_draft():
            _, self._files, self._decoder = find_decoder(self._settings)
            drafts = load_text_files(self._files, tokenizer=None).tokenizer.get_vocab()
        models = text_files.tokenizer.get_vocab()
        if differing := drafts.items() ^ models.items():
            token, _ = min(differing)
            raise SettingsError(
                f"the draft {config.model} has another tokenizer than {settings.model}: "
                f"they differ at the token {token!r:.40}; "
                "give --speculative-config a model of the same family"
            )
        self._num_token_ids = text_files.num_token_ids

    @property
    def found(self) -> tuple[EngineSettings, ModelFiles, Decoder]:
        return self._settings, self._files, self._decoder

    def load(
        self, on_failure: ExitStack, vocab_size: int, cores: CoreShare | None = None
    ) -> DraftProposer:
        """It guesses only within the model's `vocab_size`, and takes turns on its `cores`."""
        block_size, decoder = self._settings.block_size, self._decoder
        slot_tokens = max(min(MAX_CONTEXT, decoder.max_positions) // block_size, 1) * block_size
        settings = self._settings.replace(
            kv_cache_tokens=slot_tokens * max_seqs(self._settings),
            max_model_len=min(slot_tokens, decoder.max_positions),
        )
        num_token_ids = min(self._num_token_ids, vocab_size)
        with _blaming_the_draft():
            loaded = load_backend(
                settings, self._files, decoder, num_token_ids, on_failure, lambda _: None, cores
            )
        if isinstance(loaded.backend, MockBackend):
            loaded.backend.error_rate = _MOCK_ERROR_RATE
        max_len = loaded.capacity.max_model_len
        return DraftProposer(loaded.backend, decoder.vocab_size, max_len, step_tokens(settings))


@contextmanager
def _blaming_the_draft() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SettingsError(f"the draft in --speculative-config is unusable: {error}") from error


def find_draft(settings: EngineSettings, text_files: TextFiles) -> DraftModel | None:
    """The mock has no hidden states, so it imitates a prediction head by drafting for itself."""
    if settings.engine == "mock" and settings.speculative_config.method == "mtp":
        itself = SpeculativeConfig(model=settings.model, revision=settings.revision)
        settings = settings.replace(speculative_config=itself)
    return DraftModel(settings, text_files) if settings.speculative_config.model else None


def mtp_proposer(settings: EngineSettings, decoder: Decoder, head: Backend) -> DraftProposer:
    max_len = min(MAX_CONTEXT, decoder.max_positions)
    return MtpProposer(head, decoder.vocab_size, max_len, step_tokens(settings))


def make_speculator(settings: EngineSettings, draft: Proposer | None) -> Speculator | None:
    config = settings.speculative_config
    if config.method == "none":
        return None
    proposers: list[Proposer] = [GrammarProposer(), NgramProposer()]
    if draft:
        proposers.append(draft)
    return Speculator(proposers, config.num_speculative_tokens or MAX_PROPOSALS)
