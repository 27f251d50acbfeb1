"""The models that this frontend serves, and the versions of each."""

import asyncio
import gc
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from baton.frontend.cluster.link import WorkerLink
from baton.frontend.cluster.versions import LinkedWorker, TextLayer, Version
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.cards import ModelCard, Task, WorkerCard, WorkerId
from baton.runtime.errors import ModelError, ModelNotFound, RequestError, Unavailable
from baton.runtime.model_files.locate import default_names, find_model
from baton.runtime.model_files.text_files import TextFiles, load_text_files, read_chat_template
from baton.runtime.settings.commands import FrontendSettings
from baton.runtime.timing import now_ms

log = logging.getLogger(__name__)

# What a model of each task is called, and where it is served.
_KINDS: dict[Task, tuple[str, str]] = {
    "generate": ("a model that generates", "/v1/chat/completions"),
    "embed": ("an embedding model", "/v1/embeddings"),
    "rerank": ("a reranker", "/v1/rerank"),
}


class ServedModel:
    def __init__(self, names: tuple[str, ...], failover_timeout_s: float) -> None:
        self.task: Task | None = None  # Known once a worker has come.
        self.created = int(time.time())
        self.known_as = names  # Outlives the workers, so that their absence is a 503 and no 404.
        self._failover_timeout_s = failover_timeout_s
        # A version lasts while a worker or a request has it, so a worker that restarts rejoins
        # the very object that requests are waiting on.
        self._versions = WeakValueDictionary[str, Version]()

    @property
    def names(self) -> tuple[str, ...]:
        return self.known_as

    @property
    def versions(self) -> list[Version]:
        """Those that have workers, oldest first."""
        return [version for version in self._versions.values() if version.workers]

    @property
    def is_ready(self) -> bool:
        return any(version.is_ready for version in self._versions.values())

    def serving(self, name: str | None) -> list[Version]:
        """The ready versions that go by this name, oldest first.

        With none, it is the one that was ready last, for as long as a replacement may be expected.
        After that it raises `Unavailable`.
        """
        versions = [each for each in self._named(name) if each.card.task == self.task]
        if ready := [version for version in versions if version.is_ready]:
            return ready
        last = max(versions, key=lambda version: version.lost_ms, default=None)
        if last and now_ms() - last.lost_ms < 1000 * self._failover_timeout_s:
            return [last]
        role = "embed" if self.task in ("embed", "rerank") else "decode"
        raise Unavailable(f"{name or self.names[0]} has no {role} worker now; see /health")

    def is_served_by(self, card: ModelCard) -> bool:
        """By its listed name, or by any name with the same weights, as for a copy in a folder."""
        return card.names[0] == self.names[0] or (
            not set(card.names).isdisjoint(self.names)
            and any(version.card.is_copy_of(card) for version in self._versions.values())
        )

    @contextmanager
    def joined_by(self, card: WorkerCard, link: WorkerLink, text: TextLayer) -> Iterator[Version]:
        version = Version(card.model, text)
        self._check_fit(card, version.id)
        version = self._versions.setdefault(version.id, version)
        for other in (worker.card for worker in version.workers.values()):
            if other.role != card.role and (obstacles := card.obstacles_to_pairing(other)):
                log.warning("%s and %s are not paired: %s", card.id, other.id, "; ".join(obstacles))
        if not version.workers:
            self._log_new_version(card, version)
        self._learn_names(card.model)
        self.task = card.model.task
        version.names.update(card.model.names)
        version.workers[card.id] = LinkedWorker(card, link)
        try:
            yield version
        finally:
            version.remove(card.id)
            if not version.workers:
                # Requests may come for one timeout, and each of them may wait for another.
                asyncio.get_running_loop().call_later(
                    2 * self._failover_timeout_s, _free, [version]
                )

    def _named(self, name: str | None) -> list[Version]:
        """A second name that only one version's workers were given stands for that version."""
        versions = list(self._versions.values())
        named = [version for version in versions if name in version.names]
        return versions if not named and name in (None, self.names[0]) else named

    def _learn_names(self, card: ModelCard) -> None:
        starts_afresh = not self.versions and card.names[0] == self.known_as[0]
        self.known_as = tuple(dict.fromkeys((() if starts_afresh else self.known_as) + card.names))

    def _check_fit(self, card: WorkerCard, version_id: str) -> None:
        name, remedy = self.names[0], "give it another --served-model-name"
        for other in self.versions:
            if other.card.task != card.model.task:
                raise ModelError(
                    f"{name} is {_KINDS[other.card.task][0]}, unlike its own; {remedy}"
                )
            is_leaving = all(w.link.status.state == "draining" for w in other.workers.values())
            # Clients compare the vectors of separate requests, so these must not alternate.
            if other.card.task == "embed" and other.id != version_id and not is_leaving:
                raise ModelError(
                    f"its weights, tokenizer or pooling differ from those that {name} is served "
                    f"with, so it joins once those workers have been drained; or {remedy}"
                )

    def _log_new_version(self, card: WorkerCard, version: Version) -> None:
        for other in self.versions:
            differences = "; ".join(card.model.differences_in_version(other.card))
            log.warning(
                "%s and %s are not paired, since %s now has versions %s and %s: %s",
                *(card.id, next(iter(other.workers)), self.names[0], version.id, other.id),
                differences,
            )


