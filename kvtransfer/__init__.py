"""Moves KV blocks: copy plans, transports between workers, and the stores behind KV tiers."""
