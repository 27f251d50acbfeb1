from dataclasses import replace

from support.engines import ask, at_rest, random_prompt, request, running_worker, undisturbed


async def test_a_lender_that_may_not_be_dialled_is_done_without(tiny_model, tmp_path):
    job = request(random_prompt(100))
    async with running_worker(tiny_model, "decode", tmp_path) as decode:
        # An empty host is not loopback, and is refused before any socket is made.
        answer = await ask(decode.card, job, replace(decode.card, address=":1"))
        assert "--cluster-secret" in answer.prompt.fallback
        assert answer.tokens == await undisturbed(tiny_model, job)
        await at_rest(decode)
