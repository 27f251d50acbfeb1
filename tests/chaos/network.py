"""A network that can be partitioned. Packets are dropped silently, as by a dead switch."""

from contextlib import ExitStack, contextmanager
from itertools import product

from support.deployment.namespaces import Network, check, enter

_NOBODY = "02:00:00:00:00:01"  # A hardware address that no host has.


class PartitionableNetwork(Network):
    def __init__(self, folder):
        super().__init__(folder)
        self._hosts, self._cuts = [], []

    def add_host(self, names, mounts):
        self._hosts.append(super().add_host(names, mounts))
        return self._hosts[-1]

    def isolated(self, host):
        return self.partitioned([host], [other for other in self._hosts if other is not host])

    @contextmanager
    def partitioned(self, ours, theirs):
        with ExitStack() as stack:
            for one, other in product(ours, theirs):
                stack.enter_context(self._drop_packets(one, other))
                stack.enter_context(self._drop_packets(other, one))
            yield

    @contextmanager
    def _drop_packets(self, sender, receiver):
        ip = *enter(sender.pid, "--net"), "ip", "neighbour"
        entry = receiver.address, "dev", "eth0"
        check(*ip, "replace", *entry, "lladdr", _NOBODY, "nud", "permanent")
        self._cuts.append((sender, receiver))
        yield
        self._cuts.remove((sender, receiver))
        if (sender, receiver) not in self._cuts:  # Two partitions may overlap.
            check(*ip, "delete", *entry)
