"""How each library is compiled. `setup.py` reads this file before any dependency is installed."""

import platform

_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = ["-DBATON_ISA_AVX512", "-mavx512f", "-mavx512bw", *_AVX2]

# Narrowest first, because `baton_processor_level` returns an index into this order.
SETS_BY_MACHINE: dict[str, dict[str, list[str]]] = {
    "x86_64": {
        "portable": [],
        "avx2": ["-DBATON_ISA_AVX2", *_AVX2],
        "avx512": _AVX512,
        "avx512vnni": ["-DBATON_VNNI", "-mavx512vnni", *_AVX512],
    },
    "aarch64": {"portable": [], "neon": ["-DBATON_ISA_NEON", "-march=armv8.2-a+dotprod"]},
}
INSTRUCTION_SETS = SETS_BY_MACHINE.get(platform.machine(), {"portable": []})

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
    """The file that holds the compiler's error, if the library did not compile."""
    return f"{library_name(instruction_set)}.failed"
