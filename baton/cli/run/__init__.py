"""`baton run`: chatting in the terminal, and batches. It is a client of the HTTP API."""
