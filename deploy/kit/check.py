"""Installs Baton with no network, checks it on this host's GPU or else its CPU, and reports.

Run it with the Python that has torch, Triton and transformers. In a clone, it installs nothing.
"""

import argparse
import json
import os
import platform
import shlex
import shutil
import signal
import site
import subprocess
import sys
import time
import venv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile, is_zipfile

HERE = Path(__file__).resolve().parent
IS_KIT = not (HERE / "build.py").exists()
ROOT = HERE if IS_KIT else HERE.parents[1]
PARTS = "kernels", "serve", "kill", "benchmark"
_REPORTED_LINES = 60
_DESCRIBE_HOST = """
import json, platform, torch
from importlib.metadata import distributions, version
names = {"baton-serve", "torch", "triton", "transformers", "numpy", "nixl-cu12", "nixl-cu13"}
names &= {(each.name or "").replace("_", "-") for each in distributions()}
cards = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
facts = {"card": ", ".join(cards) or "none", "Python": platform.python_version()}
facts |= {"CUDA": torch.version.cuda} if torch.version.cuda else {}
facts |= {"ROCm": torch.version.hip} if torch.version.hip else {}
print(json.dumps(facts | {name: version(name) for name in sorted(names)}))
"""
_BATON = '#!/bin/sh\nexec {python} -P -m baton "$@"\n'  # A path after #! can have no space.


@dataclass(frozen=True, slots=True)
class Result:
    part: str
    outcome: str
    seconds: float
    log: Path

    def __str__(self) -> str:
        return f"{self.part:<12} {self.outcome} in {self.seconds:.0f} s"


def _require_whole_kit() -> None:
    listing = HERE / "files.txt"
    names = listing.read_text().splitlines() if listing.exists() else [listing.name]
    lacking = [name for name in names if not (HERE / name).exists()]
    lacking += [f"wheels/{w.name}" for w in HERE.glob("wheels/*.whl") if not is_zipfile(w)]
    if lacking:
        sys.exit(f"{HERE / lacking[0]} is missing or cut short; copy the whole kit again")


def _require_right_python() -> None:
    target = json.loads((HERE / "kit.json").read_text())
    here = {"python": "{}.{}".format(*sys.version_info), "machine": platform.machine()}
    if target != here:
        sys.exit(
            "this kit is for Python {python} on {machine}".format(**target)
            + ", not {python} on {machine}; run it with that Python, ".format(**here)
            + "or make a kit on {machine} with --python {python}".format(**here)
        )
    if lacking := [name for name in ("torch", "triton", "transformers") if not find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(lacking)}; use the Python that has torch")


def install(env: Path) -> Path:
    """Makes an environment that has the kit's packages first, and then this Python's.

    The wheels are unpacked here, because a host may have no pip. Returns the new Python.
    """
    _require_whole_kit()
    _require_right_python()
    if Path(sys.prefix).resolve() == env:
        sys.exit("run this with the Python that has torch, not with the one that it installed")
    if any(env.glob("*")) and not any(env.glob("lib/*/site-packages/baton-host.pth")):
        sys.exit(f"{env} holds files that a kit did not install; give another --env")
    venv.create(env, clear=True, symlinks=True)
    python, (packages,) = env / "bin/python", env.glob("lib/*/site-packages")
    host = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    lines = (f"import site; site.addsitedir({folder!r})\n" for folder in host)
    (packages / "baton-host.pth").write_text("".join(lines))

    def unpack(file: Path) -> None:
        with ZipFile(file) as wheel:
            for name in wheel.namelist():  # Wheels share folders, which `extract` would race for.
                (packages / name).parent.mkdir(parents=True, exist_ok=True)
                if not name.endswith("/"):
                    wheel.extract(name, packages)

    with ThreadPoolExecutor() as threads:
        list(threads.map(unpack, HERE.glob("wheels/*.whl")))
    (env / "bin/baton").write_text(_BATON.format(python=shlex.quote(str(python))))
    (env / "bin/baton").chmod(0o755)
    return python


