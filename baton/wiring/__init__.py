"""Builds each kind of service process (frontend, router, worker) from its components."""
