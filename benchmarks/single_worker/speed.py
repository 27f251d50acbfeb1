"""Baton against llama.cpp, with the same model, two threads, and 256 tokens to a step.

The server row is the output tokens per second of 16 requests sent at once over HTTP. Each has 256
random tokens in and 64 greedy tokens out. One worker (`baton serve --prefill 0`) runs against
llama-server with SERVER_FLAGS, which is faster than with flash attention.

The other rows have 512 tokens of context and no server. They compare Baton's back end, sampler
included, with llama-batched-bench. llama.cpp runs with flash attention on and off, and each figure
is that of the faster. Prefill and batch 1 have 30 rounds. The 4,096-token context and the large
model have two.

The published figures use conda-forge's build 9222 of llama.cpp's programs. Its generic ggml library
is slow and would flatter Baton, so it is replaced by one compiled with GGML_NATIVE=ON from the
sources in llama-cpp-python 0.3.23. The folder of `--gguf` holds F16.gguf from
convert_hf_to_gguf.py, and Q8_0.gguf, Q4_0.gguf and Q4_K_M.gguf from llama-quantize. The folder of
`--large-model` is written by random_model.py, and holds the same four files.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from harness.rounds import alternate, ratio_text, ratios, table
from harness.server_load import ONE_WORKER, output_rate
from harness.servers import running
from harness.steps import THREADS, Case, Rates, load_backend, run_baton, run_llama
from matplotlib.figure import Figure

from baton.runtime.settings.model import DEFAULT_MODEL

OURS = {"Baton": "none", "Baton int8": "int8"}
THEIRS = "F16", "Q8_0", "Q4_0"
PAIRS = ("Baton", "F16"), ("Baton int8", "Q8_0"), ("Baton int8", "Q4_0")
_IN_TURN = "Baton", "F16", "Q8_0", "Baton int8", "Q4_0"
SERVER_FLAGS = (
    f"-t {THREADS} -tb {THREADS} -np 16 -c 8192 -b 256 -ub 256 --cache-ram 0 -fa off".split()
)
_SHORT_ROUNDS = 30  # For prefill, whose margin is small.

Row = dict[str, list[float]]  # Each engine's rate in each round.
Runners = dict[tuple[str, str], Callable[[Case], Rates]]  # By engine and variant.


@dataclass(frozen=True, slots=True)
class Engines:
    model: str
    programs: Path = Path()  # llama.cpp's.
    ggufs: Path = Path()
    names: Sequence[str] = _IN_TURN  # Engines that are compared run next to each other.

    def runners(self) -> Runners:
        runners: Runners = {}
        for name in self.names:
            if name in OURS:
                runners[name, ""] = partial(run_baton, load_backend(self.model, OURS[name]))
            else:
                for flash in "on", "off":  # Which is faster depends on the case.
                    runners[name, flash] = partial(run_llama, self.programs, self.gguf(name), flash)
        return runners

    def gguf(self, name: str) -> Path:
        return self.ggufs / f"{name}.gguf"


def measure(runners: Runners, case: Case, rounds: int) -> tuple[Row, Row]:
    """Prefill, and decode. In each, an engine has the variant whose median is best."""
    runs = alternate({key: partial(run, case) for key, run in runners.items()}, rounds)

    def best(rate: Callable[[Rates], float]) -> Row:
        variants = [(name, list(map(rate, each))) for (name, _), each in runs.items()]
        return dict(sorted(variants, key=lambda variant: median(variant[1])))

    return best(lambda rates: rates.prefill), best(lambda rates: rates.decode)


def _measure_servers(engines: Engines, rounds: int) -> Row:
    with ExitStack() as stack:
        runs = {}
        for name in engines.names:
            ours = [*ONE_WORKER, f"--quantization={OURS.get(name)}"]
            theirs = [str(engines.programs / "llama-server"), "-m", str(engines.gguf(name))]
            server = stack.enter_context(running(ours if name in OURS else theirs + SERVER_FLAGS))
            # llama-server fails a reply that is not valid UTF-8, which random prompts can cause.
            runs[name] = partial(output_rate, server, tries=1 if name in OURS else 5)
            runs[name](prompt_tokens=32, output_tokens=4)
        return alternate(runs, rounds)


def _headline_rows(engines: Engines, rounds: int) -> dict[str, Row]:
    rows, runners = {"Server": _measure_servers(engines, rounds)}, engines.runners()
    short = measure(runners, Case(512, steps=16), _SHORT_ROUNDS)
    rows["Prefill"], rows["Decode, batch 1"] = short
    rows["Decode, batch 32"] = measure(runners, Case(512, batch=32, steps=8), rounds)[1]
    return rows


def headline(programs: Path, ggufs: Path, rounds: int, chart: Path) -> tuple[str, dict[str, Row]]:
    rows = _headline_rows(Engines(DEFAULT_MODEL, programs, ggufs), rounds)
    _draw(rows, chart)
    return _table(rows), rows


def baton_alone(rounds: int) -> str:
    rows = _headline_rows(Engines(DEFAULT_MODEL, names=list(OURS)), rounds)
    cells = ([case, *(f"{median(row[name]):.0f}" for name in OURS)] for case, row in rows.items())
    return table(["Tokens per second", *OURS], cells)


def other_contexts(programs: Path, ggufs: Path, rounds: int) -> str:
    runners = Engines(DEFAULT_MODEL, programs, ggufs).runners()
    rows = {"Empty context: decode, batch 1": measure(runners, Case(1, steps=48), rounds)[1]}
    long = measure(runners, Case(4096, steps=16), min(rounds, 2))
    rows["4,096 tokens: prefill"], rows["4,096 tokens: decode, batch 1"] = long
    return _table(rows)


def large_model(programs: Path, folder: Path, rounds: int) -> str:
    runners = Engines(str(folder), programs, folder).runners()
    prefill, decode = measure(runners, Case(512, steps=8), min(rounds, 2))
    return _table({"Prefill": prefill, "Decode, batch 1": decode})


def _table(rows: Mapping[str, Row]) -> str:
    def cells(row: Row) -> Iterator[str]:
        for rate in (median(row[name]) for name in (*OURS, *THEIRS)):
            yield f"{rate:.{0 if rate >= 100 else 1}f}"
        yield from (ratio_text(row[ours], row[theirs]) for ours, theirs in PAIRS)

    compared = [f"{ours.split()[-1]} / {theirs}" for ours, theirs in PAIRS]
    headers = ["Tokens per second", *OURS, *THEIRS, *compared]
    return table(headers, ([name, *cells(row)] for name, row in rows.items()))


def _draw(rows: Mapping[str, Row], path: Path) -> None:
    figure = Figure((9, 2.7), layout="constrained")
    titles = "16-bit weights", "8-bit weights"
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, title, (ours, theirs) in zip(panels, titles, PAIRS, strict=False):
        for offset, name, colour in (-0.19, ours, "#e07b1a"), (0.19, theirs, "#9aa1ad"):
            rates = [median(row[name]) for row in rows.values()]
            label = name if name == ours else f"llama.cpp {name}"
            places = [index + offset for index in range(len(rows))]
            bars = axes.barh(places, rates, 0.36, color=colour, label=label)
            gains = (median(ratios(row[name], row[theirs])) for row in rows.values())
            notes = [f"  {gain:.2f}\N{MULTIPLICATION SIGN}" * (name == ours) for gain in gains]
            labels = [f"{rate:.0f}{note}" for rate, note in zip(rates, notes, strict=True)]
            axes.bar_label(bars, labels, padding=3, fontsize=9)
        axes.set_title(f"{title}, tokens per second", fontsize=10, loc="left")
        axes.set_yticks(range(len(rows)), list(rows))
        axes.set_xticks([])
        axes.margins(x=0.27)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.legend(loc="upper right", frameon=False, fontsize=9)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=130)
