"""Fetches the wheels that a host with torch, Triton and transformers lacks, and shrinks them."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZIP_LZMA, ZipFile

# torch and transformers bring these, and may need the very versions that they brought.
_ON_HOST = {"torch", "transformers", "numpy", "huggingface-hub", "tokenizers", "safetensors"}
_ON_HOST |= {"jinja2", "markupsafe", "pyyaml", "tqdm"}
_LEFT_OUT = {"matplotlib"}  # It takes 25 MB with what it needs, and only draws reports' charts.
_NEWEST_GLIBC = 31  # 2.31 is Ubuntu 20.04's.
_RECOMPRESSED_BYTES = 1 << 20
# Baton uses only NIXL's UCX plugin, and none of its programs, headers or expert kernels.
_UNUSED_IN_NIXL = re.compile(r"^nixl_ep|\.(scripts|data)/|perftest|/(plugins|nixl)/(?!.*_UCX)")


def fetch(requirements: Iterable[str], nixl: str, python: str, machine: str, folder: Path) -> None:
    """Makes `folder` only once every wheel is there, so that it can serve as a cache."""
    platforms = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 4, -1)]
    platforms += ["manylinux2014", "manylinux2010", "manylinux1"]
    wanted = [each for each in requirements if _package(each) not in _ON_HOST | _LEFT_OUT]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        fetched, shrunk = Path(scratch, "fetched"), Path(scratch, "shrunk")
        pip = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={fetched}"]
        pip += ["--only-binary=:all:", f"--python-version={python}"]
        pip += [f"--platform={each}_{machine}" for each in platforms]
        for arguments in wanted, ["--no-deps", nixl]:  # NIXL asks for torch.
            if subprocess.call([*pip, *arguments]):
                sys.exit(f"pip could not fetch the wheels for Python {python} on {machine}")
        shrunk.mkdir()
        wheels = [w for w in fetched.iterdir() if _package(w.name.split("-")[0]) not in _ON_HOST]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda wheel: shrink(wheel, shrunk / wheel.name), wheels))
        shrunk.rename(folder)


def shrink(source: Path, target: Path) -> None:
    """LZMA saves a quarter on compiled code, and pip reads it too."""
    is_nixl = source.name.startswith("nixl_")
    if source.stat().st_size < _RECOMPRESSED_BYTES and not is_nixl:
        shutil.copy(source, target)
        return
    with ZipFile(source) as old, ZipFile(target, "w") as new:
        for name in _used_in_nixl(old) if is_nixl else old.namelist():
            new.writestr(old.getinfo(name), old.read(name), ZIP_LZMA)


def _used_in_nixl(wheel: ZipFile) -> list[str]:
    """A bundled library is kept if a library that is kept names it."""
    names = [name for name in wheel.namelist() if not _UNUSED_IN_NIXL.search(name)]
    bundled = {name for name in names if re.fullmatch(r"[^/]+\.libs/[^/]+", name)}
    kept = [name for name in names if name not in bundled]
    for name in kept:  # It grows as it is read.
        if ".so" in name:
            content = wheel.read(name)
            needed = {each for each in bundled if f"{Path(each).name}\0".encode() in content}
            bundled -= needed
            kept.extend(sorted(needed))
    return kept


def _package(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")
