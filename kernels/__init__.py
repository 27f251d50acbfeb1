"""The arithmetic of a model, and the layout of its KV. It imports nothing else from Baton.

Start at `forward` in `model.py`, which drives any implementation of the `Model` protocol: `native/`
(C++, for CPUs), `triton/` (GPUs) or `reference.py` (plain PyTorch).
"""
