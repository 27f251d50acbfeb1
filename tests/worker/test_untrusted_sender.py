from dataclasses import replace

from support.in_process import (
    at_rest,
    random_prompt,
    request,
    running_worker,
    send_request,
    undisturbed,
)


async def test_an_untrusted_sender_is_not_dialled_and_the_prompt_is_computed_locally(
    tiny_model, tmp_path
):
    sent = request(random_prompt(100))
    async with running_worker(tiny_model, "decode", tmp_path) as decode:
        # An empty host is not loopback, and is refused before any socket is made.
        answer = await send_request(decode.card, sent, replace(decode.card, address=":1"))
        assert "--cluster-secret" in answer.prompt.fallback
        assert answer.tokens == await undisturbed(tiny_model, sent)
        await at_rest(decode)
