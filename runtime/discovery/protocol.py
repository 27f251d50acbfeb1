"""How services find workers."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import TypeAdapter

from baton.runtime.cards import WorkerCard, WorkerId

Members = Mapping[WorkerId, WorkerCard]


class Discovery(Protocol):
    @property
    def is_up(self) -> bool:
        """False while it cannot be read, as its watches and registrations have found."""

    def register(self, card: WorkerCard) -> AbstractAsyncContextManager[None]:
        """Be a member for the length of the block.

        Membership is a lease: it lapses by itself when the process dies or freezes, and is taken
        again if it lapsed while the process lived.
        """

    def watch(self) -> AsyncGenerator[Members]:
        """All members now, and all of them again after each change."""


@dataclass(frozen=True, slots=True)
class _Record:
    version: Literal[1]
    worker: WorkerCard


_RECORD = TypeAdapter(_Record)


def card_to_record(card: WorkerCard) -> bytes:
    """What every back end stores for a member."""
    return _RECORD.dump_json(_Record(1, card), indent=1)


def card_from_record(record: bytes) -> WorkerCard:
    """Raises `ValueError` if the record is damaged or of another version. New keys are ignored."""
    return _RECORD.validate_json(record).worker
