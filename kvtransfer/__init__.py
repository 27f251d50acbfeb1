"""Moving KV blocks between workers: copy plans, and the transports that carry them out."""
