"""Workers' reports of their caches and load, and the buses that carry them to routers."""
