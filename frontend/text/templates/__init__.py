"""Renders a chat with its model's template, so that clients' text cannot become special tokens."""
