"""The service that clients call.

A request goes from `http/` to `api/`, which parses it, and `text/`, which tokenizes it. `dispatch/`
then runs it on a worker from `cluster/`, and `telemetry/` records what happens.
"""
