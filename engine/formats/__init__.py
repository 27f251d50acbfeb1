"""The checkpoint reader. It knows how weights are stored, and nothing of what a model does.

`tensor_files.py` lists the tensors in safetensors, PyTorch and GGUF files, and `tensor_index.py`
looks them up by name. `checkpoint.py` presents them as matrices, whatever their quantization.
"""
