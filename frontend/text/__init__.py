"""Turns messages into tokens, and generated tokens into text. It knows no HTTP and no workers."""
