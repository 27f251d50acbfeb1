"""Resumes a request that another worker began, on a server that accepts only prompts."""

from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh64_intdigest

from baton.runtime.errors import EngineError
from baton.runtime.requests import Request
from baton.worker.adapters.protocol import OutputChunk


class ResumedRequest:
    """`request` is what to send to the server: the prompt with the reply so far appended.

    That does not work with a grammar, which would restart in the middle of the reply. A constrained
    reply is generated again with the same seed, and continues only if it comes out the same.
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

    def new_part(self, chunk: OutputChunk) -> OutputChunk:
        """Removes the tokens that the client already has. Raises `EngineError` if they differ."""
        if not self._repeated:
            return chunk
        count = min(len(self._repeated), len(chunk.tokens))
        expected, self._repeated = self._repeated[:count], self._repeated[count:]
        if list(chunk.tokens[:count]) != list(expected) or (chunk.finish_reason and self._repeated):
            raise EngineError(
                "the request's first worker was lost, and this engine cannot resume a constrained "
                "reply where it stopped; send the request again"
            )
        return chunk._replace(tokens=chunk.tokens[count:], scores=chunk.scores[count:])
