"""The kernels of the ops that have a state, which they read and save in the pool's pages.

A save may overwrite its source, and a log is rewritten after it is replayed. Programs run in any
order, so in each launch only the program that reads a number may write it, after a barrier.
"""

from baton.kernels.triton.recurrence.convolution import convolution_tile_rows, convolve
from baton.kernels.triton.recurrence.delta_rule import apply_delta_rule

__all__ = ["apply_delta_rule", "convolution_tile_rows", "convolve"]
