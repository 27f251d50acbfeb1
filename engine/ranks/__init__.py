"""A worker that is several processes. Rank 0 has the engine, and the others follow it."""
