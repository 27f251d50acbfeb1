"""Makes speculation repeatable, and lets a test choose the proposers and tamper with the draft.

How much is proposed depends on measured time. Here the model has a fixed timing, and the clock
moves only by the predicted time of a draft's steps.
"""

from dataclasses import replace
from functools import partial
from math import inf
from random import Random

import numpy as np
from safetensors.numpy import load_file, save_file

from baton.engine.calibration import calibration_steps
from baton.engine.loading import speculation as loading
from baton.engine.overlap import policy
from baton.engine.speculation import draft, mtp, speculator
from baton.runtime.timing import Timing
from support import models

OFF = {"speculative_config": {"method": "none"}}


def timing(base_ms, token_ms):
    return Timing(base_ms, token_ms, 0, 0, transfer_base_ms=0, transfer_token_ms=0, step_tokens=256)


def with_draft(folder, **config):
    return {"speculative_config": {"model": str(folder), **config}}


def similar_model(source, target):
    """A copy with noise in its weights. As a draft, it is right more often than not."""
    file, rng = models.copy(source, target) / "model.safetensors", np.random.default_rng(0)
    weights = {
        name: (weight * rng.normal(1, 0.025, weight.shape)).astype(weight.dtype)
        for name, weight in sorted(load_file(file).items())
    }
    save_file(weights, file, {"format": "pt"})
    return target


def resize_vocabulary(model, size):
    """Cuts or pads the model's rows for tokens, and leaves its tokenizer as it is."""
    weights = load_file(file := model / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        weights[name] = np.resize(weights[name], (size, weights[name].shape[1]))
    save_file(weights, file, {"format": "pt"})
    models.edit_json(model / "config.json", vocab_size=size)


class Rig:
    """It applies to the engines that are loaded from now on, in this process."""

    def __init__(self, monkeypatch):
        self.now_ms = 0.0
        # Steps this long give a draft a minute of real time, so a busy machine fails no test.
        self.timing, self.draft_timing = timing(4000, 40), timing(100, 1)
        self.only = None  # The name of the one proposer to use, or a proposer of the test's own.
        self.drafts = []
        rig = self

        class FixedSpeculator(speculator.Speculator):
            def __init__(self, proposers, *args):
                if isinstance(rig.only, str):
                    proposers = [each for each in proposers if each.name == rig.only]
                elif rig.only:
                    proposers = [rig.only]
                super().__init__(proposers, *args)

            async def propose(self, sequences, budget, _):
                return await super().propose(sequences, budget, rig.timing)

        def timed_proposer(kind, backend, *args):
            self.drafts.append(TimedDraft(backend, self))
            return kind(self.drafts[-1], *args)

        monkeypatch.setattr(loading, "Speculator", FixedSpeculator)
        # Where steps overlap, the host's measured time must not decide whether to propose.
        monkeypatch.setattr(policy.OverlapPolicy, "proposals_cost_ms", -inf)
        monkeypatch.setattr(policy, "_MAX_STEP_IN_GAPS", inf)
        for kind in draft.DraftProposer, mtp.MtpProposer:
            monkeypatch.setattr(loading, kind.__name__, partial(timed_proposer, kind))
        for module in draft, speculator:
            monkeypatch.setattr(module, "now_ms", lambda: self.now_ms)


class TimedDraft:
    """Wraps a draft's back end. `before_step` runs on its thread, and may block or raise."""

    def __init__(self, backend, rig):
        self.backend, self._rig = backend, rig
        self.before_step = lambda step: None
        self.num_steps, self.total_ms = 0, 0.0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def calibrate(self):
        self.backend.calibrate()
        works = [step.work() for step in calibration_steps(self.backend.memory)]
        return [(work, self._rig.draft_timing.step_ms(*work)) for work in works]

    def run(self, step):
        self.before_step(step)
        took_ms = self._rig.draft_timing.step_ms(*step.work())
        self.num_steps += 1
        self.total_ms += took_ms
        self._rig.now_ms += took_ms
        return self.backend.run(step)


class Adversary:
    """It knows each reply, and proposes any number of its tokens with any of them wrong."""

    name, is_blocking = "adversary", False

    def __init__(self, requests, replies, wrong_tokens=range(models.VOCAB_SIZE)):
        self._rng, self._wrong_tokens = Random(0), wrong_tokens
        self._texts = {
            request.id: request.known_tokens() + list(reply)
            for request, reply in zip(requests, replies, strict=True)
        }

    def propose(self, proposals, prices):
        rng = self._rng
        for reply, proposal in proposals.items():
            right = self._texts[reply.request.id][len(reply.tokens) :]
            error_rate = rng.choice([0, 0.1, 0.5, 1])
            for at in range(rng.randint(0, reply.max_proposals)):
                is_wrong = at >= len(right) or rng.random() < error_rate
                proposal.add(rng.choice(self._wrong_tokens) if is_wrong else right[at], 1.0)


def resumed(request, reply, num_tokens):
    """The request as a frontend sends it after a failover."""
    return replace(request, output=reply[:num_tokens], scores_prompt=False)
