"""Turns a model's config and tensors into a `Program` for the kernels.

To add a family:

1. Write a file in `families/`, as `granite.py` is written. It has a config class with
   transformers' defaults, a function that composes the ops of `Net`, and `FAMILIES`. Give a
   `Literal` type to each option that it does not implement, so that no other value is ignored.
2. List it in `families/__init__.py`, and in `FAMILIES` of `tests/support/models.py`.

If it needs a new op, start at `kernels/__init__.py`.
"""
