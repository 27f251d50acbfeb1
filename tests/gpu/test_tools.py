"""Compiling for cards that are not here, and the benchmark's own code."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from baton.engine.loading.backends import find_decoder
from baton.kernels.random_programs import random_decoder
from baton.runtime.settings.commands import EngineSettings
from support.kernels import SIZES

HERE = Path(__file__).parent
BENCHMARK = HERE.parents[1] / "benchmarks/gpu.py"
# For one program. An A100 has 163 KiB, but the smaller cards of its generation have 99.
SHARED_KIB = {"sm_80": 99, "sm_90": 227, "gfx942": 64}


@pytest.mark.slow
@pytest.mark.timeout(900)  # With nothing cached, it compiles for minutes.
@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_kernel_compiles_and_fits_in_shared_memory(target):
    command = [sys.executable, "-P", HERE / "ahead_of_time.py", target]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    kernels = json.loads(printed)
    names = {"_add_and_normalize", "_activate", "_prepare_heads", "_attend", "_merge"}
    names |= {"solve_delta_tiles"}
    names |= {"count_tokens", "scan_logits", "_pick_tokens", "_score_tokens"}
    names |= {"_multiply", "_convolve", "_scan_delta_rule", "_log_delta_rule"}
    names |= {"_route", "_group_pairs", "_mix", "_expand", *["_round_to_fp8"] * (target == "sm_90")}
    assert {name for name, _, binary_bytes in kernels if binary_bytes} == names
    assert [each for each in kernels if each[1] > SHARED_KIB[target] * 1024] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["8b", "int4", "hybrid", "experts", "http"])
def test_the_benchmark_runs_on_a_tiny_shape(name):
    command = [sys.executable, BENCHMARK, name, "--tiny", "--json", "--profile"]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"})
    cases = {each["case"]: each for each in map(json.loads, printed.splitlines())}
    assert all(each["model"] == f"tiny {name}" for each in cases.values())
    assert b"target" not in printed
    if name == "http":
        assert cases["4 streams"]["token_ms"] > 0
    else:
        assert cases["4 streams"]["share"] > 0
        assert "profile of 1 stream" in cases


def test_the_benchmark_counts_the_work_of_llama_3_8b(tmp_path, monkeypatch):
    """Meta gives 8,030,261,248 parameters, of which 266,240 are in norms."""
    monkeypatch.syspath_prepend(BENCHMARK.parent)
    from on_gpu.limits import Work
    from on_gpu.models import MODELS

    (tmp_path / "config.json").write_text(json.dumps(MODELS["8b"].config))
    *_, decoder = find_decoder(EngineSettings(model=str(tmp_path), device="cpu"))
    program = decoder.architecture.dummy_program("bfloat16")
    work, table = Work(program, decoder.layout, None), 128_256 * 4096
    read = 8_030_261_248 - 266_240 - table
    assert work.decode_bytes(2, 1000) == 2 * read + 2000 * 128 * 1024
    weights, attention = (read - table) * 31 / 32 + 4096 * 6144, 31 * 4096 * 2048
    assert work.prefill_flops(2048) == 2 * 2048 * (weights + attention)


def test_the_gpu_is_idle_only_where_no_kernel_runs(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK.parent)
    from on_gpu.kernel_times import KernelTimes

    assert KernelTimes([(100, 150, "a"), (110, 120, "b"), (175, 200, "a")]).idle_share() == 0.25
    with (times := KernelTimes()).recording():
        torch.ones(8, device="cuda" if torch.cuda.is_available() else "cpu").sum().item()
    assert " kernels, idle " in str(times)


def test_the_benchmark_says_when_there_is_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.syspath_prepend(BENCHMARK.parent)
    monkeypatch.setattr(sys, "argv", ["gpu.py"])
    with pytest.raises(SystemExit, match="finds no GPU"):
        runpy.run_path(str(BENCHMARK), run_name="__main__")


def test_a_model_makes_progress_while_triton_compiles(build):
    """Or a worker would be called stuck when a request needs a kernel for the first time."""
    from triton.compiler import compiler

    model, _ = build(random_decoder(SIZES, "float32"))
    seen = [model.progress, model.progress]

    class Probe(compiler.GPUTarget):
        def __getattribute__(self, name):
            seen.extend([model.progress, model.progress])
            raise InterruptedError

    with pytest.raises(InterruptedError):
        compiler.compile(None, object.__new__(Probe))
    assert seen[0] == seen[1] < seen[2] < seen[3] == model.progress
