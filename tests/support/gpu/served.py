"""Random models of a GPU's usual head size, served over HTTP and compared with transformers."""

import os
import random
import shutil
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM
from transformers.convert_slow_tokenizer import bytes_to_unicode

from baton.kvtransfer.ucx_setup import installed_runtimes
from support import models
from support.processes import serving, workers

HAS_GPU = torch.cuda.is_available()
# An NVIDIA card must use UCX, so there a missing NIXL is a failure.
TRANSPORT = "ucx" if (torch.version.cuda if HAS_GPU else installed_runtimes()) else "tcp"
NUM_LOGPROBS = 5
_SIZES = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 128}
_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 2}
MODELS = {
    "llama": {"intermediate_size": 768},
    "qwen3_moe": {"moe_intermediate_size": 128, "num_local_experts": 8, "num_experts_per_tok": 4},
    "qwen3_5": _HEADS | {"linear_num_value_heads": 4, "intermediate_size": 768},
}


@dataclass
class Reply:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[dict[int, float]]  # For each token: its own, and those of the likeliest.
    record: dict


class ServedModel:
    """Saves a bfloat16 model. Its tokenizer is byte-level: a real one, if the kit brought one."""

    def __init__(self, folder, family):
        if real := os.environ.get("TESTED_TOKENIZER"):
            shutil.copytree(real, folder, dirs_exist_ok=True)
        else:
            models.save_tokenizer(folder)
        vocabulary = Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).get_vocab()
        self._ids = {_name_in_logprobs(piece): token for piece, token in vocabulary.items()}
        assert len(self._ids) == len(vocabulary)
        sizes = _SIZES | MODELS[family] | {"vocab_size": len(vocabulary)}
        self._folder, self._exact = folder, models.save_model(folder, family, "bfloat16", **sizes)
        self._has_experts = "num_local_experts" in sizes
        self._rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    @contextmanager
    def serve(self, *flags):
        """Small pools, so that several clusters can share a card."""
        flags += "--prefill=1", "--disaggregation=always", "--max-num-seqs=8"
        flags += "--kv-cache-tokens=8192", "--max-num-batched-tokens=256"
        with serving(self._folder, *flags) as (process, http):
            self.process, start_up = process, process.log
            kernels = {worker["kernels"] for worker in workers(http)}
            assert kernels == {"triton" if HAS_GPU else "native"}
            yield http
        # A kernel that failed its start-up check would have been replaced, with a warning.
        assert [line for line in start_up.splitlines() if "WARNING" in line] == []

    def random_prompt(self, length):
        return random.Random(length).choices(range(20, len(self._ids)), k=length)

    def complete(self, http: httpx.Client, prompt, max_tokens, **options):
        response = http.post("/v1/completions", json=body(prompt, max_tokens, **options))
        assert response.status_code == 200, response.text
        return self.reply(prompt, response.json()["choices"], record_of(http, response))

    def reply(self, prompt, choices, record):
        """Joins a choice, or the parts of a streamed one."""
        reply = Reply(prompt, [], [], record)
        for part in filter(None, (choice["logprobs"] for choice in choices)):
            rows = part["tokens"], part["token_logprobs"], part["top_logprobs"]
            for name, logprob, top in zip(*rows, strict=True):
                reply.tokens.append(self._ids[name])
                reply.logprobs.append({self._ids[n]: p for n, p in (top | {name: logprob}).items()})
        return reply

    def compare(self, replies):
        """Checks every position against transformers in float32, which is fed the same tokens.

        The yardstick is how far transformers itself moves in bfloat16. Another order of rounding
        may typically move twice as far, and at worst three times as far as its worst. Rounding
        may also swap a token's last expert, which must cost under half of what wrong KV does.
        """
        errors = torch.cat([self._errors(reply) for reply in replies])
        (ours, rounding, garbled), worst = errors.median(0).values, errors.max(0).values
        summary = (
            f"over {len(errors)} tokens, logprobs differ from transformers' by {ours:.4f} "
            f"(at worst {worst[0]:.4f}); its own bfloat16 by {rounding:.4f} ({worst[1]:.4f}), "
            f"and with another prompt's KV by {garbled:.4f}"
        )
        assert ours <= 2 * rounding, summary
        assert worst[0] <= max(3 * worst[1], garbled / 2 * self._has_experts), summary
        assert garbled > 2 * rounding, f"wrong KV would pass: {summary}"
        return summary

    def _errors(self, reply):
        """For each token: Baton's error, bfloat16's, and that of another prompt's KV."""
        other = [*reversed(self.random_prompt(len(reply.prompt))[1:]), reply.prompt[-1]]
        exact = _logprobs(self._exact, reply.prompt, reply.tokens)
        rounded = _logprobs(self._rounded, reply.prompt, reply.tokens)
        garbled = _logprobs(self._exact, other, reply.tokens)
        errors = []
        for row, given in enumerate(reply.logprobs):
            ids, values = list(given), torch.tensor(list(given.values()))
            wanted = exact[row, ids]
            ours = (values - wanted).abs().mean()
            missed = (values.max() - exact[row].max()).abs()  # If it left out the likeliest token.
            others = ((each[row, ids] - wanted).abs().mean() for each in (rounded, garbled))
            errors.append([max(ours, missed / 2), *others])
        return torch.tensor(errors)


def body(prompt, max_tokens, **options):
    fixed = {"temperature": 0, "logprobs": NUM_LOGPROBS, "ignore_eos": True}
    return fixed | {"prompt": prompt, "max_tokens": max_tokens} | options


def record_of(http, response):
    return http.get(f"/admin/requests/{response.headers['x-request-id']}").json()


def _logprobs(model, prompt, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits
    return logits[0].float().log_softmax(-1)


_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}


def _name_in_logprobs(piece):
    raw = bytes(map(_BYTES.get, piece))
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
