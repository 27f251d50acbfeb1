"""Worker cards for tests that run no worker."""

from dataclasses import replace

from baton.runtime.cards import Fingerprint, ModelCard, WorkerCard

FINGERPRINT = Fingerprint("weights", "bfloat16", "rope", "float16", block_size=16)
MODEL = ModelCard(("tiny",), "tiny", 4096, 331, FINGERPRINT, "tokenizer", "layout")


def worker_card(worker_id, role="decode", **changes):
    card = WorkerCard(
        worker_id, role, "127.0.0.1:1", "127.0.0.1", 1, MODEL, "mock", "mock", None, ("tcp",), 256
    )
    return replace(card, **changes)
