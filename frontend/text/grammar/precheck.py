"""Compiles large grammars in a child process first, so that they cannot crash the frontend.

A long chain of references overflows the stack of llguidance's compiler, which kills the process.
The child runs this file as a script.
"""

import json
import subprocess
import sys
import threading
from functools import lru_cache

TIMEOUT_S = 10
_MAX_UNCHECKED_CHARACTERS = 4096  # A grammar this short cannot nest deeply enough to crash.
_STACK_BYTES = 2 << 20  # Less than a thread usually has, so what passes here is safe elsewhere.


def is_safe_to_compile(grammars: list[str]) -> bool:
    """Whether compiling them neither crashes nor times out. Invalid grammars pass. It blocks."""
    large = [each for each in grammars if len(each) > _MAX_UNCHECKED_CHARACTERS]
    try:
        return not large or _compiles_in_child(json.dumps(large))
    except subprocess.TimeoutExpired:  # This is not cached, since the machine may just be busy.
        return False


@lru_cache(16)
def _compiles_in_child(grammars_json: str) -> bool:
    command = sys.executable, "-P", __file__
    child = subprocess.run(
        command, input=grammars_json.encode(), capture_output=True, timeout=TIMEOUT_S
    )
    return child.returncode == 0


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
