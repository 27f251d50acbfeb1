"""Sampling on the GPU, by the rules of `kernels/sampling.py`, with no sort.

The host describes a step in one `SamplingTable`, and `DeviceSampler` uploads it. `scan.py` then
reads each row once, in many programs, and `picking.py` finishes it in one, with the searches of
`shortlists.py`. `fallback.py` does the same in PyTorch.
"""
