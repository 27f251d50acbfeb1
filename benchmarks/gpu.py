"""Measures the whole engine on a GPU, with default settings and random weights.

Nothing is downloaded. Replies are sampled at temperature 1, since a random model's greedy replies
would loop and flatter speculation. The targets are for the 8B model on an H100: one stream at 75%
of the faster of reading and copying 1 GiB, prefill at 60% of a bf16 product of two 8,192-square
matrices, and 256 streams under 25 ms a step. A case that fails does not stop the others.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from on_gpu.models import MODELS, Sizes
from on_gpu.report import Report

_NAMES = *MODELS, "http"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"{', '.join(_NAMES)} or all (default: 8b). http is 8b through `baton serve`"
    parser.add_argument("names", nargs="*", metavar="NAME", help=text)
    parser.add_argument("--profile", action="store_true", help="add the GPU's time by kernel")
    parser.add_argument("--json", action="store_true", help="print an object on each line")
    parser.add_argument("--tiny", action="store_true", help="check this script, even on a CPU")
    parser.add_argument("--find-gpu", action="store_true", help="only name the GPU, or fail")
    arguments = parser.parse_args()
    names = _NAMES if "all" in arguments.names else arguments.names or ["8b"]
    if unknown := set(names) - set(_NAMES):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(_NAMES)} and all")
    card = _find_card(arguments.tiny)
    if arguments.find_gpu:
        print(card)
    elif len(names) > 1:  # In a process each, since an engine keeps the card's memory.
        flags = [f"--{flag}" for flag in ("profile", "json", "tiny") if getattr(arguments, flag)]
        codes = [subprocess.call([sys.executable, __file__, name, *flags]) for name in names]
        sys.exit(any(codes))
    else:
        report = Report(f"tiny {names[0]}" if arguments.tiny else names[0], arguments.json)
        report.note("card", card)
        with report.attempt("run"):
            _run(names[0], arguments.tiny, arguments.profile, report)
        sys.exit(report.has_failed)


def _find_card(allows_cpu: bool) -> str:
    version = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        if allows_cpu:
            return f"no GPU, {version}"
        sys.exit(
            f"{version} finds no GPU; this needs an NVIDIA or AMD card of 24 GB, "
            "and a CUDA or ROCm build of torch"
        )
    from baton.kernels.triton.dots import IS_INTERPRETED

    if IS_INTERPRETED:
        sys.exit("TRITON_INTERPRET is set, so no kernel would run on the GPU; unset it")
    return f"{torch.cuda.get_device_name()}, {version}"


def _run(name: str, is_tiny: bool, profiles: bool, report: Report) -> None:
    model, sizes = MODELS["8b" if name == "http" else name], Sizes()
    if is_tiny:
        model, sizes = model.tiny(), Sizes.tiny()
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder))
        if name == "http":
            from on_gpu.over_http import measure_server

            measure_server(folder, model, sizes, report)
        else:
            from on_gpu.in_engine import measure_engine

            measure_engine(folder, model, sizes, report, profiles)


if __name__ == "__main__":
    main()
