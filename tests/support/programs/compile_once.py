"""A compiler cache: `compile_once.py COMPILER ARGUMENTS...` reuses the output of an identical call.

The tests need several builds of the kernels, which take minutes in total. Outputs are kept in the
virtual environment, under a digest of the compiler, its flags and the preprocessed source.
"""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

COMMAND = [sys.executable, "-P", __file__]
_KEPT = Path(sys.prefix, "built")


def main(command):
    if not any(word.endswith(".cpp") for word in command):  # It only links.
        return subprocess.call(command)
    at = command.index("-o")
    output, rest = command[at + 1], command[:at] + command[at + 2 :]
    # Where headers were found makes no difference, and pip builds in a new place each time.
    flags = [word for word in rest if not word.startswith("-I")]
    digest = hashlib.sha256(repr(flags).encode())
    for probe in [command[0], "--version"], [*rest, "-E", "-P"]:
        digest.update(subprocess.check_output(probe))
    _KEPT.mkdir(exist_ok=True)
    kept = _KEPT / digest.hexdigest()
    with kept.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another test process may be building it now.
        if not kept.exists():
            subprocess.check_call(command)
            Path(shutil.copy(output, kept.with_suffix(".draft"))).replace(kept)
    shutil.copy(kept, output)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
