"""Which features work where torch is not installed, and what the others say."""

import json
import os
import subprocess
import sys

import pytest

from baton.engine.loading.devices import usable_gpus
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import EngineSettings
from support.processes import refusal
from support.waiting import PATIENCE_S

GENERATE = """
import json, sys
from baton import LLM, SamplingParams

with LLM(sys.argv[1], dtype="float32", threads=1, **json.loads(sys.argv[2])) as llm:
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    print(list(llm.generate(list(range(5, 45)), params)[0].outputs[0].token_ids))
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
    return {**os.environ, "PYTHONPATH": str(tmp_path)}


@pytest.mark.slow
def test_cpu_ranks_on_one_host_give_the_tokens_of_one_rank(tiny_model, env):
    def tokens(**split):
        command = [sys.executable, "-c", GENERATE, str(tiny_model), json.dumps(split)]
        return json.loads(subprocess.check_output(command, env=env, timeout=PATIENCE_S))

    expected = tokens()
    assert len(expected) == 8
    assert tokens(tensor_parallel_size=2, kv_cache_distributed_size=4) == expected


def test_the_torch_kernels_say_how_to_install_it(tiny_model, env):
    line = refusal("decode-worker", "--model", tiny_model, "--kernels", "torch", env=env)
    assert "needs torch" in line
    assert "pip install torch" in line


def test_the_transformers_back_end_says_how_to_install_it(tiny_model, env):
    line = refusal("decode-worker", "--model", tiny_model, "--model-impl", "transformers", env=env)
    assert "pip install torch 'transformers>=5.27'" in line
    assert "WORKER_IMAGE=nvidia docker compose up" in line


def test_a_gpu_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SettingsError, match=r"cuda needs torch.*pip install torch"):
        usable_gpus(EngineSettings(device="cuda"))
