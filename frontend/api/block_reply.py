"""A reply as a row of blocks, one open at a time, as in the Responses and Messages APIs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from baton.frontend.api.reply import Reply, event
from baton.frontend.dispatch.generation import Generation
from baton.frontend.text.output.deltas import (
    DeltaExtras,
    OutputDelta,
    PositionLogprobs,
    ReplyFinishReason,
)
from baton.frontend.text.request import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    name: str | None  # Of a call.
    parts: list[str] = field(default_factory=list)
    entries: list[PositionLogprobs] = field(default_factory=list)
    is_whole: bool = False  # Whether it ended, and not for want of tokens.

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockReply(Reply):
    """Subclasses give the events, each with its `type`."""

    def __init__(self, generation: Generation, body: Any) -> None:
        super().__init__(generation, body)
        self._blocks: list[Block] = []
        self._ending: ReplyFinishReason | None = None

    def result(self) -> Json:
        """The reply as it stands."""
        raise NotImplementedError

    def opened(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def grown(self, block: Block, text: str, entries: Sequence[PositionLogprobs]) -> Json:
        raise NotImplementedError

    def closed(self, block: Block) -> Iterator[Json]:
        raise NotImplementedError

    def write(self, content: Json) -> str:
        return event(content, content["type"])

    def whole(self, pieces: Sequence[OutputDelta]) -> Json:
        for piece in pieces:
            list(self._take(piece))
        return self.result()

    def events(self, piece: OutputDelta) -> str:
        return "".join(map(self.write, self._take(piece)))

    def _take(self, piece: OutputDelta) -> Iterator[Json]:
        extras = piece.extras or DeltaExtras()
        if extras.reasoning:
            yield from self._add("reasoning", extras.reasoning)
        # Text that comes with a call's last characters follows it.
        for call in (each for each in extras.tool_calls if each.name is None):
            yield from self._add("call", call.arguments)
        if piece.text:
            yield from self._add("text", piece.text, entries=extras.logprobs)
        for call in (each for each in extras.tool_calls if each.name is not None):
            yield from self._add("call", call.arguments, call.name)
        if piece.finish_reason:
            self._ending = piece.finish_reason
            if not self._blocks:
                yield from self._add("text", "")
            self._blocks[-1].is_whole = piece.finish_reason != "length"
            yield from self.closed(self._blocks[-1])

    def _add(
        self,
        kind: Kind,
        text: str,
        name: str | None = None,
        entries: Sequence[PositionLogprobs] = (),
    ) -> Iterator[Json]:
        blocks = self._blocks
        if name or not blocks or blocks[-1].kind != kind:
            if blocks:
                blocks[-1].is_whole = True
                yield from self.closed(blocks[-1])
            blocks.append(Block(len(blocks), kind, name))
            yield from self.opened(blocks[-1])
        if text:
            blocks[-1].parts.append(text)
            blocks[-1].entries += entries
            yield self.grown(blocks[-1], text, entries)
