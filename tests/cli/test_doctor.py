"""`baton doctor`. GPUs and RDMA ports are simulated by files and programs in the real formats."""

import json
import os
import shutil
import socket
import subprocess
from dataclasses import replace
from functools import partial

import psutil
import pytest
from safetensors.numpy import load_file

from baton.cli.doctor import model as doctor_model
from baton.cli.doctor.checks import run_checks
from baton.cli.doctor.compute import NativeKernels, TorchBuild, judge_compute, what_triton_lacks
from baton.cli.doctor.finding import Finding, failure_from_error, format_size
from baton.cli.doctor.gpus import Gpu, GpuPlatform, gather_gpus, judge_gpus
from baton.cli.doctor.host import gather_host, judge_host
from baton.cli.doctor.isolation import ProbeFailure, run_isolated, try_read
from baton.cli.doctor.model import HostCapacity, ModelNeeds, examine_model, judge_fit
from baton.cli.doctor.services import check_discovery, check_https, check_nats, check_trust
from baton.cli.doctor.tracing import check_tracing, collector_address
from baton.cli.doctor.transfer import FabricInfo, UcxInfo, gather_fabric, gather_ucx, judge_transfer
from baton.cli.doctor.write_checks import check_disk_tier, check_port, check_recording
from baton.engine.loading.loader import load_engine
from baton.kernels.layout import KvLayout
from baton.runtime.errors import SetupError
from baton.runtime.model_files.folder import ModelFolder
from baton.runtime.model_files.hub import HubFiles
from baton.runtime.settings.commands import COMMAND_SETTINGS, KvWorkerSettings, ServeSettings
from baton.runtime.settings.model import DEFAULT_MODEL
from baton.supervisor.placement import place_adapters
from support.in_process import needs_ucx
from support.models import edit_json, save_model, save_tokenizer
from support.processes import BATON, refusal
from support.programs.servers import Etcd, Nats, free_ports

GB = 10**9
NO_TORCH = "import sys; sys.modules['torch'] = None\n"
ON_KERNELS = """
import os, sys
def hook(event, arguments):
    if event == "ctypes.dlopen" and "libbaton" in str(arguments[0]):
        {}
sys.addaudithook(hook)
"""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def environment(folder, start_up=""):
    """`start_up` runs first in every Python that the command starts."""
    write(folder, {"sitecustomize.py": start_up})
    hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")}
    own = {"PYTHONPATH": str(folder), "XDG_STATE_HOME": str(folder), "COLUMNS": "80"}
    return os.environ | hub | own


def doctor(*arguments, env):
    command = [BATON, "doctor", "--port", "0", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert not result.stderr
    return result


def as_text(findings, check=None):
    """The findings as text, for a test to search."""
    chosen = (f for f in findings if check in (None, f.check))
    return "\n".join(f"{f.level}: {f.message}; {f.remedy}" for f in chosen)


def levels(findings, check=None):
    return [finding.level for finding in findings if check in (None, finding.check)]


def test_a_sound_machine_passes_with_its_servers_and_a_model(tiny_model, tmp_path):
    with Etcd() as etcd, Nats("authorization { user: ann, password: sesame }") as nats:
        url = nats.url.replace("//", "//ann:sesame@")
        flags = ["--etcd-endpoints", etcd.endpoint, "--nats-server", url, "--json"]
        result = doctor(tiny_model, *flags, env=environment(tmp_path))
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True)
    assert {tuple(f) for f in report["findings"]} == {("level", "check", "message", "remedy")}
    findings = [Finding(**finding) for finding in report["findings"]]
    for check in "python", "kernels", "torch", "etcd", "nats", "model", "fit":
        assert levels(findings, check) == ["ok"], as_text(findings)
    assert {"processor", "machine", "gpu", "ucx", "rdma", "shm", "memlock"} < {
        finding.check for finding in findings
    }
    assert "sesame" not in result.stdout


def test_libraries_that_crash_are_reported_in_plain_wrapped_text(tmp_path):
    crash = "import os; os.kill(os.getpid(), 4)"
    write(tmp_path, {f"{name}.py": crash for name in ("torch", "nixl_cu13", "grpc")})
    no_cores = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    env = environment(tmp_path, no_cores + ON_KERNELS.format(crash))
    result = doctor("--discovery-dir", "/dev/null/[bold]\x1b[2J", env=env)
    text = " ".join(result.stdout.split())
    assert result.returncode == 1
    assert text.count("(it crashed: Illegal instruction)") == 4
    for start in "failure python", "failure kernels", "warning torch", "failure ucx":
        assert start in text
    assert r"failure discovery cannot use /dev/null/[bold]\x1b[2J" in text
    assert "\x1b" not in result.stdout
    assert text.count("Remedy: ") >= 5
    assert all(len(line) <= 80 or len(line.split()) == 1 for line in result.stdout.splitlines())


