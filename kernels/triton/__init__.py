"""The GPU kernels. With TRITON_INTERPRET=1 set before triton is imported, they run on a CPU.

Start at `model.py`. `fusion.py` rewrites a program's ops to fit the kernels, and `launches.py`
binds each to its weights and its kernel.

A step waits for the device once, for the results of `sampling/`, and again only for each accepted
proposal under a grammar. Sums depend on the batch's shape, so unlike on a CPU, a request's tokens
may vary with the rest of the batch.
"""
