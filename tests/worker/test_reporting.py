import asyncio
from contextlib import aclosing

from baton.runtime.tasks import in_background
from baton.worker.reporting import Reporter
from support.in_process import generate, random_prompt, request, running_engine


async def test_replies_that_only_grow_are_reported_seldom_and_their_end_is_reported(tiny_model):
    async with running_engine(tiny_model, engine="mock", mock_speedup=0.5) as engine:
        reporter, loads = Reporter(engine, [], sends_kv_events=True), []
        async with in_background(reporter.run()), aclosing(reporter.reports()) as reports:
            await anext(reports)
            began_s = asyncio.get_running_loop().time()
            await generate(engine, request(random_prompt(20), max_tokens=60))
            took_s = asyncio.get_running_loop().time() - began_s
            while not loads or loads[-1] != engine.load():
                loads.append((await anext(reports)).load)
    steady = [load for load in loads if load.streams and not load.queue]
    assert 1 <= len(steady) <= 2 + 4 * took_s
