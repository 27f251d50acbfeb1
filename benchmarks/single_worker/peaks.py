"""The machine's peak bandwidth and arithmetic, and the share of them that the kernels reach.

A peak is the best of 40 runs on two threads, while the kernels' rates are medians. The int8 peak is
that of the kernels' own dot product on registers.
"""

import math
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from harness.rounds import table

from baton.engine.models.architecture import read_architecture
from baton.kernels.layout import KvLayout
from baton.kernels.matrices import INT8
from baton.kernels.native import build
from baton.kernels.native.choice import INSTALLED, choose_kernels
from baton.kernels.ops import Attention
from baton.runtime.model_files.locate import find_model
from baton.runtime.settings.model import DEFAULT_MODEL
from single_worker.speed import OURS, Row

_CONTEXT = 512


def measure_peaks() -> list[float]:
    flags = [*build.FLAGS, *build.INSTRUCTION_SETS[choose_kernels().instruction_set]]
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peaks"), Path(__file__).with_suffix(".cpp")
        subprocess.run(["c++", *flags, f"-I{INSTALLED}/csrc", source, "-o", program], check=True)
        return [float(word) for word in subprocess.check_output([program]).split()]


def shares(rows: Mapping[str, Row]) -> str:
    """The time that the work needs at the peak that bounds it, over the time that it took."""
    bandwidth, fp32, int8 = (1e9 * peak for peak in measure_peaks())
    architecture = read_architecture(find_model(DEFAULT_MODEL, weights=False))
    program, weights = architecture.outline, architecture.num_weights
    num_layers, queries = (
        len(program.kv_layers),
        next(op.queries for op in program.ops if isinstance(op, Attention)),
    )
    layer = (weights - math.prod(program.matrices()[0].shape)) / num_layers
    attention_s = 4 * queries.width * _CONTEXT / fp32  # Of a token, in a layer.
    kv_bytes = _CONTEXT * KvLayout(program.kv_layers, 16, "float16").token_bytes
    limits_s = {
        name: {
            # The last layer is left out, since most of it is skipped.
            "Prefill": (num_layers - 1) * (2 * layer / peak + attention_s / 2),
            "Decode, batch 1": (weights * weight_bytes + kv_bytes) / bandwidth,
            "Decode, batch 32": 2 * weights / peak + kv_bytes / bandwidth,
        }
        for name, peak, weight_bytes in zip(
            OURS, (fp32, int8), (2, INT8.bytes_per_weight), strict=True
        )
    }
    bounds = "arithmetic", "memory", "arithmetic for weights, memory for KV"
    cells = (
        [f"{case} ({bound})", *(f"{limits_s[n][case] * median(rows[case][n]):.0%}" for n in OURS)]
        for case, bound in zip(limits_s["Baton"], bounds, strict=True)
    )
    found = f"{bandwidth / 1e9:.0f} GB/s read, {fp32 / 1e9:.0f} GFLOP/s, "
    found += f"and {int8 / 1e9:.0f} int8 GOP/s"
    return f"The peaks are {found}.\n\n{table(['Share of the peak', *OURS], cells)}"
