"""Sending a request to a worker, and to another if that one is lost."""
