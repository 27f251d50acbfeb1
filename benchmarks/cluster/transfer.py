"""Reading KV blocks out of another process on this host, against a plain copy."""

import multiprocessing
import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from multiprocessing.connection import Connection
from statistics import median

from harness.rounds import alternate, ratio_text, table

from baton.kernels.layout import KvLayout, KvMemory
from baton.kvtransfer.choice import open_transports
from baton.kvtransfer.plan import ByteRange, plan_copy
from baton.kvtransfer.transport import Transport

_LAYOUT = KvLayout.uniform(30, 3, 64, 16, "float16")  # The default model's: 360 KiB a block.
_POOL_BLOCKS, _BLOCKS, _ROUNDS = 1024, 64, 60


def _filled(byte: int) -> KvMemory:
    memory = KvMemory(_LAYOUT, _POOL_BLOCKS)
    memory.bytes[:] = byte
    return memory


def _open(memory: KvMemory) -> AbstractContextManager[dict[str, Transport]]:
    return open_transports("auto", memory, "127.0.0.1", "127.0.0.1")


def _send(receiver: Connection) -> None:
    with _open(_filled(1)) as transports:
        receiver.send({name: each.endpoint for name, each in transports.items()})
        receiver.recv()


def compare() -> str:
    ours, local, rng = _filled(0), _filled(1), random.Random(0)

    def rate(copy: Callable[[list[ByteRange]], object]) -> float:
        sources, targets = (rng.sample(range(_POOL_BLOCKS), _BLOCKS) for _ in range(2))
        (ranges,), started = plan_copy(_LAYOUT, sources, targets).values(), time.perf_counter()
        copy(ranges)
        return _BLOCKS * _LAYOUT.block_bytes / (time.perf_counter() - started) / 1e9

    def memcpy(ranges: list[ByteRange]) -> None:
        for source, target, size in ranges:
            ours.bytes[target : target + size] = local.bytes[source : source + size]

    spawn = multiprocessing.get_context("spawn")
    sender, its_end = spawn.Pipe()
    spawn.Process(target=_send, args=[its_end], daemon=True).start()
    its_end.close()  # So that a sender that fails is noticed.
    with _open(ours) as transports:
        endpoints = sender.recv()

        def read(name: str, ranges: list[ByteRange]) -> None:
            transports[name].read(endpoints[name], ranges).result()

        runs = {name.upper(): partial(rate, partial(read, name)) for name in transports}
        rates = alternate({"memcpy": partial(rate, memcpy)} | runs, _ROUNDS)
    sender.send(None)
    rows = (
        [name, f"{median(each):.1f}", ratio_text(each, rates["memcpy"]) if name in runs else ""]
        for name, each in rates.items()
    )
    return table(["", "GB/s", "Share of memcpy"], rows)
