"""Output tokens per second of `baton serve --prefill 0` against llama-server, in turns."""

import argparse
import asyncio
import random
import shlex
import statistics

from servers import BATON, processor, running

from baton.planner.load import Workload, measure

STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 16, 256, 64
LLAMA_FLAGS = "-np 16 -c 8192 -b 256 -ub 256"


def workload(seed: int, num_requests: int) -> Workload:
    """Fresh random prompts, so that neither server's prefix cache helps."""
    rng = random.Random(seed)
    prompts = [rng.sample(range(100, 30_000), PROMPT_TOKENS) for _ in range(num_requests)]
    return Workload(prompts, OUTPUT_TOKENS, STREAMS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, help="built for this processor")
    parser.add_argument("--gguf", required=True, help="SmolLM2-135M-Instruct as F16")
    parser.add_argument("--llama-flags", default=LLAMA_FLAGS, help="default: %(default)s")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2 * STREAMS, help="in each round")
    args = parser.parse_args()

    ours = [BATON, "serve", "--prefill", "0", "--threads", args.threads]
    theirs = [args.llama_server, "-m", args.gguf, "-t", args.threads, "-tb", args.threads]
    with running(ours) as baton, running(theirs + shlex.split(args.llama_flags)) as llama:
        rates: dict[str, list[float]] = {baton.url: [], llama.url: []}
        for url in rates:
            asyncio.run(measure(url, workload(seed=0, num_requests=STREAMS)))  # Warming up.
        print(f"{processor()}; {args.threads} threads\nround  baton  llama-server  ratio")
        for number in range(1, args.rounds + 1):
            for url in list(rates)[:: 1 if number % 2 else -1]:
                measured = asyncio.run(measure(url, workload(number, args.requests)))
                rates[url].append(measured.output_tokens_per_s)
            a, b = rates[baton.url][-1], rates[llama.url][-1]
            print(f"{number:5}  {a:5.1f}  {b:12.1f}  {a / b:5.2f}", flush=True)
    ratios = [a / b for a, b in zip(*rates.values(), strict=True)]
    a, b, ratio = map(statistics.median, (*rates.values(), ratios))
    print(f"median {a:5.1f}  {b:12.1f}  {ratio:5.2f}")


if __name__ == "__main__":
    main()
