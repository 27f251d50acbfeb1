"""Tells a step that waits for Triton's compiler from one that hangs."""

import sys
import traceback

# The first builds a kernel, and the second its launcher. Triton has no hook that spans both.
_COMPILERS = ("triton.compiler.compiler", "compile"), ("triton.runtime.build", "_build")


def is_compiling() -> bool:
    """Whether any thread is. A kernel's first use takes seconds, unless it is cached on disk."""
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name) in _COMPILERS
        for innermost in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(innermost)
    )
