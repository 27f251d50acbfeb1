"""What `pyproject.toml` cannot say: the folder-to-package mapping, and the C++ libraries."""

import runpy
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

SERVICES = [
    "planner",
    "frontend",
    "router",
    "decode_worker",
    "task_worker",
    "prefill_worker",
    "worker",
    "engine",
    "kvtransfer",
    "kernels",
    "runtime",
    "protos",
]
FOLDERS = {"baton": "baton"} | {f"baton.{folder}": folder for folder in SERVICES}

NATIVE = Path("kernels/native")
RECIPE = runpy.run_path(str(NATIVE / "build.py"))


class Library(Extension):
    """The kernels for one instruction set."""

    def __init__(self, instruction_set: str) -> None:
        super().__init__(
            name=f"baton.kernels.native.{RECIPE['library_name'](instruction_set)}",
            sources=[str(NATIVE / "csrc/library.cpp")],
            depends=sorted(str(header) for header in NATIVE.glob("csrc/**/*.h")),
            extra_compile_args=RECIPE["FLAGS"] + RECIPE["INSTRUCTION_SETS"][instruction_set],
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,
        )
        self.failure_name: str = RECIPE["failure_name"](instruction_set)


class BuildLibraries(build_ext):
    """Builds plain shared libraries. One that fails leaves its reason for the worker to report."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = None  # The libraries share a source, and so an object file.

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Library) -> None:
        folder = NATIVE if self.editable_mode else Path(self.get_ext_fullpath(ext.name)).parent
        failure = folder / ext.failure_name
        failure.unlink(missing_ok=True)
        try:
            super().build_extension(ext)
        except (BaseError, CCompilerError, OSError) as error:
            folder.mkdir(parents=True, exist_ok=True)
            failure.write_text(" ".join(str(error).split()))
            self.warn(f"{ext.name} was not built: {error}")


def packages() -> list[str]:
    return [
        name
        for package, folder in FOLDERS.items()
        for name in (package, *(f"{package}.{inner}" for inner in find_packages(folder)))
    ]


setup(
    package_dir=FOLDERS,
    packages=packages(),
    ext_modules=[Library(name) for name in RECIPE["INSTRUCTION_SETS"]],
    cmdclass={"build_ext": BuildLibraries},
)
