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
    fairness,
    footprint,
    frontend,
    overload,
    scale,
    sharing,
    soak,
    tracing,
    transfer,
)
from harness.servers import processor_name
from single_worker import (
    attention,
    constrained,
    embeddings,
    experts,
    large_gguf,
    overheads,
    peaks,
    peers,
    ranks,
    recurrent,
    same_file,
    speculation,
    speed,
)

from baton.cli.arguments import number
from baton.kernels.native.choice import choose_kernels

DOCS = Path(__file__).parents[1] / "docs"
# The flags that each benchmark needs, to find its peers and models.
NEEDS = {
    "peers": ("llama_cpp", "gguf", "openvino_python"),
    "speculation": ("llama_cpp", "gguf", "large_gguf"),
    "attention": ("large_gguf",),
    "sharing": ("large_gguf",),
    "speed": ("llama_cpp", "gguf"),
    "contexts": ("llama_cpp", "gguf"),
    "gguf": ("llama_cpp", "gguf"),
    "large-gguf": ("llama_cpp", "large_gguf"),
    "recurrent": ("llama_cpp", "llama_source", "recurrent_gguf"),
    "perplexity": ("llama_cpp", "gguf"),
    "experts": ("llama_cpp", "experts_gguf"),
    "ranks": ("large_gguf",),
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
    "fairness": (),
    "soak": (),
    "autoscaling": (),
    "scale": (),
    "embeddings": (),  # These are last, since they load torch and its threads.
    "quality": (),
    "host": (),
    "transformers": (),
    "chat-reuse": ("llama_source",),
    "agents": ("agents", "llama_source"),
}
HEADLINE = "peers", "speed", "defaults", "frontend", "failover"


def run(name: str, args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Gives the names of the page's parts, each with its new text."""
    match name:
        case "peers":
            yield name, peers.compare(args.llama_cpp, args.gguf, args.openvino_python, args.rounds)
        case "speculation":
            yield name, speculation.gains(args.llama_cpp, args.large_gguf, args.gguf, args.rounds)
        case "attention":
            yield name, attention.compare(args.large_gguf, args.before, args.rounds)
        case "sharing":
            yield name, sharing.costs(args.large_gguf, args.before, args.rounds)
        case "speed":
            text, rows = speed.headline(args.llama_cpp, args.gguf, args.rounds)
            yield name, text
            yield "peaks", peaks.shares(rows)
        case "contexts":
            yield name, speed.other_contexts(args.llama_cpp, args.gguf, args.rounds)
        case "gguf":
            yield name, same_file.speeds(args.llama_cpp, args.gguf, args.rounds)
        case "large-gguf":
            chart = DOCS / "images/speed.png"
            yield name, large_gguf.compare(args.llama_cpp, args.large_gguf, args.rounds, chart)
        case "recurrent":
            paths = args.llama_cpp, args.llama_source, args.recurrent_gguf
            yield name, recurrent.compare(*paths, args.rounds)
        case "perplexity":
            yield name, same_file.perplexities(args.llama_cpp, args.gguf)
        case "experts":
            yield name, experts.compare(args.llama_cpp, args.experts_gguf, args.rounds)
        case "ranks":
            yield name, ranks.shares(args.large_gguf)
        case "adapters":
            yield name, adapters.compare(args.llama_cpp, args.gguf, args.rounds)
        case "quality":
            from single_worker import quality

            yield name, quality.divergence()
        case "host":
            from single_worker import host

            yield name, host.gaps(args.rounds)
        case "transformers":
            from single_worker import transformers_backend

            yield name, transformers_backend.compare(args.rounds)
        case "chat-reuse":
            from cluster import chat_reuse

            yield name, chat_reuse.reuse(args.llama_source)
        case "agents":
            from cluster import agents

            yield name, agents.reuse(args.agents, args.llama_source)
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
        case "fairness":
            yield name, fairness.compare()
        case "autoscaling":
            yield name, autoscaling.compare()
        case "scale":
            yield name, scale.limits()
        case "soak":
            yield name, soak.soak()


def run_without_peer(name: str, rounds: int) -> str:
    """The page holds comparisons, so Baton's side alone is only printed."""
    match name:
        case "peers":
            return peers.baton_alone(rounds)
        case "speed":
            return speed.baton_alone(rounds)
        case "frontend":
            return "\n\n".join(frontend.tables(None, rounds).values())
    return "It was skipped."


def rewrite(part: str, text: str) -> None:
    page, opening, closing = DOCS / "performance.md", f"<!-- {part} -->", f"<!-- /{part} -->"
    where = f"{processor_name()}, {choose_kernels().instruction_set}"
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
    add("--llama-cpp", type=Path, help="the folder of llama-server and llama.cpp's other programs")
    add("--llama-source", type=Path, help="a checkout of llama.cpp, for its converter")
    add("--gguf", type=Path, help="holds the default model as {F16,Q8_0,Q4_0,Q4_K_M}.gguf")
    add("--large-gguf", type=Path, help=f"holds {speed.LARGE_MODEL} as the same four files")
    add("--experts-gguf", type=Path, help="a GGUF file of a mixture of experts")
    add("--recurrent-gguf", type=Path, help="a folder in which recurrent keeps its random model")
    add("--dynamo-python", type=Path, help="the Python of an environment with ai-dynamo")
    add("--openvino-python", type=Path, help="the Python of an environment with openvino-genai")
    add("--agents", type=Path, help="the folder in which npm installed the coding agents")
    add("--before", type=Path, help="another checkout's baton, for attention and sharing to print")
    add("--rounds", type=number(int, 1, 1000), default=5)
    args = parser.parse_args()
    if unknown := set(args.names) - NEEDS.keys():
        parser.error(f"there is no benchmark {unknown.pop()}")
    for peer in {"before", *(peer for name in args.names for peer in NEEDS[name])}:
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
