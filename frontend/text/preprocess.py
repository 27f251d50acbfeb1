"""From what a client asks to requests in tokens. Whatever can be refused is refused here."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from baton.frontend.text.grammar import continuation
from baton.frontend.text.grammar.writer import GrammarWriter, plain_shape
from baton.frontend.text.output import reasoning
from baton.frontend.text.output.logprobs import LogprobsBuffer
from baton.frontend.text.output.processor import OutputProcessor, Refinements
from baton.frontend.text.output.reasoning import ReasoningSplitter, Thinking
from baton.frontend.text.output.tool_calls import ToolCallParser
from baton.frontend.text.request import Chat, GenerationRequest, Prompt, ToolOptions
from baton.frontend.text.templates import provenance
from baton.frontend.text.tokenizer import ModelTokenizer
from baton.runtime.cards import ModelCard
from baton.runtime.errors import RequestError
from baton.runtime.requests import Request, Sampling, check_fits

_MOST_PROMPT_SCORES = 1_000_000


@dataclass(frozen=True, slots=True)
class PreparedChoice:
    """One choice for one prompt."""

    request: Request
    processor: OutputProcessor
    prompt_text: str | None  # Of the prompt, unless it came as tokens.


@dataclass(frozen=True, slots=True)
class _Encoded:
    tokens: Sequence[int]
    text: str | None = None
    continues: bool = True  # Whether the reply goes on from text of the client's.
    thinking: Thinking | None = None
    tool_options: ToolOptions | None = None
    # What a continued message holds already: of an answer with a shape, or of a bound call.
    begun_answer: str = ""
    begun_call: str = ""


def prepare_choices(
    codec: ModelTokenizer, model: ModelCard, ask: GenerationRequest, id_: str
) -> list[PreparedChoice]:
    """Prompt by prompt, and each one's choices in order. It blocks."""
    _check(model, ask)
    jobs, num_scores = list[PreparedChoice](), 0
    for prompt in ask.prompts:
        encoded = _encode(codec, prompt, model.max_model_len, ask)
        request = _request(codec, model, ask, encoded, id_)
        for choice, reply in enumerate(_replies(codec, ask, encoded)):
            if jobs:
                sampling = replace(request.sampling, choice=choice)
                request = replace(request, id=f"{id_}+{len(jobs)}", sampling=sampling)
            jobs.append(PreparedChoice(request, reply, encoded.text))
        if ask.scores_prompt:
            num_scores += ask.n * len(request.prompt) * (1 + (ask.num_logprobs or 0))
            if num_scores > _MOST_PROMPT_SCORES:
                problem = f"the prompts would have over {_MOST_PROMPT_SCORES:,} logprobs, the limit"
                raise RequestError(f"{problem}; ask for fewer at once", "logprobs")
    return jobs


def is_light(ask: GenerationRequest) -> bool:
    """Whether its jobs can be made on the event loop."""
    is_plain = not (ask.structured_output or ask.echo or ask.num_logprobs is not None)
    return is_plain and len(ask.prompts) == 1 and not isinstance(ask.prompts[0], Chat | str)


def _check(model: ModelCard, ask: GenerationRequest) -> None:
    for param, tokens in ("logit_bias", ask.logit_bias), ("stop_token_ids", ask.stop_token_ids):
        if (wrong := next((t for t in tokens if not 0 <= t < model.vocab_size), None)) is not None:
            problem = (
                f"{param} holds token id {wrong}; this model's are 0 to {model.vocab_size - 1}"
            )
            raise RequestError(problem, param)
    if ask.max_tokens is not None and ask.min_tokens > ask.max_tokens:
        problem = f"min_tokens is {ask.min_tokens}, above the limit of {ask.max_tokens} tokens"
        raise RequestError(problem, "min_tokens")


def _encode(codec: ModelTokenizer, prompt: Prompt, limit: int, ask: GenerationRequest) -> _Encoded:
    is_private = bool(ask.cache_salt)
    if isinstance(prompt, str):
        return _Encoded(codec.encode(prompt, limit, ask.param, True, is_private), prompt)
    if not isinstance(prompt, Chat):
        return _Encoded(prompt)
    if (
        (box := prompt.tool_options)
        and box.forced_name
        and all(t.name != box.forced_name for t in box.tools)
    ):
        raise RequestError(
            f"tool_choice names {box.forced_name[:100]}, which is no tool", "tool_choice"
        )
    text, continues = codec.render(prompt), prompt.continue_final_message
    thinking = reasoning.thinking_after(text) if codec.can_reason else None
    if continues and codec.can_reason:
        last = prompt.messages[-1]["content"]
        thinking = "begun" if last.rfind(reasoning.OPEN) > last.rfind(reasoning.CLOSE) else None
    tokens = codec.encode_rendered(text, limit, ask.param, is_private)
    encoded = _Encoded(tokens, provenance.plain(text), continues, thinking, prompt.tool_options)
    is_answering = continues and not thinking and prompt.messages[-1]["role"] == "assistant"
    return _continued(codec, ask, encoded, prompt) if is_answering else encoded


