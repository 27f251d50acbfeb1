"""Whether a request whose worker is gone may try another. No I/O."""

from dataclasses import dataclass

from baton.runtime.errors import Unavailable


@dataclass(slots=True)
class Failover:
    """A request may itself be what kills its workers, and nothing tells it from a bystander."""

    max_attempts: int
    pool_size: int  # The decode workers that its version had when it began.
    num_losses: int = 0
    is_suspect: bool = False

    def note_loss(self, cause: Unavailable, is_acknowledged: bool, has_advanced: bool) -> None:
        """Raises `Unavailable` if that was its last attempt.

        A receipt is asked for only after a loss. So one with a receipt and no new token is the
        second worker to fall at the same place, and was not dead already.
        """
        self.num_losses += 1
        self.is_suspect = not has_advanced and (self.is_suspect or is_acknowledged)
        if self.num_losses >= self.max_attempts:
            raise Unavailable(
                f"{cause}, and this request has used all {self.max_attempts} of its attempts "
                "(--max-attempts)"
            )

    @property
    def workers_needed(self) -> int:
        """A suspect must leave a worker standing, unless there never was a second."""
        return min(2, self.pool_size) if self.is_suspect else 1
