"""The layer description, the KV layout and the arithmetic. Imports nothing else of Baton."""
