"""Workers' reports of their KV caches and load, and the event buses that carry them to routers.

A bus implements `EventBus` (`reports.py`). `tests/runtime/events/test_contract.py` tests each one.
"""
