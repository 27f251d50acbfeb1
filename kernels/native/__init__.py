"""The C++ kernels for CPUs. Nothing here imports torch.

`model.py` calls `csrc/library.cpp` through ctypes, and that calls the layer loop in
`csrc/runner.h`. Each instruction set is one header in `csrc/isa/`.
"""
