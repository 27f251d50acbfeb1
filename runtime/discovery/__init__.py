"""Service discovery: workers register themselves, and frontends and routers watch the list.

To add a back end:

1. Implement `Discovery` (`protocol.py`) in a new module here. `file.py` is the short example.
2. Add its name to the `discovery_backend` setting, and open it in `open_discovery`
   (`baton/wiring/connections.py`).
3. Add it to `BACKENDS` in `tests/runtime/discovery/test_contract.py`, which tests every back end.
"""
