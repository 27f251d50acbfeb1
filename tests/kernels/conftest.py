import os
import shlex
import subprocess
from functools import partial
from pathlib import Path

import pytest

from baton.kernels.native import build
from baton.kernels.native.abi import open_library
from baton.kernels.native.choice import INSTALLED, choose_kernels
from baton.kernels.native.model import NativeModel


@pytest.fixture(scope="session")
def emulated_avx512(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernels") / "emulated.so"
    sources, shim = INSTALLED / "csrc", Path(__file__).with_name("emulated_avx512")
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [*build.FLAGS, "-O0", "-Wno-psabi", "-DBATON_ISA_AVX512", "-shared", "-fPIC"]
    includes = ["-I", shim, "-I", sources]
    subprocess.run(
        [*compiler, *flags, *includes, sources / "library.cpp", "-o", library], check=True
    )
    return open_library(library)


@pytest.fixture(
    scope="session",
    params=["portable", "avx2", pytest.param("avx512", marks=pytest.mark.slow)],
)
def native(request):
    """Builds a model on each instruction set. AVX-512 is emulated where the processor lacks it."""
    level = choose_kernels("portable").library.baton_processor_level()
    if list(build.INSTRUCTION_SETS).index(request.param) <= level:
        return partial(NativeModel, choose_kernels(request.param).library)
    if request.param == "avx512":
        return partial(NativeModel, request.getfixturevalue("emulated_avx512"))
    pytest.skip("this processor lacks AVX2")
