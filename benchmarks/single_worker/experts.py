"""A mixture of experts over HTTP: `baton serve FILE` against llama-server on the same file.

Baton has no flags, and so runs a prefill worker and a decode worker. llama-server has two threads
and 16 slots, and runs with flash attention on and off; each row takes the faster. The prompts are
random tokens, and the loads are those of defaults.py. Perplexity is measured as in same_file.py.

The published figures use granite-3.1-1b-a400m-instruct in Q4_K_M, and the llama.cpp of
llama-cpp-python 0.3.38, compiled with GGML_NATIVE=ON.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from harness.rounds import alternate, ratio_text, table
from harness.server_load import LOADS, output_rate
from harness.servers import BATON, running
from harness.steps import THREADS

from single_worker.same_file import perplexity_row

_FLAGS = f"-t {THREADS} -tb {THREADS} -np 16 -c 16384 --cache-ram 0".split()


def compare(programs: Path, path: Path, rounds: int) -> str:
    rows, theirs = [], [str(programs / "llama-server"), "-m", str(path), *_FLAGS]
    with ExitStack() as stack:
        servers = {"Baton": stack.enter_context(running([BATON, "serve", str(path)], "curl"))}
        for flash in "on", "off":
            servers[flash] = stack.enter_context(running([*theirs, "-fa", flash]))
        for server in servers.values():
            output_rate(server, prompt_tokens=8, output_tokens=2, tries=5)
        for name, load in LOADS.items():
            # llama-server fails a reply that is not valid UTF-8, which random prompts can cause.
            tries = dict.fromkeys(servers, 5) | {"Baton": 1}
            runs = {key: partial(load, server, tries=tries[key]) for key, server in servers.items()}
            rates = alternate(runs, rounds)
            ours, best = rates["Baton"], max(rates["on"], rates["off"], key=median)
            rows.append(
                [name, f"{median(ours):.0f}", f"{median(best):.0f}", ratio_text(ours, best)]
            )
    rows.append(["Perplexity", *perplexity_row(programs, path)])
    return table(["Tokens per second", "Baton", "llama.cpp", "Ratio"], rows)
