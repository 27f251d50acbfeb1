"""Which workers `baton serve` starts, and each one's part of the machine."""

from dataclasses import dataclass

from baton.engine.loading.devices import gpus_for, usable_gpus
from baton.engine.ranks.topology import Topology
from baton.runtime.errors import SettingsError
from baton.runtime.settings.commands import KvWorkerSettings, ServeSettings


@dataclass(frozen=True, slots=True)
class Placement:
    workers: list[tuple[str, KvWorkerSettings]]  # Each with its command.
    remark: str | None = None  # Where that is not what the settings say.


def place_workers(settings: ServeSettings) -> Placement:
    commands = ["decode-worker"] * settings.decode + ["prefill-worker"] * settings.prefill
    each = Topology.of(KvWorkerSettings.take_from(settings)).split.num_ranks
    if not gpus_for(settings, each):
        return Placement([(command, share_memory(settings)) for command in commands])
    gpus, remark = usable_gpus(settings), None
    seats = gpus[: len(gpus) // each * each : each]  # Each a worker's first card.
    if len(seats) == 1 and not settings.model_fields_set & {"prefill", "decode"}:
        commands = commands[:1]
        remark = (
            f"Separate pools would take {2 * each} GPUs and there are {len(gpus)}, so one worker "
            "does both prefill and decode. With --prefill 1, two would share."
        )
    taken = [seats[index % len(seats)] for index in range(len(commands))]
    share = settings.gpu_memory_utilization
    workers = [
        (
            command,
            KvWorkerSettings.take_from(
                settings, device=f"cuda:{n}", gpu_memory_utilization=share / taken.count(n)
            ),
        )
        for command, n in zip(commands, taken, strict=True)
    ]
    return Placement(workers, remark)


def place_adapters(settings: ServeSettings) -> list[tuple[str, KvWorkerSettings]]:
    """There is no prefill worker unless one is asked for, since a server must be set up for it."""
    num_prefill = settings.prefill if "prefill" in settings.model_fields_set else 0
    commands = ["decode-worker"] * settings.decode + ["prefill-worker"] * num_prefill
    if settings.engine_url and len(commands) > 1:
        raise SettingsError("--engine-url is one worker's server; for more, give --engine-command")
    own = (_numbered(settings, number) for number in range(len(commands)))
    return list(zip(commands, own, strict=True))


def share_memory(settings: ServeSettings) -> KvWorkerSettings:
    """With one worker's part of the host's memory."""
    share = settings.cpu_memory_utilization / (settings.prefill + settings.decode)
    return KvWorkerSettings.take_from(settings, cpu_memory_utilization=share)


def _numbered(settings: ServeSettings, number: int) -> KvWorkerSettings:
    """So that a command can give each server a card of its own."""
    command = settings.engine_command
    return KvWorkerSettings.take_from(
        settings, engine_command=command and command.replace("{worker}", str(number))
    )