def test_without_torch_or_kernels_the_doctor_and_a_worker_both_refuse(tiny_model, tmp_path):
    env = environment(tmp_path, NO_TORCH + ON_KERNELS.format("raise OSError('bad ELF')"))
    result = doctor("--json", "--kv-transport", "tcp", env=env)
    report = json.loads(result.stdout)
    failures = [f for f in report["findings"] if f["level"] == "failure"]
    assert (result.returncode, report["ok"]) == (1, False)
    assert [failure["check"] for failure in failures] == ["kernels", "torch"]
    assert "bad ELF" in failures[0]["message"]
    assert not {"etcd", "nats"} & {finding["check"] for finding in report["findings"]}
    assert not (tmp_path / "baton").exists()  # The discovery folder was not made.
    assert "needs torch" in refusal("decode-worker", "--model", tiny_model, env=env)


def test_two_models_are_refused():
    assert "two models" in refusal("doctor", "./one", "--model", "./two")


def test_every_flag_of_serve_is_taken():
    assert COMMAND_SETTINGS["doctor"] is COMMAND_SETTINGS["serve"]


@pytest.mark.slow
def test_without_a_model_the_default_is_checked_unless_the_hub_is_out_of_reach(
    tiny_model, tmp_path
):
    def examined(*arguments):
        flags = "--kv-cache-tokens", 2**31 - 1, "--decode", 256, "--kv-transport", "tcp", "--json"
        result = doctor(*arguments, *flags, env=environment(tmp_path, NO_TORCH))
        return [Finding(**finding) for finding in json.loads(result.stdout)["findings"]]

    assert levels(examined(), "model") == ["note"]
    assert levels(examined(DEFAULT_MODEL), "model") == ["failure"]
    cached = tmp_path / "hub" / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    write(cached, {"refs/main": "a" * 40})
    shutil.copytree(tiny_model, cached / "snapshots" / ("a" * 40))
    findings = examined("--disaggregation", "always", "--disk-cache-dir", tmp_path / "kv")
    checks = "port", "tier", "model", "fit"
    assert [levels(findings, check) for check in checks] == [["ok"], ["ok"], ["ok"], ["failure"]]


def test_a_port_in_use_fails_and_may_be_a_running_baton():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        settings = ServeSettings(http_port=holder.getsockname()[1])
        text = as_text(check_port(settings))
    assert text.startswith(f"failure: 127.0.0.1:{settings.http_port} is already in use")
    assert "baton status" in text
    assert levels(check_port(settings)) == ["ok"]


def test_the_disk_tier_and_the_trace_file_are_tried_and_left_as_they_were(tmp_path):
    write(tmp_path, {"file": "a torn line", "spoilt/v1": ""})
    before = set(tmp_path.rglob("*"))
    for name, level in ("new/kv", "ok"), ("file/kv", "failure"), ("spoilt", "failure"):
        assert levels(check_disk_tier(ServeSettings(disk_cache_dir=tmp_path / name))) == [level]
    for name, level in ("file", "ok"), ("new", "ok"), ("no/new", "failure"), ("spoilt", "failure"):
        assert levels(check_recording(ServeSettings(record_trace=tmp_path / name))) == [level]
    assert set(tmp_path.rglob("*")) == before
    assert (tmp_path / "file").read_text() == "a torn line"


