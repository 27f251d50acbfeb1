"""Runs benchmarks by name, and rewrites their figures in docs/performance.md.

With no names it runs the headline benchmarks, in under 30 minutes on two cores. All of them
together take a few hours. Each benchmark's method is in its module's docstring.
"""

import argparse
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from cluster import (
    adapters,
    autoscaling,
    defaults,
    disaggregation,
    failover,
    footprint,
    frontend,
    overload,
    scale,
    soak,
    tracing,
    transfer,
)
from harness.servers import processor
from single_worker import (
    constrained,
    embeddings,
    experts,
    overheads,
    peaks,
    ranks,
    same_file,
    speed,
)

from baton.cli.arguments import number
from baton.kernels.native.choice import choose_kernels

DOCS = Path(__file__).parents[1] / "docs"
_PROCESSORS = {
    "AMD EPYC (family 25, model 1)": "Zen 3",
    "AMD EPYC (family 25, model 17)": "Zen 4",
    "Intel(R) Xeon(R) Processor @ 2.60GHz (family 6, model 106)": "Ice Lake",
}
# The flags that each benchmark needs, to find its peers and models.
NEEDS = {
    "speed": ("llama_cpp", "gguf"),
    "contexts": ("llama_cpp", "gguf"),
    "large": ("llama_cpp", "large_model"),
    "gguf": ("llama_cpp", "gguf"),
    "large-gguf": ("llama_cpp", "large_model"),
    "perplexity": ("llama_cpp", "gguf"),
    "experts": ("llama_cpp", "experts_gguf"),
    "ranks": ("large_model",),
    "adapters": ("llama_cpp", "gguf"),
    "worker": (),
    "constrained": (),
    "defaults": (),
    "disaggregation": (),
    "transfer": (),
    "frontend": ("dynamo_python",),
    "tracing": (),
    "footprint": (),
    "failover": (),
    "overload": (),
    "soak": (),
    "autoscaling": (),
    "scale": (),
    "embeddings": (),  # These are last, since they load torch and its threads.
    "quality": (),
    "transformers": (),
}
HEADLINE = "speed", "defaults", "frontend", "failover"


def run(name: str, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Gives the names of the page's parts, each with its new text."""
    match name:
        case "speed":
            chart = DOCS / "images/speed.png"
            text, rows = speed.headline(args.llama_cpp, args.gguf, args.rounds, chart)
            yield name, text
            yield "peaks", peaks.shares(rows)
        case "contexts":
            yield name, speed.other_contexts(args.llama_cpp, args.gguf, args.rounds)
        case "large":
            yield name, speed.large_model(args.llama_cpp, args.large_model, args.rounds)
        case "gguf":
            yield name, same_file.speeds(args.llama_cpp, args.gguf, args.rounds)
        case "large-gguf":
            yield name, same_file.speeds(args.llama_cpp, args.large_model, min(args.rounds, 2))
        case "perplexity":
            yield name, same_file.perplexities(args.llama_cpp, args.gguf)
        case "experts":
            yield name, experts.compare(args.llama_cpp, args.experts_gguf, args.rounds)
        case "ranks":
            yield name, ranks.shares(args.large_model)
        case "adapters":
            yield name, adapters.compare(args.llama_cpp, args.gguf, args.rounds)
        case "quality":
            from single_worker import quality

            yield name, quality.divergence()
        case "transformers":
            from single_worker import transformers_backend

            yield name, transformers_backend.compare(args.rounds)
        case "worker":
            yield name, overheads.costs(args.rounds)
        case "constrained":
            yield name, constrained.compare(args.rounds)
        case "embeddings":
            yield name, embeddings.compare(args.rounds)
        case "defaults":
            yield name, defaults.compare(args.rounds)
        case "disaggregation":
            yield name, disaggregation.compare(args.rounds)
        case "transfer":
            yield name, transfer.compare()
        case "frontend":
            yield from frontend.tables(args.dynamo_python, args.rounds).items()
        case "tracing":
            yield from tracing.tables(pairs=12).items()
        case "footprint":
            yield name, footprint.costs(args.rounds)
        case "failover":
            yield name, failover.pauses(args.rounds)
        case "overload":
            yield name, overload.sweep()
        case "autoscaling":
            yield name, autoscaling.compare()
        case "scale":
            yield name, scale.limits()
        case "soak":
            yield name, soak.soak()


def run_without_peer(name: str, rounds: int) -> str:
    """The page holds comparisons, so Baton's side alone is only printed."""
    match name:
        case "speed":
            return speed.baton_alone(rounds)
        case "frontend":
            return "\n\n".join(frontend.tables(None, rounds).values())
    return "It was skipped."


def rewrite(part: str, text: str) -> None:
    page, opening, closing = DOCS / "performance.md", f"<!-- {part} -->", f"<!-- /{part} -->"
    where = f"{_PROCESSORS.get(processor(), processor())}, {choose_kernels().instruction_set}"
    block = f"{opening}\n{text}\n\n<sub>{where}</sub>\n{closing}"
    content, count = re.subn(f"(?s){opening}.*{closing}", lambda _: block, page.read_text())
    print(block, flush=True)
    if count != 1:
        sys.exit(f"{page} has no place for {part}")
    page.write_text(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    choices = f"any of {', '.join(NEEDS)}; the default is {' '.join(HEADLINE)}"
    add("names", nargs="*", metavar="NAME", default=HEADLINE, help=choices)
    add("--llama-cpp", type=Path, help="the folder of llama-server and llama-batched-bench")
    add("--gguf", type=Path, help="holds the default model as {F16,Q8_0,Q4_0,Q4_K_M}.gguf")
    add("--large-model", type=Path, help="random_model.py's folder, with the same four files")
    add("--experts-gguf", type=Path, help="a GGUF file of a mixture of experts")
    add("--dynamo-python", type=Path, help="the Python of an environment with ai-dynamo")
    add("--rounds", type=number(int, 1, 1000), default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - NEEDS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    for peer in {peer for name in args.names for peer in NEEDS[name]}:
        if (path := getattr(args, peer)) and not path.exists():
            parser.error(f"there is no {path}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Servers and peers inherit it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    for name in args.names:
        if missing := [peer for peer in NEEDS[name] if getattr(args, peer) is None]:
            flag = missing[0].replace("_", "-")
            print(f"Without --{flag}, {name} keeps its figures on the page.", flush=True)
            print(run_without_peer(name, args.rounds), flush=True)
            continue
        for part, text in run(name, args):
            rewrite(part, text)


if __name__ == "__main__":
    main()
