"""Baton in front of llama-servers: what its routing gains, and what passing through it costs.

For routing, two one-thread servers have the Q8_0 file, six slots each and no host cache. Five chats
of five turns run at once. The first turn has 300 words and the others 30, replies have 16 tokens,
and pauses are about 2 s.

The other rows ask one server directly, or through a frontend and a worker. They take 100 pairs of
short prompts, and 120 pairs of four streams of 32 tokens.
"""

import random
import shlex
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, median
from subprocess import DEVNULL, Popen

import httpx
from harness.rounds import alternate, ratio_text, table
from harness.servers import BATON, Server, running

_FLAGS = "-t 1 -tb 1 -np 6 -c 12288 -b 256 -ub 256 --cache-ram 0 -fa off --metrics"
_WORDS = [word for word in " ".join(sorted(topics.values())).split() if word.isalpha()]
_CHATS, _TURN_WORDS, _REPLY_TOKENS, _THINKING_S = 5, (300, 30, 30, 30, 30), 16, 2.0
_fresh = count()


def compare(programs: Path, folder: Path, rounds: int) -> str:
    model = folder / "Q8_0.gguf"
    command = [str(programs / "llama-server"), "-m", str(model), *shlex.split(_FLAGS)]
    with running(command) as first, running(command) as second:
        with _adopted(model, first, second) as ours:
            modes = {mode: partial(_chats, ours, mode) for mode in ("latency", "round-robin")}
            chats = alternate(modes, rounds)
        with _adopted(model, first) as ours:
            ways = {"through": ours, "direct": first}
            waits = alternate({k: partial(_first_token_ms, v) for k, v in ways.items()}, 100)
            rates = alternate({k: partial(_rate, v) for k, v in ways.items()}, 24 * rounds)
    added_ms = median(a - b for a, b in zip(waits["through"], waits["direct"], strict=True))
    rows = [
        [
            title,
            *(f"{median(each):.1f}" for each in results.values()),
            ratio_text(*results.values()),
        ]
        for title, results in [
            ("Mean TTFT in ms: `latency`, against `round-robin`", chats),
            ("TTFT in ms: through Baton, against direct", waits),
            ("Tokens per second: through Baton, against direct", rates),
        ]
    ]
    figures = table(["", "This", "Against", "Ratio"], rows)
    return f"{figures}\n\nPassing through adds {added_ms:.1f} ms to the first token."


@contextmanager
def _adopted(model: Path, *servers: Server) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        shared = f"--discovery-dir={folder}"
        worker = [BATON, "decode-worker", shared, "--engine=llamacpp", f"--model={model}"]
        workers = [Popen([*worker, f"--engine-url={s.url}"], stderr=DEVNULL) for s in servers]
        try:
            with running([BATON, "frontend", shared]) as frontend:
                while len(httpx.get(f"{frontend.url}/health").json()["instances"]) < len(servers):
                    time.sleep(0.1)
                yield frontend
        finally:
            for process in workers:
                process.terminate()
                process.wait()


def _text(rng: random.Random, num_words: int) -> str:
    start = rng.randrange(len(_WORDS) - num_words)
    return " ".join(_WORDS[start : start + num_words])


def _stream(http: httpx.Client, route: str, **body: object) -> float:
    """The milliseconds to the first event."""
    began, first_s = time.perf_counter(), None
    with http.stream(
        "POST", f"/v1/{route}", json={"temperature": 0, "stream": True, **body}
    ) as reply:
        for line in reply.raise_for_status().iter_lines():
            assert '"error"' not in line[:20], line
            first_s = first_s or time.perf_counter()
    assert first_s
    return 1000 * (first_s - began)


def _client(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.url, timeout=600, trust_env=False, verify=False)


def _chats(server: Server, mode: str) -> float:
    """The two modes of a round get the same chats, but for first words that keep caches apart."""
    run = next(_fresh)

    def chat(number: int) -> list[float]:
        rng, messages, waits = random.Random(f"{run // 2} {number}"), [], []
        for num_words in _TURN_WORDS:
            time.sleep(rng.expovariate(1 / _THINKING_S))
            messages.append({"role": "user", "content": f"{run} {_text(rng, num_words)}"})
            body = {"messages": messages, "max_tokens": _REPLY_TOKENS, "temperature": 0}
            reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
            messages.append(reply["choices"][0]["message"])
            waits.append(http.get(f"/admin/requests/{reply['id']}").json()["ms"]["first_token"])
        return waits

    with _client(server) as http, ThreadPoolExecutor(_CHATS) as pool:
        http.patch("/admin/router", json={"mode": mode}).raise_for_status()
        return float(mean(wait for waits in pool.map(chat, range(_CHATS)) for wait in waits))


def _prompt(num_words: int) -> str:
    run = next(_fresh)
    return f"{run % 10}{run:05} {_text(random.Random(0), num_words)}"


def _first_token_ms(server: Server) -> float:
    with _client(server) as http:
        return _stream(http, "completions", prompt=_prompt(4), max_tokens=2)


def _rate(server: Server) -> float:
    def complete(_: int) -> None:
        _stream(http, "completions", prompt=_prompt(8), max_tokens=32, ignore_eos=True)

    with _client(server) as http, ThreadPoolExecutor(4) as pool:
        began = time.perf_counter()
        return 32 * len(list(pool.map(complete, range(4)))) / (time.perf_counter() - began)
