from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from baton.engine.backend import SamplingInput
from baton.engine.sampling.rows import random_key
from baton.engine.sampling.sampler import start_sampling
from baton.kernels.native.choice import choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.reference import ReferenceModel
from baton.runtime.requests import Sampling
from support.kernels import make

LOGITS = np.random.default_rng(0).normal(0, 1.5, 24).astype(np.float32)
SEEN = [int(LOGITS.argmax()), int(LOGITS.argmin()), 3, 3]


@pytest.fixture(scope="module", params=["native", "numpy"])
def pick(request):
    is_native = request.param == "native"
    model, _ = make(partial(NativeModel, choose_kernels().library) if is_native else ReferenceModel)

    def pick(logits, tokens=(0,), num_prompt_tokens=1, **sampling):
        inputs = SamplingInput(Sampling(**sampling), tokens, num_prompt_tokens)
        return start_sampling(model, np.array([logits], np.float32), [inputs]).result()[0][0]

    return pick


FILTERS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.3, "temperature": 1.7, "top_k": 9, "top_p": 0.8, "min_p": 0.4},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_gives(pick, sampling):
    scores = torch.tensor(LOGITS[None])
    for name, value in sampling.items():
        scores = FILTERS[name](value)(torch.tensor([SEEN]), scores)
    expected, num_draws = scores.softmax(-1)[0].numpy(), 4000

    counts = Counter(pick(LOGITS, SEEN, 2, seed=seed, **sampling) for seed in range(num_draws))
    shares = np.array([counts[token] / num_draws for token in range(len(LOGITS))])
    four_deviations = 4 * np.sqrt(expected * (1 - expected) / num_draws)
    assert (np.abs(shares - expected) <= four_deviations).all()


@pytest.mark.parametrize(
    ("penalties", "winner"),
    [
        ({"presence_penalty": 0.4}, 1),
        ({"presence_penalty": 1.1}, 0),
        ({"frequency_penalty": 0.6}, 2),
        ({"frequency_penalty": 1.1}, 0),
    ],
)
def test_presence_and_frequency_count_the_reply_and_not_the_prompt(pick, penalties, winner):
    prompt, reply = [0, 0, 0], [1, 1, 2]
    assert pick([1.0, 2.0, 1.7], prompt + reply, 3, temperature=0, **penalties) == winner


def test_randomness_depends_on_seed_choice_and_position_and_nothing_else():
    def number(tokens, **sampling):
        return random_key(SamplingInput(Sampling(**sampling), tokens, 1))

    assert number([1, 2], seed=7) == number([5, 6], seed=7, temperature=0.3)
    others = number([1, 2], seed=8), number([1, 2], seed=7, choice=1), number([1, 2, 3], seed=7)
    assert len({number([1, 2], seed=7), *others}) == 4


@given(
    logits=st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=40),
    temperature=st.floats(0, 2),
    top_p=st.floats(0, 1),
    top_k=st.integers(0, 50),
    min_p=st.floats(0, 1),
    seed=st.integers(0, 2**64 - 1),
)
def test_any_allowed_settings_give_one_of_the_top_k(pick, logits, top_k, **sampling):
    token = pick(logits, top_k=top_k, **sampling)
    assert sum(other > logits[token] for other in logits) < (top_k or len(logits))


def test_logits_that_are_not_numbers_give_no_token(pick):
    assert pick([0.0, np.nan], temperature=0) is None


def test_neighbouring_and_distant_ids_of_a_large_vocabulary_get_their_shares(pick):
    logits, ids = np.full(5000, np.log(0.2 / 4996)), [0, 1, 4096, 4097]
    logits[ids] = np.log([0.1, 0.3, 0.25, 0.15])
    tokens = np.array([pick(logits, seed=seed) for seed in range(3000)])
    np.testing.assert_allclose([(tokens == n).mean() for n in ids], np.exp(logits[ids]), atol=0.025)


def test_similar_distributions_mostly_give_the_same_token(pick):
    rng = np.random.default_rng(1)
    target = rng.normal(0, 1, 1000)
    draft = target + rng.normal(0, 0.3, 1000)
    # Their total variation is about 0.12, so at least (1 - 0.12) / (1 + 0.12) should agree.
    assert np.mean([pick(target, seed=n) == pick(draft, seed=n) for n in range(400)]) > 0.75
