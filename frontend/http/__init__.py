"""The HTTP server, its middleware and its routes.

A request passes through `listener.py`, `connection.py`, `request_context.py`, `auth.py` and
`bodies.py`, and then reaches its handler in `routes/`. `app.py` puts the ASGI app together.
"""