def test_a_wrong_otel_variable_fails_and_a_dead_collector_is_a_warning(monkeypatch):
    assert not list(check_tracing())
    with socket.create_server(("127.0.0.1", 0)) as collector:
        where = f"127.0.0.1:{collector.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://ann:sesame@{where}")
        assert levels(check_tracing()) == ["ok"]
    text = as_text(check_tracing())
    assert text.startswith(f"warning: nothing accepts a connection at {where}")
    assert "sesame" not in text
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "sometimes")
    assert as_text(check_tracing()).startswith("failure: OTEL_TRACES_SAMPLER must be")
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert levels(check_tracing()) == ["note"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("TRACES_EXPORTER=otlp", ("localhost", 4318)),
        ("TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc", ("localhost", 4317)),
        ("TRACES_EXPORTER=zipkin EXPORTER_OTLP_ENDPOINT=http://a", ("localhost", 9411)),
        ("EXPORTER_ZIPKIN_ENDPOINT=http://[::1]/api/v2/spans", ("::1", 80)),
        ("EXPORTER_OTLP_ENDPOINT=http://a EXPORTER_OTLP_TRACES_ENDPOINT=https://b/v1", ("b", 443)),
        ("EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_ENDPOINT=a:5", ("a", 5)),
        ("EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_ENDPOINT=dns:///a:5", ("a", 5)),
        ("EXPORTER_OTLP_PROTOCOL=grpc EXPORTER_OTLP_ENDPOINT=unix:///a", None),
    ],
)
def test_the_collector_is_sought_where_the_exporter_would_send(variables, expected):
    assert collector_address(dict(f"OTEL_{v}".split("=") for v in variables.split())) == expected


@pytest.mark.parametrize(("given", "num_workers"), [({}, 1), ({"prefill": 1}, 2)])
def test_a_probe_can_tell_a_given_setting_from_its_default(given, num_workers):
    settings = ServeSettings(engine="vllm", engine_command="vllm serve", **given)
    assert len(run_isolated(partial(place_adapters, settings))) == num_workers


def test_a_probe_that_hangs_is_ended(tmp_path, monkeypatch):
    write(tmp_path, {"sitecustomize.py": "import time; time.sleep(60)"})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    before = set(psutil.Process().children())
    assert run_isolated(partial(try_read, tmp_path), timeout_s=0.2) == ProbeFailure(
        "it gave no answer in 0.2 s"
    )
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "note: workers and routers stay on loopback"),
        ({"cluster_secret": "s" * 32}, "ok: services use mutual TLS"),
        ({"kv_transport": "ucx"}, "warning: UCX may open TCP ports"),
        ({"cluster_secret": "short"}, "failure: --cluster-secret needs at least 32"),
        ({"cluster_trust": "insecure"}, "warning: anyone who can reach"),
        ({"router_endpoint": "router.invalid:7000"}, "failure: router.invalid:7000 is off"),
    ],
)
def test_trust_between_services_is_judged(settings, expected):
    assert expected in as_text(check_trust(ServeSettings(**settings)))


def test_a_certificate_that_is_not_there_is_named(tmp_path):
    assert "--ssl-certfile" in as_text(
        check_https(ServeSettings(ssl_certfile=tmp_path / "cert.pem"))
    )


def test_a_check_that_raises_keeps_what_it_found_and_stops_no_other():
    def faulty():
        yield Finding("ok", "one", "so far")
        raise KeyError("oops")

    findings = list(run_checks({"one": faulty, "two": lambda: [Finding("ok", "two", "fine")]}))
    assert levels(findings) == ["ok", "warning", "ok"]
    assert "KeyError" in findings[1].message


def test_every_warning_and_failure_has_a_remedy():
    for level in "warning", "failure":
        with pytest.raises(ValueError, match="no remedy"):
            Finding(level, "check", "it is wrong")
    assert (
        failure_from_error("c", SetupError("bad (a; b); mend it (so)"), "x").remedy
        == "mend it (so)"
    )
    assert failure_from_error("c", SetupError("bad (a; b)"), "x").remedy == "x"


@pytest.mark.parametrize(
    ("flags", "threads", "expected"),
    [
        ("avx2 fma f16c avx512f", 2, ["ok", "ok"]),
        ("sse2 avx2", None, ["warning", "ok"]),
        ("avx2 fma f16c", 3, ["ok", "warning"]),
    ],
)
def test_a_narrow_processor_and_too_many_threads_are_warned_of(tmp_path, flags, threads, expected):
    write(tmp_path, {"proc/cpuinfo": f"model name\t: Xeon\nflags\t\t: fpu {flags}\n"})
    host = replace(gather_host(tmp_path), architecture="x86_64", num_cores=4)
    assert levels(judge_host(ServeSettings(threads=threads), host)) == expected


