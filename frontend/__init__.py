"""The service that clients talk to: HTTP above, text in the middle, and workers below."""