def _continued(
    codec: ModelTokenizer, ask: GenerationRequest, encoded: _Encoded, chat: Chat
) -> _Encoded:
    """A grammar binds the whole answer, and not just the part that the model writes."""
    answer = continuation.answer_in(chat.messages[-1]["content"], codec.can_reason)
    box, form = chat.tool_options, codec.tool_format
    if ask.structured_output and not (box and box.must_call):
        begun = continuation.as_written_by_grammar(answer, ask.structured_output)
        return replace(encoded, begun_answer=begun, tool_options=None if begun else box)
    if box and box.needs_grammar:
        return replace(encoded, begun_call=continuation.open_call_in(answer, form))
    return encoded


def _request(
    codec: ModelTokenizer, model: ModelCard, ask: GenerationRequest, prompt: _Encoded, id_: str
) -> Request:
    check_fits(model, prompt.tokens, ask.max_tokens or 1, ask.param)
    room = model.max_model_len - len(prompt.tokens)
    max_tokens = (
        min(ask.soft_max_tokens or room, room) if ask.max_tokens is None else ask.max_tokens
    )
    grammar = _grammar(codec, ask, prompt)
    is_bare = not prompt.tool_options and prompt.thinking != "begun"
    # A grammar that is at its end allows nothing but the end of the text.
    ends = frozenset[int]() if ask.ignore_eos and not grammar else codec.eos_token_ids
    return Request(
        id=id_,
        prompt=prompt.tokens,
        sampling=_sampling(codec, ask),
        max_tokens=max(1, max_tokens),
        stop_token_ids=ends.union(ask.stop_token_ids),
        cache_salt=ask.cache_salt,
        priority=ask.priority,
        min_tokens=ask.min_tokens,
        logit_bias=ask.logit_bias,
        grammar=grammar,
        num_logprobs=ask.num_logprobs,
        scores_prompt=ask.scores_prompt,
        plain_grammar=plain_shape(ask.structured_output, prompt.begun_answer)
        if ask.structured_output and is_bare
        else None,
    )


def _sampling(codec: ModelTokenizer, ask: GenerationRequest) -> Sampling:
    """Without a seed from the client, one is drawn here, so that no worker has to."""
    fields: dict[str, Any] = dict(codec.sampling_defaults)
    fields |= {name: value for name, value in ask.sampling.items() if value is not None}
    fields["top_k"] = max(0, int(fields.get("top_k", 0)))
    return Sampling(**fields, seed=secrets.randbits(64) if ask.seed is None else ask.seed % 2**64)


def _grammar(codec: ModelTokenizer, ask: GenerationRequest, prompt: _Encoded) -> str:
    box = prompt.tool_options
    if not (ask.structured_output or (box and box.needs_grammar)):
        return ""
    if not codec.eos_token_ids:
        problem = "this model has no end-of-text token, so its output cannot be constrained"
        raise RequestError(
            problem, ask.structured_output.param if ask.structured_output else "tools"
        )
    writer, prefix = GrammarWriter(codec.grammars), prompt.begun_answer or prompt.begun_call
    return writer.write(ask.structured_output, box, codec.tool_format, prompt.thinking, prefix)


def _replies(
    codec: ModelTokenizer, ask: GenerationRequest, prompt: _Encoded
) -> Iterator[OutputProcessor]:
    form, box, thinking = codec.tool_format, prompt.tool_options, prompt.thinking
    marks = [reasoning.OPEN, reasoning.CLOSE] if thinking else []
    marks += [form.opener, form.closer, form.name_end] if box else []
    echo, places = _echo(codec, prompt) if ask.echo or ask.scores_prompt else ("", [])
    is_mute, scores = ask.max_tokens == 0, ask.num_logprobs is not None
    # JSON that a grammar brings to its end could only be broken by a stop string.
    is_json = (box and box.must_call) or (
        ask.structured_output and ask.structured_output.kind == "json"
    )
    stops = () if is_json else ask.stop_strings
    for _ in range(ask.n):
        more = None
        if marks or ask.echo or is_mute or scores or ask.min_tokens:
            more = Refinements(echo if ask.echo else "", is_mute, ask.min_tokens)
            more.splitter = ReasoningSplitter(thinking) if thinking else None
            more.parser = ToolCallParser(form, box) if box else None
            more.begun_call = prompt.begun_call
            if scores:
                more.scorekeeper = LogprobsBuffer(codec.speller(), places, len(more.echo))
        shown = marks if ask.skip_special_tokens else None
        detokenizer = codec.detokenizer(continues_prompt=prompt.continues, shown=shown)
        yield OutputProcessor(detokenizer, stops, more)


def _echo(codec: ModelTokenizer, prompt: _Encoded) -> tuple[str, list[tuple[int, int]]]:
    """The prompt's text, and each of its tokens with its offset."""
    for shown in None, ():  # Special tokens are in the client's text only if it wrote them out.
        detokenizer = codec.detokenizer(continues_prompt=False, shown=shown)
        texts = [*map(detokenizer.push, prompt.tokens), detokenizer.flush()]
        if "".join(texts) == prompt.text:
            break
    offsets = accumulate(map(len, texts), initial=0)
    text = "".join(texts) if prompt.text is None else prompt.text
    return text, list(zip(prompt.tokens, offsets, strict=False))
