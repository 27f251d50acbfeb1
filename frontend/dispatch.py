"""Seeing one request through: plan it, start it on its workers, and turn their tokens into text."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from baton.frontend.catalog import ServedModel
from baton.frontend.history import History, Record
from baton.frontend.metrics import Metrics
from baton.frontend.recorder import Recorder
from baton.frontend.text.reply import Piece, ReplyText
from baton.router.plan import Plan, Prompt
from baton.router.routing import Routing
from baton.runtime.blocks import name_prompt, root_name
from baton.runtime.errors import Unavailable, one_line
from baton.runtime.requests import Request


@dataclass(frozen=True, slots=True)
class Dispatcher:
    routing: Routing
    history: History
    metrics: Metrics
    recorder: Recorder | None

    async def plan(self, model: ServedModel, request: Request, commit: bool) -> Plan:
        tokens, salt = request.prompt, request.cache_salt
        names = {
            key: await name_prompt(root_name(key, salt), tokens, key.block_size)
            for key in {worker.card.model.fingerprint for worker in model.workers.values()}
        }
        prompt = Prompt(request.id, len(tokens), request.max_tokens, names, list(model.workers))
        return await self.routing.plan(prompt, commit)

    async def run(
        self, model: ServedModel, request: Request, reply: ReplyText, record: Record
    ) -> AsyncGenerator[Piece]:
        """A piece for each output, the last with a finish reason. Closing this cancels."""
        record.prompt_tokens, record.tokenized_ms = len(request.prompt), record.elapsed_ms()
        with self._recording(request, record):
            plan = await self.plan(model, request, commit=True)
            record.plan, record.routed_ms, record.attempts = plan, record.elapsed_ms(), 1
            if (decode := model.workers.get(plan.chosen.decode)) is None:
                raise Unavailable(f"worker {plan.chosen.decode} was lost; send the request again")
            with decode.link.start(request, plan.route(model.peer)) as stream:
                while True:
                    output = await stream.next()
                    if output.prompt:
                        record.prompt, record.first_token_ms = output.prompt, record.elapsed_ms()
                    piece = reply.push(output)
                    record.generated_tokens = len(reply.tokens)
                    if piece.finish_reason:
                        record.outcome = piece.finish_reason
                        break
                    yield piece
        yield piece  # Only now: a slow client must not keep a stopped request running.

    @contextmanager
    def _recording(self, request: Request, record: Record) -> Iterator[None]:
        self.history.add(record)
        try:
            yield
        except Exception as error:
            record.outcome, record.error = "error", one_line(error)
            raise
        finally:
            if record.outcome == "running":
                record.outcome = "cancelled"
            record.total_ms = record.elapsed_ms()
            self.metrics.observe(record)
            if self.recorder:
                self.recorder.record(request, record)
