"""Helpers that tests share. The usual ways to run Baton in a test, cheapest first:

- `in_process`: engines, workers and frontends on the test's own event loop.
- `worker_pool`: the same, with workers that the test can pause after any step, or kill.
- `processes`: the `baton` command as real processes, each of which takes about a second to start.

Wait for a condition with `waiting`, and shorten a timeout with `overrides`.
"""
