"""What can be known of the Dockerfile without building it."""

import re
import runpy
import subprocess
import sys
import tomllib
import zipfile
from types import SimpleNamespace

import pytest

from baton.kernels.native.build import failure_name
from support.deployment.dockerfile import ROOT, is_in_context, read_stages

INSTALL = ROOT / "compose/install.py"


def test_the_build_context_has_every_source_file():
    folders = (file.parent for file in ROOT.glob("*/__init__.py"))
    files = {file for folder in folders for file in folder.rglob("*") if file.is_file()}
    sources = {file for file in files if file.suffix not in (".pyc", ".so", ".failed")}
    sources |= {ROOT / name for name in ("pyproject.toml", "setup.py", "README.md")}
    assert [file for file in sources if not is_in_context(file.relative_to(ROOT))] == []


@pytest.mark.parametrize(
    "path", [".env", ".git/config", ".venv/bin/python", "kernels/native/libbaton_avx2.so"]
)
def test_the_build_context_has_no_secrets_and_nothing_built(path):
    assert not is_in_context(path)


@pytest.mark.parametrize("target", read_stages())
def test_each_step_finds_the_files_that_it_names(target):
    stages, present = read_stages(), set()
    for instruction, argument in stages[target].steps:
        if instruction == "RUN":
            made = re.findall(r"--wheel-dir (\S+)", argument)
            present.update(made)
            for path in re.findall(r" (/(?:setup|source)[\w./]*)", argument):
                assert path.rstrip("/") in present
        elif instruction == "COPY" and argument.startswith("--from="):
            stage, source, destination = argument.removeprefix("--from=").split()
            assert re.search(f"(--wheel-dir|cp \\S+) {source}( |$)", stages[stage].all("RUN")[-1])
            present.add(destination)
        elif instruction == "COPY":
            *sources, destination = argument.split()
            for source in sources:
                assert source == "." or ((ROOT / source).is_file() and is_in_context(source))
                name = source.rpartition("/")[2] if destination.endswith("/") else ""
                present.add(destination + name)


def test_the_default_target_is_the_cpu_image():
    stages = read_stages()
    assert stages[None] == stages["cpu"]


def test_the_nvidia_image_finds_a_driver_where_gke_mounts_it():
    folders = read_stages()["nvidia"].environment["LD_LIBRARY_PATH"].split(":")
    assert "/usr/local/nvidia/lib64" in folders


def test_torch_and_transformers_are_left_out_of_the_common_layer(monkeypatch):
    calls = []
    monkeypatch.setattr(subprocess, "call", lambda command: calls.append(command[4:]))
    runpy.run_path(INSTALL)["install_dependencies"](ROOT / "pyproject.toml")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    torch, transformers = sorted(set(project["dependencies"]) - set(calls[0]))
    assert torch.startswith("torch>=")
    assert transformers.startswith("transformers>=")
    assert [call[0] for call in calls[1:]] == ["--no-deps"]
    runpy.run_path(INSTALL)["install_transformers"](ROOT / "pyproject.toml")
    assert calls[2:] == [[transformers]]


@pytest.mark.parametrize(
    ("cuda", "hip", "wheels"),
    [
        ("13.0", None, ["nixl-cu13"]),
        ("12.8", None, ["nixl-cu12"]),
        (None, None, ["nixl-cu13"]),
        (None, "7.2", []),
    ],
)
def test_nixl_follows_the_build_of_torch(monkeypatch, tmp_path, cuda, hip, wheels):
    (tmp_path / "version.py").write_text(f"cuda, hip = {cuda!r}, {hip!r}")
    calls, torch = [], SimpleNamespace(origin=tmp_path / "__init__.py")
    monkeypatch.setattr(subprocess, "call", calls.append)
    monkeypatch.setattr("importlib.util.find_spec", lambda _: torch)
    runpy.run_path(INSTALL)["install_ucx"](ROOT / "pyproject.toml")
    assert [call[-1].partition("=")[0] for call in calls] == wheels


def test_only_the_images_with_torch_have_transformers():
    runs = {name: " ".join(stage.all("RUN")) for name, stage in read_stages().items()}
    assert {name for name in runs if "install.py transformers" in runs[name]} == {"nvidia", "rocm"}


def test_kernels_that_did_not_compile_fail_the_build(tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "baton.whl", "w") as archive:
        archive.writestr(f"baton/kernels/native/{failure_name('avx2')}", "g++ was not found")
    command = [sys.executable, INSTALL, "wheel", wheel]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "libbaton_avx2 did not compile: g++ was not found\n"
