"""The lifecycle that all workers share, and the setup for each kind of engine."""
