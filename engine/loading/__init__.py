"""Builds an engine from settings. Start at `load_engine` in `loader.py`."""
