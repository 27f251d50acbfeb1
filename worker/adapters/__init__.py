"""Adapters that run a vLLM or llama.cpp server as a worker's engine, over HTTP with token ids."""
