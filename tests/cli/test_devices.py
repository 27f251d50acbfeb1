"""Choosing and sharing GPUs, of which these tests only pretend to have some."""

import argparse

import pytest

from baton.cli.doctor.placement import judge_placement, socket_of
from baton.cli.flags import parse_settings
from baton.engine.loading import devices
from baton.engine.loading.devices import Gpus, gpus_for
from baton.engine.loading.sizing import GpuMemory, count_gpu_blocks
from baton.kernels.layout import KvLayout
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import KvWorkerSettings
from baton.supervisor.placement import place_workers

GB = 10**9


@pytest.fixture
def pretend(monkeypatch):
    return lambda *gpus: monkeypatch.setattr(devices, "find_gpus", lambda: Gpus(*gpus))


def parsed(*flags, command="serve"):
    return parse_settings(argparse.ArgumentParser(f"baton {command}"), list(flags))


@pytest.mark.parametrize(
    ("count", "flags", "expected"),
    [
        (0, [], [("decode", "auto", 0.9), ("prefill", "auto", 0.9)]),
        (2, ["--device=cpu"], [("decode", "cpu", 0.9), ("prefill", "cpu", 0.9)]),
        (2, [], [("decode", "cuda:0", 0.9), ("prefill", "cuda:1", 0.9)]),
        (1, [], [("decode", "cuda:0", 0.9)]),
        (1, ["--prefill=1"], [("decode", "cuda:0", 0.45), ("prefill", "cuda:0", 0.45)]),
        (3, ["--tensor-parallel-size=2"], [("decode", "cuda:0", 0.9)]),
        (8, ["--tensor-parallel-size=2"], [("decode", "cuda:0", 0.9)]),
        (0, ["--pipeline-parallel-size=2"], [("decode", "auto", 0.9)]),
        (
            6,
            ["--device=cuda:1", "--tensor-parallel-size=2", "--decode=2"],
            [("decode", "cuda:1", 0.45), ("decode", "cuda:3", 0.9), ("prefill", "cuda:1", 0.45)],
        ),
    ],
)
def test_serve_assigns_gpus_to_workers(pretend, count, flags, expected):
    pretend(count)
    placement = place_workers(parsed(*flags))
    seen = [
        (c.removesuffix("-worker"), s.device, s.gpu_memory_utilization)
        for c, s in placement.workers
    ]
    assert seen == expected
    assert ("one worker does both" in (placement.note or "")) == (len(expected) == 1)


@pytest.mark.parametrize(
    ("gpus", "settings", "message"),
    [
        ([0], {"device": "cuda"}, "torch sees 0 GPUs"),
        ([2], {"device": "cuda:2"}, "torch sees 2 GPUs"),
        ([1], {}, "2 ranks need a GPU each, but there are 1"),
        ([2, False], {}, "needs triton"),
        ([2], {"device": "cuda", "kernels": "native"}, "needs the triton kernels"),
    ],
)
def test_cards_that_cannot_be_had_are_refused(pretend, gpus, settings, message):
    pretend(*gpus)
    with pytest.raises(SettingsError, match=message):
        gpus_for(KvWorkerSettings(**settings), num_ranks=2)


def test_the_pool_gets_what_the_weights_and_a_step_leave_of_the_share():
    layout = KvLayout.uniform(
        num_layers=5, num_kv_heads=1, head_dim=50, block_size=16, dtype="float16"
    )

    def tokens(free_gb=80, copies=1, **settings):  # Of 1,000 bytes each.
        room = GpuMemory(80 * GB, free_gb * GB, weight_bytes=16 * GB, step_bytes=2 * GB)
        return 16 * count_gpu_blocks(KvWorkerSettings(**settings), layout, room, copies)

    assert tokens() == 54_000_000
    assert tokens(gpu_memory_utilization=0.25) == tokens(free_gb=20) == 2_000_000
    assert tokens(kv_cache_tokens=640, copies=4) == 160
    for settings in {"gpu_memory_utilization": 0.2}, {"kv_cache_tokens": 10**8}:
        with pytest.raises(SettingsError, match=r"16\.00 GB.*lower --kv-cache-tokens, --max-num-b"):
            tokens(**settings)


def test_a_tensor_group_across_sockets_is_warned_of(tmp_path):
    for path, text in {
        "sys/bus/pci/devices/0000:17:00.0/local_cpulist": "0-15,32-47",
        "sys/bus/pci/devices/0000:b3:00.0/local_cpulist": "16-31,48-63",
        "sys/devices/system/cpu/cpu0/topology/physical_package_id": "0",
        "sys/devices/system/cpu/cpu16/topology/physical_package_id": "1",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(f"{text}\n")
    sockets = {n: socket_of(f"0000:{'17' if n < 2 else 'b3'}:00.0", tmp_path) for n in range(4)}

    def levels(**split):
        workers = [("decode-worker", KvWorkerSettings(device="cuda:0", **split))]
        return [finding.level for finding in judge_placement(workers, sockets)]

    assert levels(tensor_parallel_size=2, pipeline_parallel_size=2) == ["ok"]
    assert levels(tensor_parallel_size=4) == ["ok", "warning"]


def test_a_switch_takes_no_value_and_reaches_the_workers(tmp_path, monkeypatch):
    assert parsed("--enforce-eager", "a/b").model == "a/b"
    assert place_workers(parsed("--enforce-eager", "--device=cpu")).workers[0][1].enforce_eager
    (config := tmp_path / "baton.toml").write_text("enforce_eager = true")
    assert parsed(f"--config={config}").enforce_eager
    assert not parsed(f"--config={config}", "--no-enforce-eager").enforce_eager
    monkeypatch.setenv("BATON_ENFORCE_EAGER", "1")
    assert parsed().enforce_eager


@pytest.mark.parametrize(
    ("gigabytes", "flags", "expected"),
    [
        (85, [], (256, 8192)),
        (48, [], (128, 4096)),
        (24, [], (64, 2048)),
        (85, ["--device=cpu"], (64, 256)),
        (85, ["--max-num-seqs=3", "--max-num-batched-tokens=99"], (3, 99)),
    ],
)
def test_the_limits_of_a_step_follow_the_card(pretend, monkeypatch, gigabytes, flags, expected):
    pretend(1)
    monkeypatch.setattr(devices, "gpu_bytes", lambda _: gigabytes * GB)
    settings = parsed(*flags)
    assert (devices.max_seqs(settings), devices.step_tokens(settings)) == expected
