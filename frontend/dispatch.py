"""Seeing one request through: plan it, start it on its workers, and turn their tokens into text."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from baton.frontend.catalog import ServedModel
from baton.frontend.history import History, Record
from baton.frontend.metrics import Metrics
from baton.frontend.text.reply import Piece, ReplyText
from baton.router.plan import Prompt
from baton.runtime.blocks import name_prompt, root_name
from baton.runtime.errors import one_line
from baton.runtime.requests import Request


@dataclass(frozen=True, slots=True)
class Dispatcher:
    history: History
    metrics: Metrics

    async def run(
        self, model: ServedModel, request: Request, reply: ReplyText, record: Record
    ) -> AsyncGenerator[Piece]:
        """A piece for each output, the last with a finish reason. Closing this cancels."""
        record.prompt_tokens, record.tokenized_ms = len(request.prompt), record.elapsed_ms()
        with self._recording(record):
            plan = model.router.plan(await _name_blocks(model, request))
            record.plan, record.routed_ms, record.attempts = plan, record.elapsed_ms(), 1
            link = model.workers[plan.decode.worker].link
            prefill = model.workers[plan.prefill.worker].card.peer if plan.prefill else None
            with (
                closing(model.router.book(plan)) as booking,
                link.start(request, prefill) as stream,
            ):
                while True:
                    output = await stream.next()
                    if output.prompt:
                        booking.prefilled()
                        record.prompt, record.first_token_ms = output.prompt, record.elapsed_ms()
                    piece = reply.push(output)
                    record.generated_tokens = len(reply.tokens)
                    if piece.finish_reason:
                        record.outcome = piece.finish_reason
                        break
                    yield piece
        yield piece  # Only now: a slow client must not keep a stopped request running.

    @contextmanager
    def _recording(self, record: Record) -> Iterator[None]:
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


async def _name_blocks(model: ServedModel, request: Request) -> Prompt:
    names = {
        key: await name_prompt(root_name(key, request.cache_salt), request.prompt, key.block_size)
        for key in model.router.fingerprints
    }
    return Prompt(len(request.prompt), names)
