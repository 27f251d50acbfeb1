"""A request in the tokens of one version. Until it has an output, it can change to another."""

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

Rendered = TypeVar("Rendered")

POLL_S = 0.02  # While a request waits for a worker to come.


@dataclass(frozen=True, slots=True)
class Target:
    """The model that a request asks for."""

    model: ServedModel
    name: str | None  # As the client wrote it.
    has_token_ids: bool = False

    def versions(self) -> list[Version]:
        """In the order in which to try them. Raises as `ServedModel.serving` does."""
        versions = self.model.serving(self.name)
        if len(versions) == 1:
            return versions
        if self.has_token_ids:  # They mean what `/tokenize` makes them mean.
            tokenizer = versions[0].card.tokenizer
            versions = [version for version in versions if version.card.tokenizer == tokenizer]
        return sorted(versions, key=lambda version: version.next_turn)


async def find_target(
    catalog: Catalog, name: str | None, task: Task, record: Record, has_token_ids: bool = False
) -> Target:
    """Waits for workers that are still being called, as just after this frontend's start."""

    def find() -> Target | None:
        try:
            model = catalog.find(name, task)
            record.model = model.names[0]
            model.serving(name)
        except (ModelNotFound, Unavailable):
            if catalog.expects(name) and record.elapsed_ms() < 1000 * catalog.failover_timeout_s:
                return None
            raise
        return Target(model, name, has_token_ids)

    if target := find():
        return target
    with record.awaiting_worker():
        while not (target := find()):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
    return target


@dataclass(slots=True)
class Rendering(Generic[Rendered]):
    """All of a request's choices and prompts share one, and so share a version."""

    version: Version
    rendered: Rendered
    _target: Target
    _render: Callable[[Version], Awaitable[Rendered]] | None  # None once the version is final.
    _refused_by: set[str] = field(default_factory=set)
    _switching: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def is_final(self) -> bool:
        return self._render is None

    def finalize(self) -> None:
        """Call it with each output. It also lets go of the client's text."""
        self._render = None

    async def switch(self, current: Version, accepts: Callable[[Version], bool]) -> bool:
        """Render it for another ready version, if one can take it. Returns whether it has moved."""
        async with self._switching:
            if self.version is current and (render := self._render):
                for other in filter(accepts, self._others()):
                    try:
                        rendered = await render(other)
                    except RequestError:
                        self._refused_by.add(other.id)
                        continue
                    if not self.is_final:  # Or one of its choices has had an output meanwhile.
                        self.version, self.rendered = other, rendered
                    break
        return self.version is not current

    def _others(self) -> list[Version]:
        with suppress(Unavailable):
            return [
                each
                for each in self._target.versions()
                if each.is_ready
                and each is not self.version
                and each.id not in self._refused_by
                and each.card.task == self.version.card.task
            ]
        return []


async def render_for(
    target: Target,
    render: Callable[[Version], Awaitable[Rendered]],
    ask: GenerationRequest | None = None,
    commit: bool = True,
) -> Rendering[Rendered]:
    """It is refused only if every version refuses it, in the words of the longest context."""
    versions, refusals = target.versions(), dict[Version, RequestError]()
    if len(versions) > 1:
        first = choose_version(versions, ask, commit)
        versions.sort(key=lambda version: version is not first)
    try:
        for version in versions:
            try:
                return Rendering(version, await render(version), target, render)
            except RequestError as error:
                refusals[version] = error
        raise refusals[max(versions, key=lambda each: (each.card.max_model_len, each.id))]
    finally:
        refusals.clear()  # Their tracebacks refer to this frame, and collections are rare.
