"""From an OpenAI body to a request in tokens. Whatever can be refused is refused here."""

from baton.frontend.catalog import ServedModel
from baton.frontend.http.openai_requests import ChatBody, CompletionBody
from baton.frontend.text.lanes import Lanes
from baton.runtime.requests import Request, check_fits

_DEFAULT_COMPLETION_TOKENS = 16  # As at OpenAI. A chat has no such limit.


async def to_request(
    model: ServedModel, body: ChatBody | CompletionBody, id_: str, lanes: Lanes
) -> Request:
    limits, is_chat = model.limits(), isinstance(body, ChatBody)
    prompt = await _encode(model, body, limits.max_model_len, lanes)
    max_tokens = body.max_completion_tokens or body.max_tokens
    check_fits(limits, prompt, max_tokens or 1, "messages" if is_chat else "prompt")
    room = limits.max_model_len - len(prompt)
    return Request(
        id=id_,
        prompt=prompt,
        sampling=body.draw_sampling(),
        max_tokens=max_tokens or (room if is_chat else min(room, _DEFAULT_COMPLETION_TOKENS)),
        stop_token_ids=frozenset() if body.ignore_eos else model.codec.eos_token_ids,
        cache_salt=body.cache_salt,
        priority=body.priority,
    )


async def _encode(
    model: ServedModel, body: ChatBody | CompletionBody, limit: int, lanes: Lanes
) -> list[int]:
    if isinstance(body, ChatBody):
        messages = [message.for_template() for message in body.messages]
        return await lanes.encode_chat(model.codec, messages, limit)
    if isinstance(prompt := body.single_prompt(), str):
        return await lanes.encode_text(model.codec, prompt, limit)
    return prompt
