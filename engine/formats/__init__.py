"""The checkpoint reader: `tensor_index.py` finds tensors, and `checkpoint.py` makes matrices."""
