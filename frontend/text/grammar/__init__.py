"""Builds the llguidance grammar for structured output and for forced or strict tool calls."""
