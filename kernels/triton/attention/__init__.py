"""Attention over the paged cache. `plan.py` divides a step's work, and `paged.py` is the kernel.

`flash.py` gives long prompts to PyTorch's FlashAttention instead, on cards where that is faster.
"""
