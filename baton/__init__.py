"""Baton serves large language models with prefill and decode in separate worker pools."""

__version__ = "0.1.0"
