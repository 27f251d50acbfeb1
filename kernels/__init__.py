"""The arithmetic of a model, and the layout of its KV. It imports nothing else from Baton.

A model is a `Program` (`program.py`) of the ops in `ops.py`. An `Executor` (`executor.py`) runs it:
`native/` (C++, for CPUs), `triton/` (GPUs) or `reference.py` (plain PyTorch).

To add an op, describe it in `ops.py`, and write it in `reference.py` and `native/`. Then give it a
case in `tests/kernels/test_ops.py`, which compares the two.
"""
