"""Helpers for the tests that a GPU host runs."""