@pytest.mark.parametrize(
    ("architecture", "line", "expected"),
    [
        ("x86_64", "flags : avx2 fma f16c avx512f", "with AVX2;"),
        ("x86_64", "flags : avx2 fma f16c avx512f avx512bw", "with AVX-512;"),
        ("x86_64", "flags : avx2 fma f16c avx512f avx512bw avx512_vnni", "with AVX-512 VNNI;"),
        ("aarch64", "Features\t: fp asimd asimddp", "with NEON"),
        ("aarch64", "Features\t: fp asimd", "lacks asimddp"),
        ("riscv64", "isa : rv64imafdc", "not known to have"),
    ],
)
def test_the_widest_set_of_the_processor_is_named(tmp_path, architecture, line, expected):
    write(tmp_path, {"proc/cpuinfo": f"processor\t: 0\n{line}\n"})
    host = replace(gather_host(tmp_path), architecture=architecture)
    assert expected in as_text(judge_host(ServeSettings(), host), "processor")


MISSING, CPU_TORCH = NativeKernels(None, "they did not compile"), TorchBuild("2.10.0+cpu")


@pytest.mark.parametrize(
    ("settings", "native", "torch", "expected"),
    [
        ({}, NativeKernels("avx2"), None, ["ok", "note"]),
        ({}, NativeKernels("avx2"), TorchBuild("2.8.1"), ["ok", "warning"]),
        ({}, NativeKernels("avx2", "avx512 differs"), CPU_TORCH, ["warning", "ok"]),
        ({}, MISSING, CPU_TORCH, ["warning", "ok"]),
        ({"kernels": "native"}, MISSING, CPU_TORCH, ["failure", "ok"]),
        ({"instruction_set": "avx512"}, MISSING, CPU_TORCH, ["failure", "ok"]),
        ({"kernels": "torch"}, NativeKernels("avx2"), None, ["ok", "failure"]),
        ({"kernels": "torch"}, ProbeFailure("crash"), ProbeFailure("hang"), ["warning", "failure"]),
        ({"quantization": "int8"}, NativeKernels("neon"), None, ["ok", "note"]),
        ({"quantization": "int8"}, MISSING, CPU_TORCH, ["failure", "ok"]),
        (
            {"quantization": "int8", "kernels": "torch"},
            NativeKernels("avx2"),
            CPU_TORCH,
            ["failure", "ok"],
        ),
        ({"engine": "mock"}, MISSING, None, ["warning", "note"]),
    ],
)
def test_kernels_and_torch_fail_only_where_a_worker_needs_them(settings, native, torch, expected):
    assert levels(judge_compute(ServeSettings(**settings), native, torch)) == expected


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Sets its script. Until then there is none on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        write(tmp_path, {"nvidia-smi": f"#!/bin/sh\n{script}\n"})
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


def test_nvidia_cards_are_listed(tmp_path, nvidia_smi):
    assert gather_gpus(tmp_path) == []
    h100 = "echo 'NVIDIA H100 80GB HBM3, 81559 MiB, 9.0, 580.82.07'\n"
    nvidia_smi(h100 * 2 + "echo 'NVIDIA GB10, [N/A], 12.1, 580.82.07'")
    text = as_text(judge_gpus(gather_gpus(tmp_path), None))
    assert "2 x NVIDIA H100 80GB HBM3, 85.52 GB, sm_90, driver 580.82.07" in text
    assert "1 x NVIDIA GB10, sm_121" in text


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (None, "no driver is loaded"),
        ("echo 'Driver/library version mismatch'; exit 18", "version mismatch); reboot"),
        ("exec /bin/sleep 60", "no answer in 1 s"),
    ],
)
def test_a_missing_broken_or_hung_driver_is_a_warning(tmp_path, nvidia_smi, script, expected):
    write(tmp_path / "sys/bus/pci/devices/0000:17:00.0", {"vendor": "0x10de", "class": "0x030200"})
    if script:
        nvidia_smi(script)
    findings = list(judge_gpus(gather_gpus(tmp_path, timeout_s=1), CPU_TORCH))
    assert levels(findings) == ["warning"]
    assert expected in as_text(findings)


