import pytest

from baton.planner.load import Workload, measure
from baton.runtime.errors import Unavailable
from support.engines import random_prompt, running_cluster


async def test_every_prompt_is_sent_once_and_a_failure_is_never_dropped(tiny_model, tmp_path):
    async with running_cluster(tiny_model, tmp_path, "decode") as (http, _):
        prompts = [random_prompt(20, seed) for seed in range(7)]
        measured = await measure(str(http.base_url), Workload(prompts, 5, concurrency=3))
        assert [reply.output_tokens for reply in measured.replies] == [5] * 7
        assert measured.output_tokens_per_s == 35 / measured.duration_s
        with pytest.RaisesGroup(pytest.RaisesExc(Unavailable, match="HTTP 400")):
            await measure(str(http.base_url), Workload([*prompts, [9999]], 5, concurrency=3))
