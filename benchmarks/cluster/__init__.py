"""Benchmarks of the frontend, the router, and several workers together."""
