"""How far each mode's predictions are from those of transformers in fp32.

The text is 4,096 tokens of the help that comes with Python.
"""

from pydoc_data.topics import topics

import torch
from harness.rounds import table
from harness.steps import load_backend
from transformers import AutoModelForCausalLM, AutoTokenizer

from baton.engine.model_backend import ModelBackend
from baton.kernels.model import Batch, ScheduledChunk
from baton.runtime.settings.model import DEFAULT_MODEL
from single_worker.speed import OURS

_TOKENS, _TEXTS = 512, 8


def divergence() -> str:
    """On the longest topics of the help that comes with Python."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    texts = sorted(set(topics.values()), key=len)[-_TEXTS:]
    prompts = [tokenizer(text[: 10 * _TOKENS]).input_ids[:_TOKENS] for text in texts]
    oracle = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    with torch.no_grad():
        truth = torch.cat([oracle(torch.tensor([ids])).logits[0] for ids in prompts])
    truth, rows = truth.log_softmax(-1), []
    for name, quantization in OURS.items():
        backend, logits = load_backend(DEFAULT_MODEL, quantization), []
        assert isinstance(backend, ModelBackend)
        for ids in prompts:
            chunk = ScheduledChunk(ids, 0, range(_TOKENS // 16), True, wants_all_logits=True)
            logits.append(torch.tensor(backend.model.forward(Batch.of([chunk]))))
        ours = torch.cat(logits).log_softmax(-1)
        kl = (truth.exp() * (truth - ours)).sum(-1).mean()
        agreement = (truth.argmax(-1) == ours.argmax(-1)).float().mean()
        rows.append([name, f"{kl:.1e}", f"{agreement:.1%}"])
    return table(["", "Mean KL divergence", "Same first choice"], rows)