class LocalModel(ServedModel):
    """The model of the frontend's own `--model-path`, known before any worker comes."""

    def __init__(self, model: str, settings: FrontendSettings) -> None:
        super().__init__(default_names(model), settings.failover_timeout)
        self._served_names = settings.served_model_name

    @property
    def names(self) -> tuple[str, ...]:
        """Its own `--served-model-name`, or else what its workers call it."""
        if self._served_names:
            return self._served_names
        workers = (worker for version in self.versions for worker in version.workers.values())
        theirs = (name for worker in workers for name in worker.card.model.names)
        return tuple(dict.fromkeys(theirs)) or self.known_as

    def is_served_by(self, card: ModelCard) -> bool:
        if self.versions:  # It stands for one model, though others may share a part of its name.
            return super().is_served_by(card) or card.source == self.known_as[0]
        return not {card.source, *card.names}.isdisjoint(self._served_names + self.known_as)

    def _named(self, name: str | None) -> list[Version]:
        return super()._named(None if name in self._served_names else name)


class Catalog:
    def __init__(self, settings: FrontendSettings) -> None:
        """Blocks while it reads `--model-path` and `--chat-template`."""
        self._template = settings.chat_template and read_chat_template(settings.chat_template)
        self.failover_timeout_s = settings.failover_timeout
        self.models: list[ServedModel] = []
        self.is_closed = False  # No worker will come any more.
        self.awaits_discovery = False  # Until its first listing, any worker may be there.
        self.connecting: dict[WorkerId, WorkerCard] = {}  # Those being called for the first time.
        self.text_layers = WeakValueDictionary[str, TextLayer]()  # By `ModelCard.text`.
        if settings.model:
            self.models.append(LocalModel(settings.model, settings))
            found = find_model(settings.model, settings.revision, weights=False)
            files = load_text_files(found, settings.chat_template, settings.tokenizer)
            # Made while the workers load, and used only for those that have the same files.
            self._own_text = self.text_layers[files.digest] = self.make_text_layer(files)

    def current(self) -> list[ServedModel]:
        """Without those that came with workers and have lost them all."""
        return [model for model in self.models if model.versions or isinstance(model, LocalModel)]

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
        found = [model for model in found if model.is_ready] or found[-1:]
        if len(found) == 1:
            return found[0]
        served = ", ".join(model.names[0] for model in found or self.models)
        if found:
            raise RequestError(f"model must be one of {served}", "model")
        raise ModelNotFound(f"there is no model {name!r}; this server has {served}", "model")

    def expects(self, name: str | None) -> bool:
        """Whether a worker that could answer under this name is about to join."""
        cards = (card.model for card in self.connecting.values() if card.role != "prefill")
        own = (model.names for model in self.models if isinstance(model, LocalModel))
        is_any = name is None or any(name in names for names in own)
        is_coming = self.awaits_discovery or any(is_any or name in card.names for card in cards)
        return is_coming and not self.is_closed

    def make_text_layer(self, files: TextFiles, task: Task = "generate") -> TextLayer:
        """Blocks."""
        if self._template and task == "generate":
            files = files.with_template(self._template)
        return TextLayer(ModelTokenizer(files), files.digest)

    def model_for(self, card: ModelCard) -> ServedModel:
        """The one that a worker with this card serves, which is added if it is new."""
        for model in *self.current(), *self.models:
            if model.is_served_by(card):
                return model
        self.models.append(ServedModel(card.names, self.failover_timeout_s))
        return self.models[-1]


def _free(last_reference: list[Version]) -> None:
    """A tokenizer takes up to hundreds of megabytes, and full collections are otherwise rare."""
    last_reference.clear()
    gc.collect()


def _wrong_kind(models: list[ServedModel], task: Task) -> RequestError:
    kinds = ((model.names[0], *_KINDS[model.task or "generate"]) for model in models)
    listed = "; ".join(f"{name} is {kind}, for {route}" for name, kind, route in kinds)
    return RequestError(f"model must be {_KINDS[task][0]} here; {listed}", "model")
