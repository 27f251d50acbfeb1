"""The package as users get it, away from the checkout."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from support.kernels import COMPILER
from support.processes import refusal, serving, workers
from support.programs import compile_once

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
FOLDERS = sorted(file.parent.name for file in ROOT.glob("*/__init__.py"))


def run(*command, cwd=None, **variables):
    compiler = shlex.join([*compile_once.COMMAND, *COMPILER])
    env = os.environ | {"CC": compiler, "CXX": compiler} | variables
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they stand, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.failed")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=built)
    for name in "pyproject.toml", "setup.py", "README.md":
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in ["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]:
        run("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(repository, tmp_path_factory):
    """A source package, and the wheel built from it."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return folder


def install(requirement, folder, **variables):
    """Into a fresh environment that sees our dependencies, but not our editable install."""
    venv.create(folder)
    pip = sys.executable, "-m", "pip", "--python", folder / "bin/python"
    run(*pip, "install", "--no-deps", "--no-cache-dir", requirement, **variables)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return {"program": folder / "bin/baton", "cwd": folder}


def kernels_that_answer(model, **options):
    with serving(model, "--prefill=0", **options) as (process, http):
        reply = http.post("/v1/completions", json={"prompt": [7] * 40, "ignore_eos": True}).json()
        assert reply["usage"]["completion_tokens"] == 16
        return {worker["kernels"] for worker in workers(http)}, process.log


def test_the_wheel_and_the_source_package_hold_every_source_file(repository, dist):
    files = (file for name in FOLDERS for file in (repository / name).rglob("*") if file.is_file())
    sources = {file.relative_to(repository).as_posix() for file in files}
    with zipfile.ZipFile(*dist.glob("*.whl")) as wheel:
        assert {f"baton/{name.removeprefix('baton/')}" for name in sources} <= set(wheel.namelist())
    with tarfile.open(*dist.glob("*.tar.gz")) as package:
        assert sources <= {name.partition("/")[2] for name in package.getnames()}


def test_a_wheel_serves_on_the_native_kernels(dist, tiny_model, tmp_path):
    installed = install(*dist.glob("*.whl"), tmp_path)
    assert kernels_that_answer(tiny_model, **installed)[0] == {"native"}


def test_a_git_url_serves_on_the_native_kernels(repository, tiny_model, tmp_path):
    installed = install(f"git+file://{repository}", tmp_path)
    assert kernels_that_answer(tiny_model, **installed)[0] == {"native"}


def test_without_a_compiler_it_serves_and_says_why_it_is_slow(repository, tiny_model, tmp_path):
    installed = install(f"git+file://{repository}", tmp_path, CC="no-such-cc", CXX="no-such-cc")
    kernels, log = kernels_that_answer(tiny_model, **installed)
    assert kernels == {"torch"}
    assert "on the slow path" in log
    assert "no-such-cc" in log
    forced = "serve", tiny_model, "--port", 0, "--kernels", "native"
    assert "did not compile" in refusal(*forced, **installed)


def test_the_clones_own_folder_does_not_hide_what_make_installed(tmp_path):
    (tmp_path / "baton").mkdir()
    command = [sys.executable, "-m", "baton", "--version"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).startswith("baton ")


def test_the_generated_stubs_are_current(tmp_path):
    kinds = "python", "grpc_python", "mypy", "mypy_grpc"
    protoc = sys.executable, "-P", "-m", "grpc_tools.protoc", f"-Ibaton/protos={ROOT / 'protos'}"
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    contracts = (f"baton/protos/{file.name}" for file in ROOT.glob("protos/*.proto"))
    outputs = (f"--{kind}_out={tmp_path}" for kind in kinds)
    run(*protoc, *outputs, *contracts, PATH=path)
    fresh = {file.name: file.read_text() for file in tmp_path.glob("baton/protos/*")}
    assert fresh == {file.name: file.read_text() for file in ROOT.glob("protos/*_pb2*")}