@pytest.mark.parametrize(
    ("driver", "card", "cuda", "built", "sees_gpu", "expected"),
    [
        ("580.82.07", "sm_90", None, "", False, "warning: torch is built for CPUs"),
        ("570.86.15", "sm_90", "13.0", "sm_90", False, "or install a torch built for CUDA 12"),
        ("470.57.02", "sm_80", "12.8", "sm_80", False, "needs driver 525"),
        ("525.60.13", "sm_80", "12.8", "sm_80", False, "CUDA_VISIBLE_DEVICES"),
        ("535.54.03", "sm_90", "13.0", "sm_90", True, "ok:"),  # By forward compatibility.
        ("535.54.03", "sm_89", "12.8", "sm_80 sm_86", True, "ok:"),
        ("580.82.07", "sm_120", "12.6", "sm_80 sm_90", True, "includes sm_120"),
        ("580.82.07", "sm_120", "12.6", "sm_90 compute_90", True, "ok:"),
        ("580.82.07", "sm_103", "13.0", "sm_100a compute_100a", True, "includes sm_103"),
        ("580.82.07", "sm_70", "13.0", "sm_75 compute_120", True, "includes sm_70"),
    ],
)
def test_a_cuda_build_is_checked_against_driver_and_card(
    driver, card, cuda, built, sees_gpu, expected
):
    torch = TorchBuild("2.10.0", cuda, None, tuple(built.split()), sees_gpu)
    findings = list(judge_gpus([GpuPlatform("CUDA", (Gpu("card", card),), driver)], torch))
    assert expected in as_text(findings)
    assert "failure" not in levels(findings)


