"""Service discovery: workers register themselves, and frontends and routers watch the list.

To add a back end:

1. Implement `Discovery` (`protocol.py`) in a new module here. `file.py` is the short example.
2. Add its name to `discovery_backend` in `runtime/settings/cluster.py`, open it in
   `baton/wiring/connections.py`, and have `baton/cli/doctor/services.py` check it.
3. Add it to `BACKENDS` in `tests/runtime/discovery/test_contract.py`, which tests every back end.
"""
