"""Baton over HTTP against sentence-transformers in this process, both in float32 on two cores.

A call holds 256 texts, and the next call follows its answer. Baton's time includes HTTP, tokenizing
and decoding base64. sentence-transformers sorts a call's texts by length and pads batches of 32, so
texts of one length are its best case.
"""

import base64
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import httpx
import numpy as np
from harness.rounds import alternate, ratio_text, table
from harness.servers import BATON, running

from baton.runtime.host import resources

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

_NUM_TEXTS = 256
_QUERY = "who hands the baton to the next runner"
# Each is one token for both models, so that texts of as many words are equally long.
_WORDS = "the a runner team race track river city night music green slow old water house of in and"
_LENGTHS = {"12 words": (12, 12), "5 to 100 words": (5, 100)}

Run = Callable[[list[str]], np.typing.ArrayLike]


def _texts(fewest: int, most: int) -> list[str]:
    rng, words = random.Random(0), _WORDS.split()
    return [" ".join(rng.choices(words, k=rng.randint(fewest, most))) for _ in range(_NUM_TEXTS)]


def _embed(http: httpx.Client, texts: list[str]) -> np.typing.ArrayLike:
    reply = http.post("/v1/embeddings", json={"input": texts, "encoding_format": "base64"})
    data = reply.raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data])


def _rerank(http: httpx.Client, texts: list[str]) -> np.typing.ArrayLike:
    reply = http.post("/v1/rerank", json={"query": _QUERY, "documents": texts})
    results = sorted(reply.raise_for_status().json()["results"], key=lambda each: each["index"])
    return np.array([each["relevance_score"] for each in results])


def _in_process(model: str) -> Run:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer

    torch.set_num_threads(resources.count_cores())
    if model == EMBEDDER:
        embedder = SentenceTransformer(model, device="cpu")
        return lambda texts: np.asarray(embedder.encode(texts))
    reranker = CrossEncoder(model, device="cpu")
    return lambda texts: np.asarray(reranker.predict([(_QUERY, text) for text in texts]))


def _texts_per_s(run: Run, texts: list[str]) -> float:
    began, num_calls = time.perf_counter(), 0
    while (took_s := time.perf_counter() - began) < 1:
        run(texts)
        num_calls += 1
    return num_calls * len(texts) / took_s


def _row(name: str, ours: Run, theirs: Run, texts: list[str], rounds: int) -> Sequence[str]:
    error = np.abs(np.subtract(ours(texts), theirs(texts))).max()  # This warms both up, too.
    runs = {run: partial(_texts_per_s, run, texts) for run in (ours, theirs)}
    rates = alternate({"ours": runs[ours], "theirs": runs[theirs]}, rounds).values()
    return [name, *(f"{median(each):.0f}" for each in rates), ratio_text(*rates), f"{error:.0e}"]


def compare(rounds: int) -> str:
    rows = []
    for model, call in (EMBEDDER, _embed), (RERANKER, _rerank):
        theirs = _in_process(model)
        with (
            running([BATON, "serve", model], "curl") as server,
            httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
        ):
            for lengths, (fewest, most) in _LENGTHS.items():
                name = f"{model.partition('/')[2]}, {lengths}"
                rows.append(_row(name, partial(call, http), theirs, _texts(fewest, most), rounds))
    headers = "Texts per second", "Baton", "sentence-transformers", "Ratio", "Largest difference"
    return table(headers, rows)
