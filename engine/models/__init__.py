"""Maps a model's config and tensor names onto `kernels/spec.py` and `kernels/weights.py`.

To add a family:

1. Write a function from `config.json` to an `Architecture`, named after the `model_type`, as in
   `gpt2.py`. Parse the config with a pydantic class that has transformers' defaults. Give a
   `Literal` type to each key that would change the arithmetic, so that other values are refused.
2. List it in `families.py`, in `gguf.py` if llama.cpp converts it, in `FAMILIES` of
   `tests/support/models.py`, and on the manual's page of models.
3. Put any new arithmetic in `kernels/spec.py`, then `kernels/reference.py`, then the C++.
"""
