"""Builds of the C++ kernels that only tests need, and a small model to run on them."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from baton.engine.formats.checkpoint import Checkpoint
from baton.engine.models.architecture import read_architecture
from baton.kernels.layout import KvLayout, KvMemory
from baton.kernels.matrices import (
    INT4,
    INT4_FINE,
    INT5,
    INT5_OFFSET,
    INT6,
    INT8,
    INT8_OFFSET,
    Matrix,
    int4_levels,
)
from baton.kernels.model import Batch, ScheduledChunk
from baton.kernels.native import build
from baton.kernels.native.choice import INSTALLED, choose_kernels
from baton.kernels.native.model import NativeModel
from baton.kernels.ops import Attention, Lookup, StoreKv, Value
from baton.kernels.pages import PageCounts, PrivateCache
from baton.kernels.program import Program
from baton.kernels.random_programs import DecoderSizes, random_decoder
from baton.runtime.model_files.locate import find_model
from support.programs import compile_once

COMPILER = shlex.split(os.environ.get("CXX", "c++"))
SOURCES = INSTALLED / "csrc"
_SHIM = Path(__file__).parents[1] / "kernels/emulated_avx512"
EMULATED = {
    "avx512": ["-DBATON_ISA_AVX512", "-Wno-psabi", "-I", _SHIM],
    "avx512vnni": ["-DBATON_ISA_AVX512", "-DBATON_VNNI", "-Wno-psabi", "-I", _SHIM],
}
# An environment variable. It names a folder of sanitized libraries to test in place of the others.
SANITIZED = "SANITIZED_KERNELS"

# No width here is a multiple of a tile's, or of a group of int8 weights.
SIZES = DecoderSizes(2, 331, 40, 52, 6, 2, 12)
WITH_EXPERTS = replace(SIZES, num_experts=5)
CODINGS = {
    "8 bits": INT8,
    "8 bits, offset": INT8_OFFSET,
    "6 bits": INT6,
    "5 bits": INT5,
    "5 bits, offset": INT5_OFFSET,
    "4 bits": INT4,
    "4 bits, fine": INT4_FINE,
    "4 bits, levels": int4_levels(tuple(n / 127 for n in (-127, *range(-98, 99, 15), 127))),
}


def supported_sets():
    level = choose_kernels("portable").library.baton_processor_level()
    return list(build.INSTRUCTION_SETS)[: level + 1]


def compile_each(flags_by_output, source=SOURCES / "library.cpp", compiler=COMPILER):
    """Compiles in parallel, with -O0, as optimizing every template instance takes minutes."""
    commands = [
        [
            *compile_once.COMMAND,
            *compiler,
            *build.FLAGS,
            "-O0",
            "-I",
            SOURCES,
            *flags,
            source,
            "-o",
            output,
        ]
        for output, flags in flags_by_output.items()
    ]
    with ThreadPoolExecutor() as threads:
        list(threads.map(partial(subprocess.run, check=True), commands))


def layout_of(program, block_size=16, kv_dtype="float32", drops_windows=True, is_transposed=True):
    windowed = program.windowed_layers if drops_windows else frozenset()
    shape = program.kv_layers, block_size, kv_dtype, is_transposed, program.state_layers
    return KvLayout(*shape, windowed, program.window_size if windowed else 0)


def make(
    build,
    threads=1,
    kv_dtype="float16",
    program=None,
    num_blocks=12,
    drops_windows=False,
    **options,
):
    program = program or random_decoder(SIZES, "bfloat16")
    memory = KvMemory(layout_of(program, 16, kv_dtype, drops_windows), num_blocks)
    return build(program, memory, threads, **options), memory


def given_rows(rows, **kind):
    """An op whose output for token `i` is `rows[i]`."""
    table = replace(Matrix.of(np.float32(rows)), is_sensitive=True)
    return Lookup(Value(table.shape[1], **kind), table)


def attending(queries, keys, values):
    """A program of one head, whose rows for token `i` are the `i`th of each."""
    q, k, v = (given_rows(rows, head_dim=len(rows[0])) for rows in (queries, keys, values))
    found = Attention(q.out.alike(), q.out, 0, 1.0)
    return Program.of([q, k, v, StoreKv(k.out, v.out, 0), found], found.out)


def run_ops(build, ops, num_rows, threads=1, **options):
    """The last op's last output, for the tokens below `num_rows` as one sequence."""
    program = Program.of(ops, ops[-1].outputs[-1])
    counts = PageCounts.of(layout_of(program, drops_windows=False))
    cache = PrivateCache(counts, 16, range(counts.for_private(num_rows // 16 + 1)))
    model, _ = make(build, threads, "float32", program, len(cache.pages), **options)
    return model.forward(Batch.of([cache.chunk(range(num_rows), 0, True, wants_all_logits=True)]))


def program_of(files, dtype="auto"):
    architecture = read_architecture(files)
    return architecture.program(Checkpoint(files, architecture.quant_method, dtype, lambda _: None))


def logits_of(path, tokens, cuts, build=None, dtype="auto"):
    """`logits_at` for the model in a folder or a file, by default on the native kernels."""
    program = program_of(find_model(str(path), weights=True), dtype)
    build, count = build or partial(NativeModel, choose_kernels().library), len(tokens) // 16 + 1
    counts = PageCounts.of(layout_of(program))
    model, memory = make(build, 2, "float32", program, counts.for_private(count), True)
    memory.bytes[:] = 0xFF  # NaN in every type: what has not been written must not count.
    cache = PrivateCache(counts, 16, range(memory.num_blocks))
    chunks = (cache.chunk(tokens[start:end], start, True) for start, end in pairwise([0, *cuts]))
    return np.concatenate([model.forward(Batch.of([chunk])) for chunk in chunks])


def logits_at(model, tokens, cuts, blocks):
    """Runs the tokens in chunks that end at `cuts`. Returns each chunk's last logits."""
    spans = (
        ScheduledChunk(tokens[start:end], start, blocks, True)
        for start, end in pairwise([0, *cuts])
    )
    return np.concatenate([model.forward(Batch.of([span])) for span in spans])
