import random
from dataclasses import replace
from statistics import mean

import pytest

from baton.engine.model_backend import ModelBackend
from baton.engine.timing_fit import LinearFit, TimingFit
from baton.runtime.timing import StepWork, Timing
from support.in_process import generate, random_prompt, request, running_engine
from support.models import save_model, save_tokenizer

TRUTH = Timing(8, 1.2, 4e-4, 1e-3, 0, 0, step_tokens=256)
WITH_EXPERTS = replace(TRUTH, expert_ms=24, expert_share=0.25)


def prefill(start, count):
    return StepWork(count, sum(range(start + 1, start + count + 1)), start + count)


def decode(batch, context):
    return StepWork(batch, batch * context, batch * context)


def test_noisy_steps_give_their_timing_and_an_hour_of_short_ones_does_not_wash_it_out():
    rng, fit = random.Random(0), TimingFit([(decode(1, 1), 5.0)], 256, token_bytes=1000)
    steps = [prefill(rng.randrange(4000), rng.randrange(1, 257)) for _ in range(300)]
    steps += [decode(rng.randrange(1, 30), rng.randrange(1, 4000)) for _ in range(300)]
    for work in steps + [decode(1, 100)] * 20_000:
        fit.observe_step(work, TRUTH.step_ms(*work) * rng.uniform(0.85, 1.15))
    for work in prefill(0, 256), prefill(3000, 100), decode(1, 100), decode(16, 2000):
        assert fit.timing().step_ms(*work) == pytest.approx(TRUTH.step_ms(*work), rel=0.08)


def test_a_fit_predicts_steps_that_pay_for_each_expert_that_they_touch():
    rng = random.Random(0)

    def took_ms(work):
        """Each token chooses 8 of 32 experts, and reading one takes 1 ms."""
        touched = {n for _ in range(work.num_tokens) for n in rng.sample(range(32), 8)}
        return 2 + 0.3 * work.num_tokens + len(touched)

    steps = [decode(count, rng.randrange(1, 2000)) for count in (1, 2, 3, 5, 8, 16, 32)]
    steps += [prefill(0, 256), prefill(500, 48)]
    seen = [(work, took_ms(work)) for work in steps * 20]
    fitted, linear = (TimingFit(seen, 256, 1000, share).timing() for share in (0.25, 0))
    truth = {work: mean(took_ms(work) for _ in range(50)) for work in [*steps, prefill(0, 100)]}
    assert max(abs(fitted.step_ms(*work) / ms - 1) for work, ms in truth.items()) < 0.04
    assert max(abs(linear.step_ms(*work) / ms - 1) for work, ms in truth.items()) > 0.2
    assert (fitted.expert_ms, linear.expert_ms) == (pytest.approx(24, rel=0.05), 0)


def test_the_fit_follows_a_machine_that_slows_down():
    fit = LinearFit()
    for slowdown in 1, 2:
        for count in [1, 30, 200] * 80:
            fit.observe([count], slowdown * (5 + count))
    assert fit.weights() == pytest.approx([10, 2], rel=0.02)


def test_no_weight_is_negative_whatever_the_samples():
    fit = LinearFit()
    for count, ms in (1, 9.0), (100, 3.0), (0, 0.0):
        fit.observe([count, 0], ms)
    assert min(fit.weights()) >= 0


@pytest.mark.parametrize("timing", [TRUTH, WITH_EXPERTS], ids=["dense", "experts"])
@pytest.mark.parametrize(("start", "end"), [(0, 1), (0, 256), (0, 259), (100, 1124), (512, 1300)])
def test_a_prompt_takes_the_sum_of_its_steps(timing, start, end):
    steps = (prefill(at, min(256, end - at)) for at in range(start, end, 256))
    total_ms = sum(timing.step_ms(*work) for work in steps)
    assert timing.prefill_ms(start, end) == pytest.approx(total_ms, rel=0.005)


@pytest.mark.parametrize("kind", ["mock", "builtin"])
async def test_an_engine_has_a_timing_from_the_start_and_keeps_fitting_it(tiny_model, kind):
    async with running_engine(tiny_model, engine=kind) as engine:
        at_first = engine.timing()
        assert at_first.prefill_ms(0, 500) > 0
        await generate(engine, request(random_prompt(500)))
        assert engine.timing() != at_first


@pytest.mark.parametrize("impl", ["baton", pytest.param("transformers", marks=pytest.mark.slow)])
async def test_a_mixture_is_calibrated_on_varied_tokens_and_batch_sizes(
    tmp_path, monkeypatch, impl
):
    save_tokenizer(tmp_path)
    save_model(tmp_path, "granitemoe")
    chunks, run = [], ModelBackend.run
    monkeypatch.setattr(
        ModelBackend, "run", lambda self, step: chunks.extend(step.chunks) or run(self, step)
    )
    async with running_engine(tmp_path, engine="builtin", model_impl=impl) as engine:
        assert engine.timing().expert_share == 3 / 7
    assert {len(chunk.tokens) for chunk in chunks} == {1, 4, 16, 48}
    assert all(len(set(chunk.tokens)) > 0.8 * len(chunk.tokens) for chunk in chunks)
