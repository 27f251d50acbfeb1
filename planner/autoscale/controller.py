"""Autoscalers on a live cluster: reading a frontend's `/admin`, and acting through it."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton.planner.autoscale.autoscaler import AutoscaleConfig, Autoscaler, Decision
from baton.planner.autoscale.traffic import WorkerSnapshot
from baton.runtime.errors import BatonError, Unavailable
from baton.runtime.events.reports import Demand, WorkerLoad
from baton.runtime.timing import Timing

log = logging.getLogger(__name__)

Json = dict[str, Any]

LEASE_S = 15.0
_STALE_MS = 5000  # A worker reports each second.


class Admin(Protocol):
    def get(self, path: str) -> Json: ...

    def send(self, method: str, path: str, content: Json) -> Json: ...


@dataclass(eq=False)
class AutoscaleController(Collector):
    admin: Admin
    rules: AutoscaleConfig
    name: str  # As other autoscalers are told.
    only_model: str | None = None
    dry_run: bool = False
    pool_label: str = ""
    decisions: Mapping[str, Decision] = field(default_factory=dict)  # The latest, by model.
    _autoscalers: dict[str, Autoscaler] = field(default_factory=dict)
    _told: dict[str, tuple[object, float]] = field(default_factory=dict)
    _keepers: dict[str, str] = field(default_factory=dict)  # The worker with each model's lease.
    _disaggregates: bool = True

    def poll(self, now_ms: float) -> None:
        """Raises if the frontend cannot be asked. Nothing is then published."""
        try:
            workers = self.admin.get("cluster")["workers"]
        except BatonError:
            self.decisions, self._autoscalers = {}, {}
            raise
        with suppress(Unavailable):  # Frontends serve on while a router is away.
            self._disaggregates = self.admin.get("router")["disaggregation"] != "never"
        models = defaultdict[str, list[Json]](
            list, {self.only_model: []} if self.only_model else {}
        )
        for worker in workers:
            if worker["role"] != "embed" and self.only_model in (None, worker["model"]):
                models[worker["model"]].append(worker)
        decisions, served = {}, sorted({worker["model"] for worker in workers})
        for model, listed in models.items():
            try:
                if not listed:
                    raise Unavailable(f"it has no worker; the models are {served}")
                decisions[model] = self._steer(model, listed, now_ms)
            except BatonError as error:  # What it has watched so far has a hole in it now.
                self._autoscalers.pop(model, None)
                decisions[model] = Decision(str(error))
            self._tell(model, decisions[model], now_ms)
        self.decisions = decisions

    def close(self) -> None:
        """Give up the leases, so that a successor need not wait them out."""
        with suppress(BatonError):
            for keeper in self._keepers.values():
                self._claim(keeper, seconds=0)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """While it holds still a model has no figure, and so nothing scales it."""

        def gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(
                f"baton_autoscale_{name}", text, labels=["model", "pool", *labels]
            )

        total = gauge("wanted_workers", "Prefill and decode workers together.")
        pools = gauge("wanted_pool_workers", "The same, by role.", "role")
        missed = gauge("out_of_reach", "1 if no size could meet the targets.")
        for model, decision in self.decisions.items():
            labels = [model, self.pool_label]
            missed.add_metric(labels, decision.is_out_of_reach)
            if decision.wanted and not self.dry_run:
                total.add_metric(labels, sum(decision.wanted.values()))
            for role, count in (decision.wanted or {}).items():
                pools.add_metric([*labels, role], count)
        yield from (total, pools, missed)

    def _steer(self, model: str, listed: list[Json], now_ms: float) -> Decision:
        linked = [
            each for each in listed if each["state"] in ("ready", "draining") and each["timing"]
        ]
        if lost := [each for each in listed if each["state"] in ("unreachable", "stuck")]:
            if not linked or any(each["role"] == "decode" for each in linked):
                raise Unavailable(f"{lost[0]['id']} is {lost[0]['state']}")
            # Nothing can reply. One that knows no traffic only fills pools to their least sizes.
            self._autoscalers.pop(model, None)
        elif any(each["state"] == "connecting" for each in listed):  # Its view is partial.
            return replace(self.decisions.get(model, Decision("workers are joining")), switches={})
        if stale := [each["id"] for each in linked if each["report_age_ms"] > _STALE_MS]:
            raise Unavailable(f"the reports of {stale[0]} are stale")
        if linked and not self.dry_run:
            self._keepers[model] = keeper = min(each["id"] for each in linked)
            if (holder := self._claim(keeper, LEASE_S)) != self.name:
                raise Unavailable(f"the autoscaler {holder} is in charge")
        autoscaler = self._autoscalers.setdefault(model, Autoscaler(self.rules))
        decision = autoscaler.decide(list(map(_seen, linked)), now_ms, self._disaggregates)
        for id_, role in () if self.dry_run else decision.switches.items():
            self.admin.send("PUT", f"workers/{id_}/role", {"role": role})
        return decision

    def _claim(self, keeper: str, seconds: float) -> str:
        """Returns who has the lease."""
        claim = {"holder": self.name, "seconds": seconds}
        return str(self.admin.send("PUT", f"workers/{keeper}/lease", claim)["holder"])

    def _tell(self, model: str, decision: Decision, now_ms: float) -> None:
        """Whatever is new. A wanted size may flicker, so that is told once in a window."""
        wanted, switches = decision.wanted, decision.switches
        gist: object = wanted or (decision.is_out_of_reach or decision.reason)
        told, told_ms = self._told.get(model, (None, -math.inf))
        is_due = (
            not isinstance(told, dict) or not wanted or now_ms - told_ms >= self.rules.window_ms
        )
        if self.dry_run and switches:  # They come again at every look.
            gist, is_due = sorted(switches.values()), True
        if not ((switches and not self.dry_run) or (gist != told and is_due)):
            return
        self._told[model] = gist, now_ms
        verb = "would switch" if self.dry_run else "switched"
        deeds = [f"{verb} {worker} to {role}" for worker, role in switches.items()]
        if wanted:
            deeds.append(f"wants {wanted['prefill']} prefill and {wanted['decode']} decode workers")
        level = logging.WARNING if decision.is_out_of_reach else logging.INFO
        log.log(
            level, "%s: %s, because %s", model, ", ".join(deeds) or "holding still", decision.reason
        )


def _seen(worker: Json) -> WorkerSnapshot:
    counts = {
        key: worker[key] for key in ("running", "waiting", "streams", "replies", "reply_tokens")
    }
    return WorkerSnapshot(
        worker["id"],
        worker["role"],
        WorkerLoad(**counts, demand=Demand(**worker["demand"])),
        Timing(**worker["timing"]),
        worker["max_num_seqs"],
        worker["kv_cache_tokens"],
        is_leaving=worker["state"] == "draining",
        can_prefill=worker["handoff"] != "none",
    )
