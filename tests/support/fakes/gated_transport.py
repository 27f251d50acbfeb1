"""Wraps a real KV transport, so that a test can block its reads and run code around them."""

import threading
from concurrent.futures import ThreadPoolExecutor

from support.waiting import PATIENCE_S

_READ_PATIENCE_S = 2 * PATIENCE_S  # Giving up sooner than the test would hide a read that hangs.


class GatedTransport:
    def __init__(self, inner):
        self.name, self.endpoint, self._inner = inner.name, inner.endpoint, inner
        self.reads = 0
        self.before_read = self.after_read = lambda: None
        self._gate, self._thread = threading.Event(), ThreadPoolExecutor(4)

    @classmethod
    def install(cls, worker, is_open=True):
        name, transports = worker.card.transports[0], worker.engine.kv_connector.receiver.transports
        gated = transports[name] = cls(transports[name])
        if is_open:
            gated.open()
        return gated

    def open(self):
        self._gate.set()

    def read(self, endpoint, ranges):
        def copy():
            assert self._gate.wait(60)
            self.before_read()
            self._inner.read(endpoint, ranges).result(timeout=_READ_PATIENCE_S)
            self.after_read()

        self.reads += 1
        return self._thread.submit(copy)
