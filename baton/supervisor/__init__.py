"""`baton serve`: planning a cluster on this machine, and supervising it."""
