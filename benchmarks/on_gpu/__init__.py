"""The parts of `gpu.py`: its models, its loads, and how it measures and reports them."""
