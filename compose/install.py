"""The Dockerfile's install steps: `dependencies PYPROJECT`, and then `wheel WHEEL`.

No step installs torch. The native kernels do not need it, and its usual build is gigabytes of CUDA.
transformers runs no model without it, so only images that have torch add `transformers PYPROJECT`.
`ucx PYPROJECT` follows an install of torch, here and in the Makefile.
"""

import re
import runpy
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path


def install_dependencies(pyproject: Path) -> None:
    project = tomllib.loads(pyproject.read_text())["project"]
    left_out = "torch", "transformers"
    _install(*(line for line in project["dependencies"] if _package(line) not in left_out))
    install_ucx(pyproject)


def install_ucx(pyproject: Path) -> None:
    """Installs NIXL's wheel for torch's CUDA. Without torch, or with a CPU's, any wheel serves."""
    extras = tomllib.loads(pyproject.read_text())["project"]["optional-dependencies"]
    build = {}
    if (torch := find_spec("torch")) and torch.origin:  # Importing it would take seconds.
        build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if not build.get("hip"):  # There is no wheel for ROCm.
        extra = "ucx-cu12" if (build.get("cuda") or "").startswith("12.") else "ucx"
        # NIXL asks for torch too, and runs without it.
        _install("--no-deps", "--only-binary", ":all:", *extras[extra])


def install_transformers(pyproject: Path) -> None:
    project = tomllib.loads(pyproject.read_text())["project"]
    _install(*(line for line in project["dependencies"] if _package(line) == "transformers"))


def install_wheel(wheel: Path) -> None:
    """A wheel builds even if its kernels do not, but without torch nothing could stand in."""
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(".failed"):
                sys.exit(f"{Path(name).stem} did not compile: {archive.read(name).decode()}")
    _install("--no-deps", str(wheel))


def _package(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0]


def _install(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
        sys.exit(status)


if __name__ == "__main__":
    step, file = sys.argv[1:]
    steps = {
        "dependencies": install_dependencies,
        "transformers": install_transformers,
        "ucx": install_ucx,
        "wheel": install_wheel,
    }
    steps[step](Path(file))
