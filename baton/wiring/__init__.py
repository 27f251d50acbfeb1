"""The parts of each kind of process, put together."""
