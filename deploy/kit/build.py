"""Writes the offline kit: a folder that installs and checks Baton on a host with no network."""

import argparse
import hashlib
import json
import os
import platform
import shutil
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import wheels
from huggingface_hub import snapshot_download

from baton.runtime.settings.model import DEFAULT_MODEL

ROOT = Path(__file__).resolve().parents[2]
_CACHE = Path(sys.prefix, "built")
_FOR_TESTS = ["httpx", "hypothesis", "pytest", "pytest-asyncio", "pytest-timeout", "pytest-xdist"]
_COPIED = ["pyproject.toml", "tests/conftest.py", "tests/support", "tests/gpu", "benchmarks"]
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the host's version (default: 3.12)")
    parser.add_argument("--cuda", default="13", choices=["12", "13"], help="that of its torch")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-kit")
    flags = parser.parse_args()
    dependencies, tokenizer = _fetch_wheels(flags.python, flags.cuda), _fetch_tokenizer()
    write_kit(flags.out, flags.python)
    shutil.copytree(dependencies, flags.out / "wheels", dirs_exist_ok=True)
    shutil.copytree(tokenizer, flags.out / "tokenizer", ignore=shutil.ignore_patterns(".*"))
    _list_files(flags.out)
    num_bytes = sum(file.stat().st_size for file in flags.out.rglob("*") if file.is_file())
    print(f"{flags.out} has {num_bytes / 2**20:.1f} MiB. Copy it to the host, and run its run.py.")


def write_kit(folder: Path, python: str) -> None:
    """Writes all that comes from this clone, in place of any earlier kit."""
    if any(folder.glob("*")) and not (folder / "kit.json").exists():
        sys.exit(f"{folder} holds files and is not a kit; give another --out")
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "wheels").mkdir(parents=True)
    (folder / "kit.json").write_text(json.dumps({"python": python, "machine": platform.machine()}))
    shutil.copy(Path(__file__).with_name("check.py"), folder / "run.py")
    for name in _COPIED:
        (folder / name).parent.mkdir(exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pyc*"))
        else:
            shutil.copy(ROOT / name, folder / name)
    _write_package(folder / "wheels")
    _list_files(folder)


def _list_files(folder: Path) -> None:
    """By this list, the host knows a kit that was copied in part."""
    names = sorted(str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file())
    (folder / "files.txt").write_text("\n".join(names))


def _write_package(folder: Path) -> None:
    """Packs the kernels that `make` has compiled, since `pip wheel` would take a minute again.

    They are plain libraries, which load in any version of Python.
    """
    if not any(ROOT.glob("kernels/native/*.so")):
        sys.exit("no native kernels are compiled; install a C++ compiler, and run `make clean`")
    installed, tag = distribution("baton-serve"), f"py3-none-linux_{platform.machine()}"
    name = f"baton_serve-{installed.version}"
    info = {each: installed.read_text(each) or "" for each in ("METADATA", "entry_points.txt")}
    info["WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n"
    with ZipFile(folder / f"{name}-{tag}.whl", "w", ZIP_DEFLATED, strict_timestamps=False) as wheel:
        for file in sorted(f for top in ROOT.glob("*/__init__.py") for f in top.parent.rglob("*")):
            if file.is_file() and "__pycache__" not in file.parts:
                inside = str(file.relative_to(ROOT)).removeprefix(f"baton{os.sep}")
                wheel.write(file, f"baton/{inside}")
        for each, text in info.items():
            wheel.writestr(f"{name}.dist-info/{each}", text)
        record = "".join(f"{each},,\n" for each in wheel.namelist())
        wheel.writestr(f"{name}.dist-info/RECORD", record)


def _fetch_wheels(python: str, cuda: str) -> Path:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (nixl,) = project["optional-dependencies"]["ucx" if cuda == "13" else f"ucx-cu{cuda}"]
    recipe = project["dependencies"] + _FOR_TESTS, nixl, python, platform.machine()
    digest = hashlib.sha256(repr(recipe).encode() + Path(wheels.__file__).read_bytes())
    if not (folder := _CACHE / f"kit-wheels-{digest.hexdigest()[:16]}").exists():
        print("Fetching and compressing the wheels. This happens once, and takes a few minutes.")
        wheels.fetch(*recipe, folder)
    return folder


def _fetch_tokenizer() -> Path:
    folder = _CACHE / "kit-tokenizer"
    if not all((folder / name).exists() for name in _TOKENIZER):
        snapshot_download(DEFAULT_MODEL, allow_patterns=_TOKENIZER, local_dir=folder)
    return folder


if __name__ == "__main__":
    main()
