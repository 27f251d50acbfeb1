"""`baton run`: a terminal chat and a batch runner, both clients of the HTTP API."""
