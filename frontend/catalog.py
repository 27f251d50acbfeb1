"""The models that this frontend serves, and the workers behind each."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.frontend.link import WorkerLink
from baton.frontend.text.codec import Codec
from baton.runtime.cards import ModelCard, Peer, Role, Task, WorkerCard, WorkerId
from baton.runtime.errors import ModelError, ModelNotFound, RequestError, Unavailable
from baton.runtime.model_files import default_names, find_model
from baton.runtime.settings import Settings
from baton.runtime.text_files import TextFiles, load_text_files, read_chat_template

log = logging.getLogger(__name__)

# What a model of each task is called, and where it is served.
_KINDS: dict[Task, tuple[str, str]] = {
    "generate": ("a model that generates", "/v1/chat/completions"),
    "embed": ("an embedding model", "/v1/embeddings"),
    "rerank": ("a reranker", "/v1/rerank"),
}


@dataclass(frozen=True, slots=True)
class LinkedWorker:
    card: WorkerCard
    link: WorkerLink


class ServedModel:
    def __init__(self, names: tuple[str, ...], codec: Codec) -> None:
        self.codec = codec
        self.task: Task | None = None  # Known once a worker has come.
        self.created = int(time.time())
        self.workers: dict[WorkerId, LinkedWorker] = {}
        self.known_as = names  # Outlives the workers, so that their absence is a 503 and no 404.

    @property
    def names(self) -> tuple[str, ...]:
        return self.known_as

    @property
    def is_ready(self) -> bool:
        return any(worker.link.status.answers for worker in self.workers.values())

    def answering(self) -> list[LinkedWorker]:
        """Its ready decode workers, or embed workers."""
        return [worker for worker in self.workers.values() if worker.link.status.answers]

    def roles(self) -> dict[WorkerId, Role]:
        """Of the workers that take new work."""
        statuses = ((id_, worker.link.status) for id_, worker in self.workers.items())
        return {id_: status.role for id_, status in statuses if status.state == "ready"}

    def count_decoders(self) -> int:
        return sum(worker.link.status.decodes for worker in self.workers.values())

    def rebalance(self) -> None:
        """Move requests off the workers that no longer decode. With nowhere to go, they stay."""
        longest = self.longest_context()
        for worker in self.workers.values():
            if not worker.link.status.decodes:
                worker.link.hand_over(longest)

    def longest_context(self) -> int:
        """Of any decode worker, or 0."""
        decoders = (worker for worker in self.workers.values() if worker.link.status.decodes)
        return max((worker.card.model.max_model_len for worker in decoders), default=0)

    def limits(self) -> ModelCard:
        """The card of the answering worker that takes least, so that any of them can be chosen."""
        cards = [worker.card.model for worker in self.answering()]
        if not cards:
            role = "embed" if self.task in ("embed", "rerank") else "decode"
            raise Unavailable(f"{self.names[0]} has no {role} worker now; see /health")
        return min(cards, key=lambda card: card.max_model_len)

    def peer(self, worker: WorkerId) -> Peer | None:
        return self.workers[worker].card.peer if worker in self.workers else None

    def is_served_by(self, card: ModelCard) -> bool:
        """By its listed name, or by any name with the same weights, as for a copy in a folder."""
        weights = {worker.card.model.fingerprint.weights for worker in self.workers.values()}
        shares_name = not set(card.names).isdisjoint(self.names)
        return card.names[0] == self.names[0] or (
            shares_name and card.fingerprint.weights in weights
        )

    @contextmanager
    def joined_by(self, card: WorkerCard, link: WorkerLink) -> Iterator[None]:
        if card.model.tokenizer != self.codec.tokenizer_digest:
            raise ModelError(
                f"its tokenizer differs from the one that {self.names[0]} is served with; "
                "give it the same files, or another --served-model-name"
            )
        for other in (worker.card for worker in self.workers.values()):
            has_encoder = card.model.encoder or other.model.encoder
            if has_encoder and not card.model.encodes_like(other.model):
                raise ModelError(
                    f"its weights or pooling differ from those that {self.names[0]} is served "
                    "with; give it the same files, or another --served-model-name"
                )
            if other.role != card.role and (obstacles := card.obstacles_to_pairing(other)):
                log.warning("%s and %s are not paired: %s", card.id, other.id, "; ".join(obstacles))
        self.known_as = tuple(dict.fromkeys(self.known_as + card.model.names))
        self.task = card.model.task
        self.workers[card.id] = LinkedWorker(card, link)
        try:
            yield
        finally:
            del self.workers[card.id]


class LocalModel(ServedModel):
    """The model of the frontend's own `--model-path`, known before any worker comes."""

    def __init__(self, model: str, settings: Settings) -> None:
        found = find_model(model, settings.revision, weights=False)
        files = load_text_files(found, settings.chat_template, settings.tokenizer)
        super().__init__(default_names(model), Codec(files))
        self._served_names = settings.served_model_name

    @property
    def names(self) -> tuple[str, ...]:
        """Its own `--served-model-name`, or else what its workers call it."""
        theirs = (name for worker in self.workers.values() for name in worker.card.model.names)
        return self._served_names or tuple(dict.fromkeys(theirs)) or self.known_as

    def is_served_by(self, card: ModelCard) -> bool:
        if self.workers:  # It stands for one model, though others may share a part of its name.
            return super().is_served_by(card) or card.source == self.known_as[0]
        return not {card.source, *card.names}.isdisjoint(self._served_names + self.known_as)