def test_triton_needs_a_c_compiler(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    torch = TorchBuild("2.10.0", "13.0", None, ("sm_90",), True, what_triton_lacks())
    findings = list(judge_gpus([GpuPlatform("CUDA", (Gpu("card", "sm_90"),), "580")], torch))
    assert levels(findings) == ["note", "ok", "warning"]
    assert "install a C compiler (gcc or clang)" in as_text(findings)


def test_an_amd_card_needs_its_devices_and_a_build_for_it(tmp_path, nvidia_smi, monkeypatch):
    def verdict(**changes):
        torch = TorchBuild("2.10.0", None, "7.0.51831", ("gfx90a:xnack-", "gfx942"), True)
        return as_text(judge_gpus(gather_gpus(tmp_path), replace(torch, **changes)))

    nodes = {"0/properties": "gfx_target_version 0\n", "1/properties": "gfx_target_version 90010\n"}
    write(tmp_path / "sys/class/kfd/kfd/topology/nodes", nodes)
    assert "--device /dev/kfd" in verdict()
    write(tmp_path, {"dev/kfd": "", "dev/dri/renderD128": "", "opt/rocm/.info/version": "6.2.0-66"})
    assert "1 x AMD GPU, gfx90a" in verdict()
    assert "ok:" in verdict()
    assert "includes gfx90a" in verdict(architectures=("gfx942",))
    assert "built for ROCm 6" in verdict(sees_gpu=False)
    assert "built for CUDA 13.0, not ROCm" in verdict(cuda="13.0", rocm=None)
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes do not bind root.
    assert "usermod" in verdict()


@needs_ucx
def test_ucx_is_really_started_and_its_own_reason_is_given(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,posix")
    assert set(gather_ucx(allows_tcp=True).transports) == {"tcp/lo", "posix/memory"}
    assert gather_ucx(allows_tcp=False).transports == ("posix/memory",)
    monkeypatch.setenv("UCX_TLS", "nonesuch")
    assert "asked nonesuch" in gather_ucx(allows_tcp=False).problem


UCX = UcxInfo("1.23.0", ("tcp/lo", "cma/memory", "rc_mlx5/mlx5_0:1"))
FABRIC = FabricInfo((), ptrace_scope=1, shm_free_bytes=64 << 20, lockable_bytes=8 << 20)


@pytest.mark.parametrize(
    ("wanted", "ucx", "expected"),
    [
        ("auto", UCX, ["ok", "ok"]),
        ("auto", None, ["note"]),
        ("ucx", None, ["failure"]),
        ("auto", UcxInfo(problem="no start"), ["warning"]),
        ("ucx", UcxInfo(problem="no start"), ["failure"]),
    ],
)
def test_ucx_fails_only_where_a_worker_would_not_fall_back(wanted, ucx, expected):
    assert (
        levels(judge_transfer(ServeSettings(kv_transport=wanted), ucx, FABRIC), "ucx") == expected
    )


@pytest.mark.parametrize(
    ("states", "rdma", "memlock"),
    [
        (["4: ACTIVE", "1: DOWN"], ["ok", "note"], "warning"),
        (["4: ACTIVE", "4: ACTIVE"], ["ok", "warning"], "warning"),  # UCX lacks the second.
        (["2: INIT"], ["warning"], "note"),
        ([], ["note"], "note"),
    ],
)
def test_rdma_ports_are_read_and_make_locked_memory_matter(tmp_path, states, rdma, memlock):
    for index, state in enumerate(states):
        files = {"state": f"{state}\n", "link_layer": "InfiniBand\n", "rate": "200 Gb/sec (4X HDR)"}
        write(tmp_path / f"sys/class/infiniband/mlx5_{index}/ports/1", files)
    fabric = replace(FABRIC, ports=gather_fabric(tmp_path).ports)
    findings = list(judge_transfer(ServeSettings(), UCX, fabric))
    assert (levels(findings, "rdma"), levels(findings, "memlock")) == (rdma, [memlock])
    assert as_text(findings).count("(InfiniBand, 200 Gb/sec (4X HDR))") == len(states)


def test_a_locked_down_host_is_told_what_to_allow(tmp_path):
    files = {"sys/kernel/yama/ptrace_scope": "2\n", "self/status": "CapEff:\t0000000000004000\n"}
    write(tmp_path / "proc", files)
    findings = list(
        judge_transfer(ServeSettings(), UcxInfo("1", ("tcp/lo",)), gather_fabric(tmp_path))
    )
    assert "ptrace_scope is 2" in as_text(findings, "ucx")
    assert (levels(findings, "shm"), levels(findings, "memlock")) == (["warning"], ["ok"])
    assert levels(judge_transfer(ServeSettings(decode=20), UCX, FABRIC), "shm") == ["warning"]


def test_a_user_with_no_home_is_asked_for_a_discovery_folder(monkeypatch):
    for variable in "HOME", "XDG_STATE_HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    (finding,) = check_discovery(ServeSettings())
    assert (finding.level, "no home folder" in finding.message) == ("warning", True)
    with pytest.raises(SetupError, match=r"no home folder.*--discovery-dir"):
        _ = ServeSettings().discovery_folder


def test_a_dead_etcd_fails_and_a_dead_spare_is_a_warning():
    with Etcd() as etcd:
        dead = f"127.0.0.1:{free_ports(1)[0]}"
        findings = list(check_discovery(ServeSettings(etcd_endpoints=[etcd.endpoint, dead])))
        assert levels(findings) == ["ok", "warning"]
        assert dead in findings[1].message
    login = {"etcd_username": "ann", "etcd_password": "sesame"}
    text = as_text(check_discovery(ServeSettings(etcd_endpoints=etcd.endpoint, **login)))
    assert text.startswith("failure: cannot reach etcd")
    assert "sesame" not in text


def test_nats_with_a_wrong_password_fails_without_showing_it():
    with Nats("authorization { user: ann, password: right }") as nats:
        text = as_text(
            check_nats(ServeSettings(nats_server=nats.url.replace("//", "//ann:sesame@")))
        )
    assert text.startswith("failure: cannot use NATS")
    assert "Authorization" in text
    assert "sesame" not in text


def test_the_pool_and_longest_sequence_are_those_of_a_worker(tiny_model):
    settings = ServeSettings(model=str(tiny_model), kv_cache_tokens=500, threads=1, prefill=0)
    capacity = load_engine(KvWorkerSettings.take_from(settings), lambda _: None).capacity
    text = as_text(examine_model(settings, settings.model), "fit")
    assert (capacity.num_blocks, capacity.max_model_len) == (31, 496)
    assert "(496 tokens)" in text
    assert "the longest sequence is 496" in text


def test_the_pool_of_a_recurrent_model_is_that_of_a_worker_too(tmp_path):
    save_tokenizer(tmp_path)
    save_model(tmp_path, "qwen3_5", max_position_embeddings=2**20)
    settings = ServeSettings(model=str(tmp_path), kv_cache_tokens=1008, threads=1, prefill=0)
    capacity = load_engine(KvWorkerSettings.take_from(settings), lambda _: None).capacity
    assert capacity.max_model_len < 16 * capacity.num_blocks  # States take the other pages.
    assert capacity.num_blocks == 2 * 1008 // 16
    assert 1008 < capacity.pool_tokens < 2 * 1008  # The figure that a worker logs.
    text = as_text(examine_model(settings, settings.model), "fit")
    assert f"({capacity.pool_tokens:,} tokens)" in text
    assert f"the longest sequence is {capacity.max_model_len:,} (what the KV pool" in text


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({"architectures": ["MambaForCausalLM"]}, {}, "MambaForCausalLM is not supported"),
        ({"intermediate_size": 64}, {}, "config.json implies"),
        ({"num_hidden_layers": 1}, {}, "no place for model.layers.1"),
        ({}, {"max_model_len": 2048}, "takes at most 1024"),
        ({}, {"cpu_memory_utilization": 1e-9}, "leaves no KV pool"),
        ({}, {"kv_cache_tokens": 2**31 - 1, "decode": 256}, "lower --kv-cache-tokens"),
    ],
)
def test_a_model_that_would_not_load_or_fit_fails(model_copy, config, settings, expected):
    edit_json(model_copy / "config.json", **config)
    findings = examine_model(ServeSettings(**settings), str(model_copy))
    assert levels(findings)[-1] == "failure"
    assert expected in as_text(findings)


