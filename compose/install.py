"""The Dockerfile's install steps: `dependencies PYPROJECT`, and then `wheel WHEEL`.

Neither installs torch. The native kernels do not need it, and its usual build is gigabytes of CUDA.
"""

import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path


def install_dependencies(pyproject: Path) -> None:
    project = tomllib.loads(pyproject.read_text())["project"]
    _install(*(line for line in project["dependencies"] if not re.match(r"torch(?![\w.-])", line)))
    # NIXL asks for torch too, and runs without it.
    _install("--no-deps", *project["optional-dependencies"]["ucx"])


def install_wheel(wheel: Path) -> None:
    """A wheel builds even if its kernels do not, but without torch nothing could stand in."""
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if name.endswith(".failed"):
                sys.exit(f"{Path(name).stem} did not compile: {archive.read(name).decode()}")
    _install("--no-deps", str(wheel))


def _install(*arguments: str) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
        sys.exit(status)


if __name__ == "__main__":
    step, file = sys.argv[1:]
    {"dependencies": install_dependencies, "wheel": install_wheel}[step](Path(file))
