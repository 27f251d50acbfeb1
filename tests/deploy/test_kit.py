"""The offline kit: its wheels, its install, and the script that runs its parts."""

import json
import os
import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import psutil
import pytest

from support.processes import refusal
from support.waiting import wait_for

SOURCE = Path(__file__).parents[2] / "deploy/kit"
PYTHON = "{}.{}".format(*sys.version_info)


@pytest.fixture
def write_kit(monkeypatch):
    """Without the fetched wheels, for which this environment's packages stand in."""
    monkeypatch.syspath_prepend(SOURCE)
    return runpy.run_path(str(SOURCE / "build.py"))["write_kit"]


def run(kit, *arguments):
    command = [sys.executable, kit / "run.py", *arguments]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=env)


def test_nixl_keeps_its_ucx_plugin_and_only_the_libraries_that_are_named(tmp_path):
    kept = {
        "nixl_cu13/_bindings.so": b"\0libnixl.so\0",
        ".nixl_cu13.mesonpy.libs/libnixl.so": b"\0libgrpc-1.so\0",
        "nixl_cu13.libs/libgrpc-1.so": b"",
        "nixl_cu13.libs/nixl/libplugin_UCX.so": b"\0libucp-2.so\0",
        "nixl_cu13.libs/libucp-2.so": b"",
        "nixl_cu13.libs/ucx/libuct_cuda.so": b"",
        "nixl_cu13-1.dist-info/licenses/LICENSE": b"text",
    }
    dropped = {
        "nixl_cu13.libs/nixl/libplugin_OBJ.so": b"\0libaws-3.so\0",
        "nixl_cu13.libs/libaws-3.so": b"",
        "nixl_ep_cu13/kernels.so": b"",
    }
    with ZipFile(source := tmp_path / "nixl_cu13.whl", "w") as wheel:
        for name, content in (kept | dropped).items():
            wheel.writestr(name, content)
    runpy.run_path(str(SOURCE / "wheels.py"))["shrink"](source, tmp_path / "shrunk.whl")
    with ZipFile(tmp_path / "shrunk.whl") as wheel:
        assert {name: wheel.read(name) for name in wheel.namelist()} == kept


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    run_part = runpy.run_path(str(SOURCE / "check.py"))["run_part"]
    marker = str(tmp_path / "marker")
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)", marker]
    result = run_part("hang", ["sh", "-c", '"$@" & wait', "sh", *sleeper], tmp_path, 0.2)
    assert result.outcome == "TIMED OUT"
    wait_for(
        lambda: all(
            marker not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])
        )
    )


def test_another_python_and_folders_of_other_files_are_refused(tmp_path, write_kit):
    (tmp_path / "notes").touch()
    with pytest.raises(SystemExit, match="is not a kit"):
        write_kit(tmp_path, PYTHON)
    script = shutil.copy(SOURCE / "check.py", tmp_path)
    (tmp_path / "files.txt").write_text("kit.json")
    for python, reason in ("3.99", "for Python 3.99"), (PYTHON, "give another --env"):
        target = {"python": python, "machine": platform.machine()}
        (tmp_path / "kit.json").write_text(json.dumps(target))
        assert reason in refusal(script, "--env", tmp_path, program=sys.executable)
    assert (tmp_path / "notes").exists()


def test_a_kit_installs_under_a_name_with_a_space_but_not_if_copied_in_part(tmp_path, write_kit):
    write_kit(kit := tmp_path / "my kit", PYTHON)
    assert run(kit, "install").returncode == 0
    assert subprocess.check_output([kit / "env/bin/baton", "--version"]).startswith(b"baton ")
    assert "give another --env" in run(kit, "install", "--env", kit / "run.py/env").stderr
    (wheel,) = kit.glob("wheels/*.whl")
    os.truncate(wheel, 1000)
    assert f"{wheel} is missing or cut short" in run(kit, "install").stderr
    (kit / "kit.json").unlink()
    assert "kit.json is missing or cut short" in run(kit, "install").stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_kit_installs_itself_and_reports_each_part_past_a_failure(tmp_path, write_kit):
    write_kit(kit := tmp_path / "kit", PYTHON)
    (kit / "benchmarks/gpu.py").write_text("import baton; print(baton.__file__)")
    (kit / "tests/gpu/served/test_handoff.py").write_text("def test_it(): assert 1 == 2")
    result = run(kit, "serve", "kill", "benchmark")
    report = (kit / "gpu-report/report.txt").read_text()
    lines = [line.split()[:2] for line in report.splitlines()]
    assert result.returncode == 1, result
    for line in ["card", "none"], ["serve", "FAILED"], ["kill", "passed"], ["benchmark", "passed"]:
        assert line in lines, report
    assert "assert 1 == 2" in report
    assert f"{kit}/env/lib/python{PYTHON}/site-packages/baton/__init__.py" in report
    assert run(kit, "benchmark").returncode == 0
