"""Seeded requests that use every option of the sampler."""

import json
from dataclasses import replace

from baton.runtime.requests import Request, Sampling
from support.in_process import random_prompt
from support.models import EOS, VOCAB_SIZE

RUNNER = {
    "the runner": {"type": "boolean"},
    "日本語のテキスト": {"enum": ["block after", "block on"]},
}
SCHEMA = {"type": "object", "properties": RUNNER, "required": [*RUNNER]}
GRAMMARS = [
    f"start: %json {json.dumps(SCHEMA | {'additionalProperties': False})}",
    'start: ("hands the baton to " /[a-c]{1,3}/ " naïve 🙂, ")+',
    "start: /[ab]+/",
]
OPTIONS = {
    "temperature": [0, 0, 0.7, 1.4],
    "top_p": [1, 1, 0.8],
    "top_k": [0, 0, 5],
    "min_p": [0, 0, 0.1],
    "presence_penalty": [0, 0, 0.8, -1],
    "frequency_penalty": [0, 0, 0.3],
    "repetition_penalty": [1, 1, 1.3],
}


def random_requests(rng):
    """Some have several choices. A bias for a few tokens gives text that n-grams can predict."""
    requests = []
    for number in range(9):
        options = {name: rng.choice(values) for name, values in OPTIONS.items()}
        sampling = Sampling(**options, seed=rng.getrandbits(64))
        prompt = random_prompt(rng.choice([1, 15, 16, 17, 31, 50]), seed=rng.randrange(4))
        max_tokens = rng.choice([1, 2, 3, 48 - len(prompt) % 16, *rng.sample(range(20, 90), 8)])
        grammar, is_repetitive = GRAMMARS[number] if number < 3 else "", number in (3, 4, 5)
        favoured = rng.sample(range(3, VOCAB_SIZE), 3)
        stops = {EOS} if grammar else set(rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 12])))
        num_logprobs = rng.choice([None, None, 0, 3])
        first = Request(
            f"{number}",
            prompt,
            sampling,
            max_tokens,
            frozenset(stops),
            min_tokens=rng.choice([0, rng.randrange(max_tokens)]),
            logit_bias=dict.fromkeys(favoured, 30.0 if is_repetitive else 1.5)
            if number < 7
            else {},
            grammar=grammar,
            num_logprobs=num_logprobs,
            scores_prompt=num_logprobs is not None and rng.random() < 0.5,
        )
        requests += [
            replace(first, id=f"{number}-{choice}", sampling=replace(sampling, choice=choice))
            for choice in range(rng.choice([1, 1, 3]))
        ]
    return requests
