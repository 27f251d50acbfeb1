"""The entry point that the HTTP routes use to prepare a request and run it on the workers."""

from contextlib import aclosing
from dataclasses import replace

from baton.frontend.cluster.capabilities import require_capable
from baton.frontend.cluster.catalog import Catalog
from baton.frontend.cluster.versions import Version
from baton.frontend.dispatch.choice import ChoiceRunner
from baton.frontend.dispatch.embeddings import EmbeddingRunner
from baton.frontend.dispatch.generation import Generation
from baton.frontend.dispatch.prepare import PreparedRequest, prepare
from baton.frontend.dispatch.queueing import QueuePlace, RequestQueues
from baton.frontend.telemetry.history import RequestRecord
from baton.frontend.telemetry.monitor import Monitor
from baton.frontend.text.preprocess import PreparedChoice
from baton.frontend.text.request import GenerationRequest
from baton.frontend.text.tokenizer_pool import TokenizerPool
from baton.router.routing import Routing
from baton.runtime.embeddings import EncoderInput, Vectors, vectors_from_wire
from baton.runtime.settings.commands import FrontendSettings
from baton.runtime.telemetry import tracing


class Dispatcher:
    def __init__(
        self, catalog: Catalog, routing: Routing, monitor: Monitor, settings: FrontendSettings
    ) -> None:
        self.catalog, self.routing, self.monitor = catalog, routing, monitor
        self.tokenizer_pool = TokenizerPool()
        self.queues = RequestQueues(settings.max_connections)
        self._max_attempts, self._max_queued = settings.max_attempts, settings.router.max_queued

    def held_by_model(self) -> dict[str, int]:
        """How many requests wait in this frontend until the workers have room for them."""
        return {model.names[0]: self.queues.num_held(model) for model in self.catalog.models}

    async def prepare_generation(
        self,
        name: str | None,
        request: GenerationRequest,
        record: RequestRecord,
        commit: bool = True,
    ) -> PreparedRequest[list[PreparedChoice]]:
        async def preprocess(version: Version) -> list[PreparedChoice]:
            # A recording needs every request's tokens, and a second version is no new arrival.
            if commit and not (self.monitor.recorder or record.tokenized_ms):
                self.queues.shed(record, request.priority)
            with tracing.span("tokenize"):
                choices = await self.tokenizer_pool.prepare_choices(
                    version.tokenizer, version.card, request, record.id, record.caller
                )
            require_capable(version, choices[0].request)
            return choices

        return await prepare(self.catalog, name, "generate", record, preprocess, request, commit)

    def generate(
        self, prepared: PreparedRequest[list[PreparedChoice]], record: RequestRecord
    ) -> Generation:
        """Set up a runner for each choice. Nothing is sent until the result is read."""
        if len(prepared.inputs) > 1:
            record.group, record.num_choices = record.id, len(prepared.inputs)
        records = [record]
        records += (replace(record, id=c.request.id, handovers=[]) for c in prepared.inputs[1:])
        record.usage.num_choices_left = len(records)
        for i, each in enumerate(records):
            each.prompt_index = i - prepared.inputs[i].request.sampling.choice
        shared = self.catalog, self.monitor, self._max_attempts, prepared
        place = QueuePlace(self.queues, prepared.model, record, prepared.inputs)
        return Generation(
            [ChoiceRunner(*shared, each, self.routing, place, i) for i, each in enumerate(records)]
        )

    async def embed(
        self, prepared: PreparedRequest[list[EncoderInput]], record: RequestRecord
    ) -> Vectors:
        """Run the inputs on an embed worker. Cancelling the call cancels the work there."""
        runner = EmbeddingRunner(
            self.catalog, self.monitor, self._max_attempts, prepared, record, self._max_queued
        )
        async with aclosing(runner.run()) as outputs:
            (output,) = await anext(outputs)
        return vectors_from_wire(output.vectors, len(prepared.inputs))
