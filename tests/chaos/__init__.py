"""Seeded faults under load, in a cluster whose every service has a host of its own."""
