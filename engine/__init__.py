"""Turning requests into tokens: the scheduler, block pool, sampler, models and the mock."""
