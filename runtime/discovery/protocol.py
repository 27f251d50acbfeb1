"""The interface of a discovery back end, and the record that it stores for each worker.

The record is JSON: `{"version": 1, "worker": {...}}`, with the fields of `WorkerCard`. Readers
ignore unknown keys. They skip a record that is damaged or of another version, and warn once.
"""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

from pydantic import BaseModel

from baton.runtime.cards import WorkerCard, WorkerId

Members = Mapping[WorkerId, WorkerCard]

LEASE_S = 5.0  # A worker renews its registration five times in this period.


class Discovery(Protocol):
    @property
    def is_up(self) -> bool:
        """False during an outage of the back end. The frontend reports this in `/health`."""

    def register(self, card: WorkerCard) -> AbstractAsyncContextManager[None]:
        """Register a worker until the `async with` block ends.

        The registration is a lease that the back end renews. It expires if the process dies or
        freezes, and a process that resumes registers again.
        """

    def watch(self) -> AsyncGenerator[Members]:
        """Yield all registered workers now, and the whole list again after each change."""


class _Record(BaseModel):
    version: Literal[1]
    worker: WorkerCard


def card_to_record(card: WorkerCard) -> bytes:
    return _Record(version=1, worker=card).model_dump_json(indent=1).encode()


def card_from_record(record: bytes) -> WorkerCard:
    """Raises `ValueError` if the record is damaged or of another version."""
    return _Record.model_validate_json(record).worker
