"""Trying grammars in a process of their own, since a long chain of references overflows the stack
of llguidance's compiler, and that ends the process. Run as a script, this is that process.
"""

import json
import subprocess
import sys
import threading
from functools import lru_cache

TIMEOUT_S = 10
_HARMLESS_CHARACTERS = 4096  # Too few to nest deeply.
_STACK_BYTES = 2 << 20  # A part of a usual thread's, so that what passes here is safe anywhere.


def survives(grammars: list[str]) -> bool:
    """It blocks. A grammar that is merely wrong survives."""
    suspects = [each for each in grammars if len(each) > _HARMLESS_CHARACTERS]
    try:
        return not suspects or _try(json.dumps(suspects))
    except subprocess.TimeoutExpired:  # The machine may only be busy, so this is not remembered.
        return False


@lru_cache(16)
def _try(listed: str) -> bool:
    command = sys.executable, "-P", __file__
    ended = subprocess.run(command, input=listed.encode(), capture_output=True, timeout=TIMEOUT_S)
    return ended.returncode == 0


def _compile_all() -> None:
    from llguidance import LLMatcher, LLTokenizer

    vocabulary = LLTokenizer("byte")
    for grammar in json.load(sys.stdin):
        LLMatcher(vocabulary, grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile_all).start()
