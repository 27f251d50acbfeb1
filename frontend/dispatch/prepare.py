"""Finding a request's model, choosing one of its versions, and preprocessing for that version.

Versions can differ in their tokenizer and chat template, so a request's tokens are valid for one
version only. Until its first output, a request can be preprocessed again for another version.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from baton.frontend.cluster.catalog import Catalog, ServedModel
from baton.frontend.cluster.version_choice import choose_version
from baton.frontend.cluster.versions import Version
from baton.frontend.telemetry.history import Record
from baton.frontend.text.request import GenerationRequest
from baton.runtime.cards import Task
from baton.runtime.errors import ModelNotFound, RequestError, Unavailable

Inputs = TypeVar("Inputs")  # What preprocessing produces for a task, such as a list of choices.

WORKER_POLL_S = 0.02  # How often a request that waits for a worker looks again.


@dataclass(frozen=True, slots=True)
class RequestedModel:
    model: ServedModel
    name: str | None  # As the client wrote it.
    has_token_ids: bool  # Whether the request contains token ids, which tie it to a tokenizer.

    def versions(self) -> list[Version]:
        """The versions to try, in order. Raises `Unavailable` if the model has none."""
        versions = self.model.serving_versions(self.name)
        if self.has_token_ids:  # They refer to the oldest version's tokenizer, as `/tokenize` does.
            tokenizer = versions[0].card.tokenizer
            versions = [version for version in versions if version.card.tokenizer == tokenizer]
        return sorted(versions, key=lambda version: version.next_turn)


async def resolve_model(
    catalog: Catalog, name: str | None, task: Task, record: Record, has_token_ids: bool = False
) -> RequestedModel:
    """Look up the model. If its workers are still connecting, as at start-up, wait for them."""

    def find() -> RequestedModel | None:
        try:
            model = catalog.find(name, task)
            record.model = model.names[0]
            model.serving_versions(name)
        except (ModelNotFound, Unavailable):
            has_time = record.elapsed_ms() < 1000 * catalog.failover_timeout_s
            if has_time and catalog.expects_worker(name):
                return None
            raise
        return RequestedModel(model, name, has_token_ids)

    if model := find():
        return model
    with record.awaiting_worker():
        while not (model := find()):  # noqa: ASYNC110
            await asyncio.sleep(WORKER_POLL_S)
    return model


@dataclass(slots=True)
class PreparedRequest(Generic[Inputs]):
    """A request, tokenized for one version. All of its prompts and choices use that version."""

    version: Version
    inputs: Inputs
    _model: RequestedModel
    _preprocess: Callable[[Version], Awaitable[Inputs]] | None  # None once the version is pinned.
    _refused_by: set[str] = field(default_factory=set)
    _switching: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_version_pinned(self) -> bool:
        return self._preprocess is None

    def pin_version(self) -> None:
        """Call this when an output arrives. It also frees the client's original text."""
        self._preprocess = None

    async def switch_version(self, current: Version, is_usable: Callable[[Version], bool]) -> bool:
        """Preprocess for another ready version, if one accepts the request.

        Returns whether the request has left `current`, which another choice may have caused.
        """
        async with self._switching:
            if self.version is current and (preprocess := self._preprocess):
                for other in filter(is_usable, self._other_versions()):
                    try:
                        inputs = await preprocess(other)
                    except RequestError:
                        self._refused_by.add(other.id)
                        continue
                    if not self.is_version_pinned:  # An output may have arrived during the await.
                        self.version, self.inputs = other, inputs
                    break
        return self.version is not current

    def _other_versions(self) -> list[Version]:
        with suppress(Unavailable):
            return [
                each
                for each in self._model.versions()
                if each.is_ready
                and each is not self.version
                and each.id not in self._refused_by
                and each.card.task == self.version.card.task
            ]
        return []


async def prepare(
    model: RequestedModel,
    preprocess: Callable[[Version], Awaitable[Inputs]],
    request: GenerationRequest | None = None,
    commit: bool = True,
) -> PreparedRequest[Inputs]:
    """Preprocess for the first version that accepts the request.

    If every version refuses it, this raises the error of the one with the longest context.
    `request` and `commit` are passed to `choose_version`.
    """
    versions, errors = model.versions(), dict[Version, RequestError]()
    if len(versions) > 1:
        first = choose_version(versions, request, commit)
        versions.sort(key=lambda version: version is not first)
    try:
        for version in versions:
            try:
                return PreparedRequest(version, await preprocess(version), model, preprocess)
            except RequestError as error:
                errors[version] = error
        raise errors[max(versions, key=lambda each: (each.card.max_model_len, each.id))]
    finally:
        # Their tracebacks refer to this frame. The cycle would keep the request in memory until a
        # full garbage collection, which is rare.
        errors.clear()
