"""Turns generated tokens into text, reasoning, tool calls and logprobs. Start at `processor.py`."""