def commands(python: Path, has_gpu: bool, benchmark: Sequence[str]) -> dict[str, list[str]]:
    pytest = [str(python), "-P", "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    pytest += ["--tb=short", "--show-capture=stdout"]
    # Each process imports torch and transformers, and takes about 3 GB.
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    processes = max(1, min(len(os.sched_getaffinity(0)), 12, memory_bytes // (4 << 30)))
    kernels = [f"-n{processes}", "--dist=worksteal", "tests/gpu", "--ignore=tests/gpu/served"]
    # That test is for cards that are not here.
    kernels += ["--deselect=tests/gpu/test_tools.py::test_every_kernel_compiles", "--durations=3"]
    serve = [f"-n{min(processes, 3)}", "--dist=loadgroup", "tests/gpu/served/test_handoff.py"]
    tiny = [] if has_gpu else ["--tiny"]
    return {
        "kernels": [*pytest, *kernels],
        "serve": [*pytest, *serve],
        "kill": [*pytest, "tests/gpu/served/test_failover.py"],
        "benchmark": [str(python), "benchmarks/gpu.py", *tiny, *benchmark],
    }


def run_part(part: str, command: Sequence[str], out: Path, limit_s: float) -> Result:
    """Runs a command in a process group of its own, and leaves none of that group running."""
    started, log = time.monotonic(), out / f"{part}.log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, process_group=0)
    _running.add(process.pid)
    try:
        outcome = "FAILED" if process.wait(limit_s) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "TIMED OUT"
        process.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
        with suppress(subprocess.TimeoutExpired):
            process.wait(5)
    _kill_group(process.pid)
    process.wait()
    print(result := Result(part, outcome, time.monotonic() - started, log), flush=True)
    return result


_running: set[int] = set()


def _kill_group(leader: int) -> None:
    _running.discard(leader)
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _stop(number: int, _: object) -> None:
    for leader in list(_running):
        _kill_group(leader)
    os._exit(128 + number)


def write_report(file: Path, facts: dict[str, str], results: Sequence[Result]) -> None:
    lines = [*(f"{name:<12} {value}" for name, value in facts.items()), "", *map(str, results)]
    for result in results:
        tail = result.log.read_text(errors="replace").splitlines()[-_REPORTED_LINES:]
        lines += ["", f"--- The end of {result.log.name}", *tail]
    file.write_text("\n".join(lines) + "\n")


def check(python: Path, flags: argparse.Namespace) -> bool:
    described = subprocess.run([python, "-P", "-c", _DESCRIBE_HOST], capture_output=True, text=True)
    if described.returncode:
        sys.exit(f"{sys.executable} must have a working torch: {described.stderr[-300:].strip()}")
    facts = json.loads(described.stdout.splitlines()[-1])
    has_gpu = facts["card"] != "none"
    if not has_gpu and shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        sys.exit("there is a GPU driver, but torch sees no card; `baton doctor` says why")
    print(f"Checking Baton on {facts['card'] if has_gpu else 'the CPU, since there is no GPU'}.")
    os.environ.update(TRITON_INTERPRET=str(int(not has_gpu)), PYTHONUNBUFFERED="1")
    if (ROOT / "tokenizer").exists():
        os.environ["TESTED_TOKENIZER"] = str(ROOT / "tokenizer")
    command_of, results = commands(python, has_gpu, shlex.split(flags.benchmark)), list[Result]()
    try:
        flags.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make {flags.out}: {error.strerror}; give another --out")
    report = flags.out / "report.txt"

    def run(part: str) -> None:
        results.append(run_part(part, command_of[part], flags.out, flags.limit))

    wanted = [part for part in PARTS if part in (flags.parts or PARTS)]
    # The benchmark needs the card to itself. The report is also written before it, in case
    # the host is lost.
    for together in [p for p in wanted if p != "benchmark"], {"benchmark"}.intersection(wanted):
        with ThreadPoolExecutor() as threads:
            list(threads.map(run, together))
        write_report(report, facts, results)
    print(f"The report is {report}.")
    return all(result.outcome == "passed" for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all), or install alone")
    add("--env", type=Path, default=ROOT / "env", help="where to install (default: env, here)")
    add("--out", type=Path, default=ROOT / "gpu-report", help="where to write the report and logs")
    add("--limit", type=float, default=540, help="the most seconds for a part (default: 540)")
    add("--benchmark", default="", metavar="ARGS", help="arguments for benchmarks/gpu.py")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - {*PARTS, "install"}:
        parser.error(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)} and install")
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _stop)
    try:
        python = install(flags.env.resolve()) if IS_KIT else Path(sys.executable)
    except OSError as error:
        sys.exit(f"cannot install in {flags.env}: {error}; give another --env and --out")
    print(f"Baton is installed as {python.with_name('baton')}.", flush=True)
    if flags.parts != ["install"] and not check(python, flags):
        sys.exit(1)


if __name__ == "__main__":
    main()
