"""The C++ kernels for CPUs. Nothing here imports torch.

`model.py` calls `csrc/library.cpp` through ctypes, and that calls the layer loop in
`csrc/runner.h`. The inner loop is in `csrc/tile.h`, and each instruction set is one header in
`csrc/isa/`.
"""
