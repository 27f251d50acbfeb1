"""Samples from logits, and checks proposals. A row's token never depends on the other rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from baton.engine.backend import Sampled, SamplingInput
from baton.engine.sampling.device_sampler import DeviceTokens
from baton.engine.sampling.host_sampler import sample_on_host
from baton.engine.sampling.rows import LogitRows
from baton.kernels.dtypes import Floats
from baton.kernels.model import Model

if TYPE_CHECKING:
    from baton.kernels.triton.logits import TensorLogits


class PendingTokens(Protocol):
    """A step's sampling, which a GPU may not have finished."""

    @property
    def tokens(self) -> Any:
        """For each input, its next token as int32, in a tensor on a GPU.

        Where the logits were not finite, it is some valid id.
        """

    def result(self) -> Sampled:
        """Wait for this step alone, even if it has no inputs. Call it once, before the next."""


def start_sampling(
    model: Model,
    logits: "Floats | TensorLogits",
    batch: Sequence[SamplingInput],
    suppressed_ids: Sequence[int] = (),
    rows: LogitRows | None = None,
) -> PendingTokens:
    """Each input has a row for its next token, and one after each of its proposals.

    `rows` says where those are, if there are others. On a GPU, this only queues the work.
    """
    if isinstance(logits, np.ndarray):
        return sample_on_host(model, logits, batch, suppressed_ids, rows)
    return DeviceTokens.start(logits, batch, suppressed_ids, rows)
