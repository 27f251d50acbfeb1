"""How services know each other."""

from dataclasses import dataclass
from typing import Self

from baton.runtime.settings import Settings


@dataclass(frozen=True, slots=True)
class Trust:
    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls()


ANYONE = Trust()
