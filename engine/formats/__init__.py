"""How weights are stored in files: containers of tensors, and ways to quantize them."""