@pytest.mark.parametrize("is_on_hub", [False, True])
def test_int8_weights_take_a_byte_and_a_sixteenth(model_copy, monkeypatch, is_on_hub):
    tensors = load_file(model_copy / "model.safetensors").values()
    count = sum(tensor.size for tensor in tensors if tensor.ndim == 2)
    if is_on_hub:
        (model_copy / "model.safetensors").unlink()
        monkeypatch.setattr(doctor_model, "find_model", lambda *_, **__: ModelFolder(model_copy))
        monkeypatch.setattr(doctor_model, "measure_on_hub", lambda *_: HubFiles(1, 1))
    findings = examine_model(
        ServeSettings(quantization="int8"), "a/b" if is_on_hub else str(model_copy)
    )
    assert f"with {format_size(round(count * 17 / 16))} of weights" in as_text(findings, "fit")


def test_a_missing_model_fails_and_only_the_mock_needs_no_weights(model_copy):
    assert "failure: there is no folder" in as_text(
        examine_model(ServeSettings(), f"{model_copy}/none")
    )
    (model_copy / "model.safetensors").unlink()
    assert levels(examine_model(ServeSettings(), str(model_copy))) == ["failure"]
    assert levels(examine_model(ServeSettings(engine="mock"), str(model_copy))) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("settings", "room", "expected"),
    [
        ({}, HostCapacity(64 * GB, 60 * GB, 17 * GB), ["ok", "ok"]),
        ({}, HostCapacity(64 * GB, 30 * GB, 15 * GB), ["warning", "failure"]),
        ({}, HostCapacity(32 * GB, 32 * GB, 17 * GB), ["failure", "ok"]),
        ({"prefill": 0}, HostCapacity(32 * GB, 32 * GB, 17 * GB), ["ok", "ok"]),
        # 16 GB and 100,000 tokens of 131,072 bytes fit once, but not twice.
        ({"kv_cache_tokens": 100_000}, HostCapacity(50 * GB, 50 * GB, 17 * GB), ["failure", "ok"]),
    ],
)
def test_without_the_weight_cache_every_worker_needs_its_own_memory(settings, room, expected):
    needs = ModelNeeds(
        KvLayout.uniform(32, 8, 128, 16, "float16"), 8192, 16 * GB, download_bytes=16 * GB
    )
    settings = ServeSettings(weight_cache_size=0, **settings)
    assert levels(judge_fit(settings, needs, room)) == expected


@pytest.mark.parametrize(
    ("settings", "is_packed", "expected"),
    [
        ({}, True, "ok"),
        ({}, False, "failure"),
        ({"kernels": "torch"}, True, "failure"),
        ({"weight_cache_size": "15GB"}, True, "failure"),
    ],
)
def test_weights_that_workers_share_count_once(settings, is_packed, expected):
    needs = ModelNeeds(KvLayout.uniform(32, 8, 128, 16, "float16"), 8192, 16 * GB, 0, is_packed)
    room = HostCapacity(32 * GB, 32 * GB, 0)
    assert levels(judge_fit(ServeSettings(**settings), needs, room)) == [expected]


@pytest.mark.slow
def test_a_model_on_the_hub_is_sized_without_its_weights(tmp_path):
    env = environment(tmp_path, NO_TORCH) | {"HF_HUB_OFFLINE": "0"}
    result = doctor(DEFAULT_MODEL, "--dtype", "float32", "--kv-transport", "tcp", env=env)
    text = " ".join(result.stdout.split())
    assert result.returncode == 0, text
    assert "note torch torch is not installed" in text
    assert "537.9 MB of weights" in text  # 134,479,872 in matrices, of 4 bytes.
    assert "the download takes 269.1 MB" in text
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 10**7
