"""A script that runs a command, and kills its process group when standard input closes.

The worker starts it in a new session and holds the other end of the pipe. So a server and its
children never outlive their worker, even if the worker is killed.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

_GRACE_S = 2.0


def main(command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: None)  # The child would inherit SIG_IGN.
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def stop_when_stdin_closes() -> None:
        os.read(0, 1)
        os.killpg(0, signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_S)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=stop_when_stdin_closes, daemon=True).start()
    with suppress(OSError):
        print(f"it exited with status {child.wait()}", flush=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1:])
