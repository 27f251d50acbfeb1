"""Putting load on a cluster, and measuring it."""
