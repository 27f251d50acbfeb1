"""Settings for sizing the prefill and decode pools."""

from typing import Annotated

from pydantic import Field

from baton.runtime.settings.section import Section
from baton.runtime.settings.values import Port, Positive, Text


class SizingSection(Section):
    title = "Targets and pool sizes"

    ttft_ms: Positive | None = None
    """The target time to first token. Default: five times that on an idle cluster."""
    itl_ms: Positive | None = None
    """The target for a reply's mean inter-token latency. The default is as for --ttft-ms."""
    min_prefill: Annotated[int, Field(ge=0, le=4096)] = 1
    """The fewest prefill workers to keep."""
    min_decode: Annotated[int, Field(ge=1, le=4096)] = 1
    """The fewest decode workers to keep."""
    autoscale_window: Annotated[float, Field(ge=0.5, le=3600)] = 10.0
    """Seconds of traffic that each decision is based on. It is also the shortest time between two
    role switches."""


class AutoscalerSection(Section):
    title = "Autoscaler"

    autoscale_model: Text | None = None
    """Size the pools of this model only, named as in /v1/models. Default: every model."""
    pool_label: Text | None = None
    """Adds a `pool` label with this value to the metrics, for an external scaler to select by."""
    dry_run: bool = False
    """Log the decisions, but do not act on them."""
    metrics_port: Port = 8001
    """The port of the autoscaler's /metrics. 0 picks a free port."""
