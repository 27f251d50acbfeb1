"""Refusing at once what could not be served in time.

A burst or a batch job is best queued, and a flood is best refused, since a full queue makes every
reply late. The two look alike until the queue overflows. So `auto` is patient up to that point,
and then strict for as long as the flood lasts.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from operator import attrgetter

from baton.router.latency_prediction import LatencyPrediction, predict_latency
from baton.router.plan import Candidate, RoutingRequest
from baton.router.worker_view import WorkerView
from baton.runtime.cards import WorkerId
from baton.runtime.errors import Overloaded
from baton.runtime.settings.router import RouterSettings

_MARGIN = 0.85  # Of the slowdown allowed. The rest is for what comes later, and for errors.
_SHORTEST_WINDOW_MS, _LONGEST_WINDOW_MS = 2000.0, 20_000.0
_FLOOD_SHARE = 0.1  # A flood is over after a window in which fewer than this were refused.
_LONGEST_RETRY_S = 60


@dataclass(slots=True)
class _Window:
    begin_ms: float
    length_ms: float
    num_offered: int = 0
    num_refused: int = 0


class Admission:
    def __init__(self, views: Mapping[WorkerId, WorkerView]) -> None:
        self._views = views
        self._floods: dict[str, _Window] = {}  # By model.

    def admit(
        self,
        settings: RouterSettings,
        prompt: RoutingRequest,
        chosen: Candidate,
        candidates: Sequence[Candidate],
        now_ms: float,
    ) -> Candidate:
        """The chosen plan, or else the cheapest that is in time. Or it raises `Overloaded`."""
        model = self._views[chosen.decode].card.model.names[0]
        flood = self._flood(model, now_ms)
        is_strict = settings.admission == "strict" or (settings.admission == "auto" and bool(flood))

        def judge(plan: Candidate) -> tuple[LatencyPrediction, str | None]:
            outlook = predict_latency(prompt, plan, self._views, settings.reply_tokens)
            return outlook, _objection(settings, outlook, prompt.priority, is_strict)

        if flood:
            flood.num_offered += 1
        outlook, objection = judge(chosen)
        if objection is None:
            return chosen
        for plan in sorted(candidates, key=attrgetter("cost")):
            if plan != chosen and judge(plan)[1] is None:
                return plan
        if not flood:
            length_ms = min(max(_SHORTEST_WINDOW_MS, outlook.idle_ms), _LONGEST_WINDOW_MS)
            flood = self._floods[model] = _Window(now_ms, length_ms, num_offered=1)
        flood.num_refused += 1
        retry_after_s = min(max(1, ceil(outlook.wait_ms / 1000)), _LONGEST_RETRY_S)
        raise Overloaded(f"the cluster is overloaded: {objection}; try again later", retry_after_s)

    def _flood(self, model: str, now_ms: float) -> _Window | None:
        window = self._floods.get(model)
        if window and (age_ms := now_ms - window.begin_ms) > window.length_ms:
            is_recent = age_ms < 2 * window.length_ms
            if is_recent and window.num_refused >= _FLOOD_SHARE * window.num_offered:
                self._floods[model] = _Window(now_ms, window.length_ms)
            else:
                del self._floods[model]
        return self._floods.get(model)


def _objection(
    settings: RouterSettings, outlook: LatencyPrediction, priority: int, is_strict: bool
) -> str | None:
    is_urgent = priority < 0  # It may use a second queue's worth, which others cannot fill.
    if outlook.num_queued > settings.max_queued * (1 + is_urgent):
        return f"its queues are full (--max-queued {settings.max_queued})"
    if outlook.wait_ms > 1000 * settings.max_wait:
        return f"this request would wait {outlook.wait_ms / 1000:.3g} s (--max-wait)"
    if is_strict and not is_urgent and outlook.slowdown > max(1, _MARGIN * settings.max_slowdown):
        return f"this request would be {outlook.slowdown:.1f} times as slow (--max-slowdown)"
    return None
