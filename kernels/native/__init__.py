"""The C++ kernels for CPUs, and the Python that feeds them."""
