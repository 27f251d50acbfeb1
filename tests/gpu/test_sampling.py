"""Sampling on the device, alone and under the engine's back end."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton.engine.backend import SamplingInput, Step
from baton.engine.model_backend import ModelBackend
from baton.engine.ranks.rank_group import RankGroup
from baton.engine.sampling.logits_processor import LogitsProcessor
from baton.engine.sampling.rows import LogitRows, ScoredChunk
from baton.engine.sampling.sampler import start_sampling
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.random_programs import random_decoder
from baton.kernels.reference import ReferenceModel
from baton.kernels.sampling import RowSampling, sample_row
from baton.kernels.triton.logits import TensorLogits
from baton.kernels.triton.model import TritonModel
from baton.kernels.triton.sampling import fallback, picking
from baton.kernels.triton.sampling.sampler import DeviceSampler
from baton.runtime.grammars import Grammars
from baton.runtime.model_files.locate import find_model
from baton.runtime.model_files.text_files import load_text_files
from baton.runtime.requests import Sampling
from baton.runtime.thinking import BudgetEnforcer, ThinkingBudget
from support.in_process import random_prompt, request
from support.kernels import SIZES, WITH_EXPERTS, layout_of, make, program_of
from support.models import save_llama


@pytest.fixture(params=[picking.sample, fallback.sample], ids=["triton", "torch"])
def on_device(request, device):
    """Makes `TensorLogits` that share one sampler, as a slice of rows whose rest is NaN."""
    sampler = DeviceSampler(device, request.param)

    def on_device(logits, dtype=torch.float32):
        wider = np.pad(logits, [(0, 0), (0, 16 - logits.shape[1] % 16)], constant_values=np.nan)
        return TensorLogits(torch.tensor(wider).to(device, dtype), sampler)[:, : logits.shape[1]]

    return on_device


def random_options(rng, count):
    filters = [0, 1e-5, 0.7, 1, 2], [0, 0.13, 0.61, 0.95, 1, 1], [0, 0, 0, 0.1, 1]
    keys, top_k = rng.integers(2**64, size=count, dtype=np.uint64), [0, 0, 0, 1, 7, 300, 2**31 - 1]
    columns = [rng.choice(each, count).tolist() for each in (*filters, top_k)]
    return list(map(RowSampling, [0, 2**64 - 1, *keys[2:].tolist()], *columns))


@pytest.mark.parametrize(
    ("num_rows", "width", "dtype"),
    [
        (16, 257, "float32"),
        (12, 9001, "bfloat16"),
        (4, 128_256, "bfloat16"),
        (4, 262_144, "float32"),
    ],
)
def test_each_row_gets_the_token_that_numpy_chooses(on_device, device, num_rows, width, dtype):
    if device.type == "cuda":
        num_rows = 300
    elif width > 10_000:
        pytest.skip("this takes too long in the interpreter")
    rng = np.random.default_rng(width)
    logits = rng.standard_normal((num_rows, width), np.float32)
    logits *= rng.choice([0.3, 2, 6], (num_rows, 1))
    logits[::3] = logits[::3].round()  # Ties.
    logits[::2][rng.random(logits[::2].shape) < 0.3] = -np.inf
    rounded, options = on_device(logits, getattr(torch, dtype)), random_options(rng, num_rows)
    assert rounded.sample(options) == list(map(sample_row, np.asarray(rounded), options))


@pytest.mark.parametrize("top_p", [0.25, 0.5, 1])
def test_tokens_that_tie_with_the_last_one_kept_are_kept(on_device, top_p):
    logits = np.tile(np.float32([0, 1, 1, -0.0, 1, 0, 1, -9]), (5, 1))
    options = [RowSampling(7**key, 9, top_p, 0, key) for key in range(1, 6)]
    assert on_device(logits).sample(options) == list(map(sample_row, logits, options))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_has_no_token(on_device, temperature):
    rows = np.float32([[0, np.nan], [np.inf, 0], [-np.inf, -np.inf], [-np.inf, 1]])
    inputs = SamplingInput(Sampling(temperature=temperature, top_p=0.9), [0], 1)
    pending = start_sampling(None, on_device(rows), [inputs] * 4)
    assert pending.result() == [[None], [None], [None], [1]]
    assert pending.tokens.tolist() == [0, 0, 0, 1]


def step_on(make_logits, raw, inputs, suppressed=(), rows=None):
    """With no `make_logits`, the host samples, in NumPy."""
    numpy = SimpleNamespace(sample=lambda logits, params: list(map(sample_row, logits, params)))
    logits = make_logits(raw) if make_logits else raw.copy()
    return start_sampling(numpy, logits, inputs, suppressed, rows).result()


def flatten(scores):
    return [x for each in scores for x in (each.logprob, *each.top_tokens, *each.top_logprobs)]


def test_penalties_follow_sequences_that_leave_return_and_lose_their_slots(on_device):
    rng, width = np.random.default_rng(0), 12
    penalties = [{"repetition_penalty": 1.5}, {"presence_penalty": 1}, {"frequency_penalty": 0.7}]
    penalties.append({"repetition_penalty": 0.6, "frequency_penalty": -0.3})
    # Each arrives with earlier output, and with an id that these logits lack.
    known = [[9999, *rng.integers(width, size=7).tolist(), 4000] for _ in penalties]
    for chosen in [0, 1], [0, 1], [2, 1], [0, 3], [0, 1, 3], [3, 2, 0], [0, 3], [1]:
        inputs = [
            SamplingInput(Sampling(0, **penalties[n]), known[n], 5, sequence_number=n or None)
            for n in chosen
        ]
        raw = rng.normal(0, 0.5, (len(chosen), width)).astype(np.float32)
        expected = step_on(None, raw, inputs)
        assert step_on(on_device, raw, inputs) == expected
        for number, tokens in zip(chosen, expected, strict=True):
            known[number] += tokens * 2


def test_a_step_uploads_only_the_tokens_that_are_new(device):
    sizes = []
    sampler = DeviceSampler(device, lambda work: sizes.append(work.table.counted.size))
    logits, known = TensorLogits(torch.zeros(1, 16, device=device), sampler), [3] * 1000
    for count in 1, 3, 0:
        inputs = SamplingInput(Sampling(repetition_penalty=2), known, 900, sequence_number=0)
        start_sampling(None, logits, [inputs])
        known += [5] * count
    assert sizes == [1000, 1, 3]


def test_proposals_grammars_budgets_and_logprobs_are_as_on_the_host(on_device, tiny_model):
    files = load_text_files(find_model(str(tiny_model), weights=False), tokenizer=None)
    grammars, width, prompt = Grammars(files), files.num_token_ids, [4, 5, 6]
    plain = request(prompt, temperature=0.5, seed=1, frequency_penalty=2, repetition_penalty=1.2)
    stops = {"stop_token_ids": {8, *files.eos_token_ids}}
    requests = [
        replace(plain, logit_bias={7: 9, 8: 20, 9: 99, 2**20: 1}, min_tokens=4, **stops),
        replace(plain, grammar="start: /[a-c]{40}/", num_logprobs=2),
        replace(plain, grammar='start: "a"', min_tokens=9, **stops),
        replace(plain, num_logprobs=0),
    ]
    budget = ThinkingBudget(2, "", "done", [11, 12])

    def replies(make_logits, proposals_for):
        rng, known = np.random.default_rng(0), [list(prompt) for _ in requests]
        by_position = rng.normal(0, 2, (len(requests), 12, width)).astype(np.float32)
        processors = [LogitsProcessor.of(each, grammars) for each in requests]
        # A rejected proposal would look like the end of reasoning.
        enforcer = BudgetEnforcer(budget, lambda tokens: "done" * (9 in tokens))
        while going := [n for n, tokens in enumerate(known) if len(tokens) < 8]:
            inputs, raw = [], []
            for n in going:
                guesses, own = proposals_for(n, len(known[n])), enforcer if n == 3 else None
                state = known[n], len(prompt), processors[n], guesses, None, own
                inputs.append(SamplingInput(requests[n].sampling, *state, sequence_number=n))
                raw += list(by_position[n, len(known[n]) :][: 1 + len(guesses)])
            sampled = step_on(make_logits, np.array(raw), inputs, suppressed=[9])
            for n, tokens in zip(going, sampled, strict=True):
                known[n] += tokens
        return known, [flatten(processors[n].take_scores(9, False).tokens) for n in (1, 3)]

    expected, scores = replies(None, lambda *_: [])
    assert (expected[0][7], expected[3][5:7]) == (8, [11, 12])
    assert expected[2][4] in files.eos_token_ids

    def one_right(n, length):
        return [expected[n][length], 9] if length == 3 else expected[n][length:7]

    tokens, actual = replies(on_device, one_right)
    assert tokens == expected
    assert actual == [pytest.approx(each, abs=1e-4) for each in scores]


@pytest.mark.parametrize("width", [3, 5000])
def test_logprobs_are_those_of_the_raw_logits_across_slabs(on_device, device, width, monkeypatch):
    monkeypatch.setattr(picking, "SLAB_ROWS", 2)
    width *= 50 if device.type == "cuda" and width > 3 else 1
    raw = np.random.default_rng(0).normal(0, 3, (4, width)).astype(np.float32)
    raw[1], raw[2, :-2] = raw[1].round(), -np.inf
    prompt, count = [0, 1, width + 5, width - 1], 20 if device.type == "cuda" else 4
    asked = request(prompt, repetition_penalty=5)
    asked = replace(asked, num_logprobs=count, scores_prompt=True, logit_bias={1: 100})
    processor = LogitsProcessor(asked, None)
    rows = LogitRows([3], [ScoredChunk(processor, range(4), 0)])
    inputs = SamplingInput(asked.sampling, prompt, 4, processor)
    assert step_on(on_device, raw, [inputs], rows=rows) == [[1]]

    logprobs = torch.tensor(raw).double().log_softmax(1).clamp(min=-9999).numpy()
    expected = []
    for row, token in zip(logprobs, [*prompt[1:], 1], strict=True):
        top = np.argsort(-row, kind="stable")[:count]
        expected += [row[token] if token < width else -9999, *top, *row[top]]
    scores = processor.take_scores(1, with_prompt=True)
    assert flatten([*scores.prompt, *scores.tokens]) == pytest.approx(expected, abs=1e-4)


def test_a_scored_prompt_that_is_not_finite_fails_its_request(on_device):
    asked = replace(request([0, 1]), num_logprobs=1, scores_prompt=True)
    processor, raw = LogitsProcessor(asked, None), np.float32([[0, np.nan], [0, 1]])
    rows = LogitRows([1], [ScoredChunk(processor, range(2), 0)])
    inputs = SamplingInput(asked.sampling, [0, 1], 2, processor)
    assert step_on(on_device, raw, [inputs], rows=rows) == [[None]]


def refuse(work):
    raise RuntimeError("at 3:4\nno such instruction")


def forget_counts(work):
    work.words[work.table.counted.start :][: work.table.counted.size] = 2**20
    fallback.sample(work)


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(refuse, "does not run (RuntimeError: no such"), (forget_counts, "does not match")],
)
def test_a_sampler_that_fails_its_check_is_replaced(device, fallbacks, kernel, fault):
    program = random_decoder(replace(SIZES, num_layers=1), "float32")
    model = TritonModel(program, None, device=device, enforce_eager=True)
    model.kernels, model.sampler.sample = fallbacks, kernel
    model.check_kernels(layout_of(program, is_transposed=False))
    (warning,) = model.kernels.warnings
    assert fault in warning
    assert model.sampler.sample is fallback.sample


def backend_of(model, memory):
    return ModelBackend(model, memory, RankGroup(memory.layout, memory.num_blocks), 320)


def generate(backend, requests, processors, count):
    known = [list(each.prompt) for each in requests]
    scorers = {
        row: processor
        for row, processor in enumerate(processors)
        if processor and processor.scores_prompt
    }
    for _ in range(count):
        chunks, inputs = [], []
        for row, (tokens, each) in enumerate(zip(known, requests, strict=True)):
            start = 0 if len(tokens) == len(each.prompt) else len(tokens) - 1
            chunks.append(
                ScheduledChunk(tokens[start:], start, [2 * row, 2 * row + 1], True, row in scorers)
            )
            inputs.append(SamplingInput(each.sampling, tokens, len(each.prompt), processors[row]))
        for tokens, new in zip(known, backend.run(Step(chunks, inputs, scorers)), strict=True):
            tokens += new
        scorers = {}
    return known


def test_a_tiny_model_generates_what_transformers_does(build, tmp_path):
    oracle, prompt = save_llama(tmp_path), random_prompt(13)
    options = {"kernels": None, "enforce_eager": False, "max_num_seqs": 2}
    backend = backend_of(*build(program_of(find_model(str(tmp_path), weights=True)), **options))
    for _ in range(2):  # The second time, the first reply's tokens are suppressed.
        suppressed = [*backend.suppressed_ids, *range(320, 331)]
        expected = oracle.generate(
            torch.tensor([prompt]), max_new_tokens=6, suppress_tokens=suppressed
        ).tolist()
        assert generate(backend, [request(prompt)], [None], 6) == expected
        backend.suppressed_ids = expected[0][len(prompt) :]


def test_penalties_biases_and_logprobs_are_those_of_the_host(build):
    sizes = replace(SIZES, num_layers=1, num_heads=2, num_kv_heads=1)
    program, prompt = random_decoder(sizes, "float32"), [*random_prompt(5), 325]
    biased = request(prompt, temperature=1, seed=3, repetition_penalty=1.5)
    requests = [
        request(prompt),
        request(prompt, repetition_penalty=3, presence_penalty=-3),
        replace(biased, logit_bias={7: 5.0}, num_logprobs=2, scores_prompt=True),
        request(prompt, temperature=0.8, seed=1, top_p=0.5, frequency_penalty=-2),
    ]

    def outcome(backend):
        processor = LogitsProcessor(requests[2], None)
        tokens = generate(backend, requests, [None, None, processor, None], 5)
        scores = processor.take_scores(5, with_prompt=True)
        return tokens, [score.logprob for score in (*scores.prompt, *scores.tokens)]

    tokens, logprobs = outcome(backend_of(*build(program)))
    expected = outcome(backend_of(*make(ReferenceModel, 1, "float32", program)))
    assert tokens == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=1e-4)
    assert len(logprobs) == 10


@contextmanager
def no_waits(device, monkeypatch):
    """On a GPU, torch itself refuses each wait. On a CPU, the calls that would be one fail."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    with monkeypatch.context() as patch:
        for name in "tolist", "item", "numpy", "cpu", "nonzero", "__bool__", "__int__":
            patch.setattr(torch.Tensor, name, lambda *_, name=name: pytest.fail(f"{name} waits"))
        yield


def test_a_step_waits_for_the_device_only_for_its_result(build, device, monkeypatch):
    model, _ = build(random_decoder(WITH_EXPERTS, "float32"))
    asked = request([4, 5, 6], temperature=1, top_k=5, top_p=0.9, repetition_penalty=1.2)
    asked = replace(asked, logit_bias={7: 100}, num_logprobs=1)
    chunk = ScheduledChunk(asked.prompt, 0, [0], True)
    inputs = SamplingInput(asked.sampling, asked.prompt, 3, LogitsProcessor(asked, None))
    if device.type == "cuda":  # Loading a kernel may wait.
        start_sampling(model, model.forward(Batch.of([chunk])), [inputs], [3]).result()
    with no_waits(device, monkeypatch):
        pending = start_sampling(model, model.forward(Batch.of([chunk])), [inputs], [3])
    assert pending.result() == [[7]]
