"""Run as a script, in a session of its own: a command that ends when standard input does.

So a server and its children never outlive their worker, however that dies.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_S = 2.0


def main(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike ignoring, this is not inherited.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def end_with_input() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_input, daemon=True).start()
    with suppress(OSError):
        print(f"it exited with status {child.wait()}", flush=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
