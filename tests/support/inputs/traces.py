"""Seeded traffic traces for the replay and sizing tests."""

import json
import random
from itertools import count

from baton.runtime.traffic_trace import RecordedRequest


def conversations(num_requests, seed=0, gap_ms=120):
    """Chats that share a system prompt and grow turn by turn."""
    rng, ids, chats, trace, now_ms = random.Random(seed), count(1), [], [], 0
    for _ in range(num_requests):
        if not chats or rng.random() < 0.5:
            chats.append([0])
        chat = rng.choice(chats[-20:])
        chat += [next(ids) for _ in range(int(rng.expovariate(1 / 8)))]
        del chat[80:]
        now_ms += rng.expovariate(1 / gap_ms)
        length = 512 * len(chat) + rng.randrange(512)
        trace.append(traced(now_ms, length, rng.randrange(700), list(chat)))
    return trace


def traced(timestamp, input_length, output_length, hash_ids):
    return RecordedRequest(
        timestamp=timestamp,
        input_length=input_length,
        output_length=output_length,
        hash_ids=hash_ids,
    )


def as_lines(trace):
    return "".join(json.dumps(request.model_dump(exclude={"version"})) + "\n" for request in trace)
