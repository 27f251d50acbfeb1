"""Carrying on another worker's reply, at a server that knows only prompts."""

from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh64_intdigest

from baton.runtime.errors import EngineError
from baton.runtime.requests import Request
from baton.worker.adapters.dialect import Chunk


class Resumption:
    """The reply so far joins the prompt.

    A grammar would then start again in mid-reply. So such a reply is written anew with the same
    seed, and goes on only if it comes out the same.
    """

    def __init__(self, request: Request) -> None:
        self._repeated: Sequence[int] = request.output if request.grammar else ()
        joined = () if request.grammar else request.output
        sampling = request.sampling
        seed = xxh64_intdigest(f"{sampling.choice} {len(joined)}".encode(), sampling.seed)
        self.request = replace(
            request,
            prompt=[*request.prompt, *joined],
            output=(),
            max_tokens=max(1, request.max_tokens - len(joined)),
            min_tokens=max(0, request.min_tokens - len(joined)),
            sampling=replace(sampling, seed=seed),
        )

    def new_part(self, chunk: Chunk) -> Chunk:
        if not self._repeated:
            return chunk
        count = min(len(self._repeated), len(chunk.tokens))
        expected, self._repeated = self._repeated[:count], self._repeated[count:]
        if list(chunk.tokens[:count]) != list(expected) or (chunk.finish_reason and self._repeated):
            raise EngineError(
                "its first worker was lost, and this engine cannot take up a constrained reply "
                "from there; send the request again"
            )
        return chunk._replace(tokens=chunk.tokens[count:], scores=chunk.scores[count:])
