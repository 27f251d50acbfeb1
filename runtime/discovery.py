"""How services find workers."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from baton.runtime.cards import WorkerCard, WorkerId

Members = Mapping[WorkerId, WorkerCard]


class Discovery(Protocol):
    def register(self, card: WorkerCard) -> AbstractAsyncContextManager[None]:
        """Be a member for the length of the block.

        Membership is a lease: it lapses by itself when the process dies or freezes, and is taken
        again if it lapsed while the process lived.
        """

    def watch(self) -> AsyncGenerator[Members]:
        """All members now, and all of them again after each change."""
