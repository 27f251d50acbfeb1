"""How each library is compiled. `setup.py` reads this file before any dependency is installed."""

# Narrowest first: a set's place here is the level that `baton_processor_level` reports.
INSTRUCTION_SETS = {
    "portable": [],
    "avx2": ["-DBATON_ISA_AVX2", "-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-DBATON_ISA_AVX512", "-mavx512f", "-mavx2", "-mfma", "-mf16c"],
}

FLAGS = [
    "-std=c++20",
    "-O3",
    "-g0",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fno-wrapv",  # Python's own flags turn wrapping on, which hinders loop optimisation.
    "-fvisibility=hidden",
    "-pthread",
]


def library_name(instruction_set: str) -> str:
    return f"libbaton_{instruction_set}"


def failure_name(instruction_set: str) -> str:
    """The file that stands in for a library that did not compile, and holds the reason."""
    return f"{library_name(instruction_set)}.failed"
