"""From `--threads` and the host's registry to a rank's share of the cores."""

import numpy as np

from baton.kernels.cores import CoreShare
from baton.runtime.host import resources
from baton.runtime.host.registry import HostSlot


def share_cores(slot: HostSlot, threads: int | None, num_ranks_here: int = 1) -> CoreShare:
    """With `threads`, a worker always uses that many, and its neighbours still make room for it.

    The ranks of one worker compute in step, so they never borrow from each other.
    """
    busy_until_ns, is_prefilling = np.frombuffer(slot.map_core_table(), np.int64).reshape(2, -1)
    number, num_cores = slot.number % len(busy_until_ns), resources.count_cores()
    most = max((threads or num_cores) // num_ranks_here, 1)
    return CoreShare(busy_until_ns, is_prefilling, number, num_cores, most if threads else 1, most)
