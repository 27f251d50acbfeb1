"""Products with quantized weights, and mixtures of experts. Start at `matmul.py`."""