class Catalog:
    def __init__(self, settings: Settings) -> None:
        """Blocks while it reads `--model-path` and `--chat-template`."""
        self._template = settings.chat_template and read_chat_template(settings.chat_template)
        self.models: list[ServedModel] = []
        self.is_closed = False  # No worker will come any more.
        if settings.model:
            self.models.append(LocalModel(settings.model, settings))

    def current(self) -> list[ServedModel]:
        """Without those that came with workers and have lost them all."""
        return [model for model in self.models if model.workers or isinstance(model, LocalModel)]

    def find(self, name: str | None, task: Task | None = "generate") -> ServedModel:
        """The name may be left out while one model has the task. None is any, generating first."""
        if not self.models:
            raise Unavailable("no worker has registered yet; see /health")
        found = [model for model in self.models if name is None or name in model.names]
        fitting = [model for model in found if model.task in (None, task or "generate")]
        if task and found and not fitting:
            raise _wrong_kind(found, task)
        found = fitting or found
        found = [model for model in found if model.names[0] == name] or found
        found = [model for model in found if model.is_ready] or found[:1]
        if len(found) == 1:
            return found[0]
        served = ", ".join(model.names[0] for model in found or self.models)
        if found:
            raise RequestError(f"model must be one of {served}", "model")
        raise ModelNotFound(f"there is no model {name!r}; this server has {served}", "model")

    def successor(self, model: ServedModel) -> ServedModel:
        """Itself, or what has taken its place since it lost all of its workers."""
        for other in self.models if model not in self.models else ():
            is_alike = other.codec.tokenizer_digest == model.codec.tokenizer_digest
            if is_alike and other.names[0] == model.names[0]:
                return other
        return model

    def match(self, card: ModelCard) -> ServedModel | None:
        """None if the worker's text files are needed. One that lost its workers starts afresh."""
        return next((model for model in self.current() if model.is_served_by(card)), None)

    def make_codec(self, files: TextFiles) -> Codec:
        """Blocks."""
        return Codec(files.with_template(self._template) if self._template else files)

    def add(self, card: ModelCard, codec: Codec) -> ServedModel:
        """Or find it, if another of its workers has come since `match`."""
        if (model := self.match(card)) is None:
            model = ServedModel(card.names, codec)
            self.models = [*(old for old in self.models if not old.is_served_by(card)), model]
        return model


def _wrong_kind(models: list[ServedModel], task: Task) -> RequestError:
    kinds = ((model.names[0], *_KINDS[model.task or "generate"]) for model in models)
    listed = "; ".join(f"{name} is {kind}, for {route}" for name, kind, route in kinds)
    return RequestError(f"model must be {_KINDS[task][0]} here; {listed}", "model")
