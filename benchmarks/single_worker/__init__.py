"""Benchmarks of one worker's speed, memory and accuracy."""
