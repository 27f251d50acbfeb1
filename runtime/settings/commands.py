"""The settings class of each command, composed from the sections that the command uses.

Sections are combined by inheritance, so fields stay flat (`settings.http_port`), and a function
that reads one section accepts the settings of any command that includes it.
"""

# pydantic's mypy plugin takes the methods that it generates for two bases to be in conflict.
# mypy: disable-error-code=misc

from pydantic import Field

from baton.runtime.settings.autoscale import AutoscalerSection, SizingSection
from baton.runtime.settings.cluster import (
    AdvertiseSection,
    DiscoverySection,
    RpcSection,
    TrustSection,
)
from baton.runtime.settings.engine import (
    ComputeSection,
    EngineSection,
    ExternalEngineSection,
    MultiNodeSection,
    ParallelSection,
)
from baton.runtime.settings.frontend import (
    AccessSection,
    AdminKeySection,
    ApiKeySection,
    ClientSection,
    HttpSection,
    ResponseStoreSection,
)
from baton.runtime.settings.kv_cache import KvEventsSection, TierSection, TransferSection
from baton.runtime.settings.model import LocalClusterSection, ModelSection
from baton.runtime.settings.process import ConfigFileSection, DrainSection, ProcessSection
from baton.runtime.settings.request_defaults import DefaultsSection, SeedSection
from baton.runtime.settings.router import (
    AdmissionSection,
    PolicySettings,
    RouterSettings,
    RoutingSection,
)
from baton.runtime.settings.section import Section


class EncoderSettings(ModelSection, ComputeSection):
    """What it takes to load an embedding model."""


class LLMSettings(EncoderSettings, EngineSection, ParallelSection, DefaultsSection):
    """The keyword arguments of `baton.LLM`."""

    @property
    def reads_weights(self) -> bool:
        return self.engine == "builtin" and self.load_format != "dummy"


class EngineSettings(
    TrustSection, LLMSettings, MultiNodeSection, TierSection, ExternalEngineSection, SeedSection
):
    """What it takes to load an engine, and to refuse the combinations that it cannot run."""


class ServiceSettings(ConfigFileSection, ProcessSection, DiscoverySection, TrustSection):
    """What every service of a cluster has."""


class RouterServiceSettings(PolicySettings, ServiceSettings, KvEventsSection, RpcSection):
    """For `baton router`."""


class FrontendSettings(
    PolicySettings,
    ServiceSettings,
    ModelSection,
    HttpSection,
    ResponseStoreSection,
    AccessSection,
    ApiKeySection,
    AdminKeySection,
    KvEventsSection,
    DrainSection,
):
    """For `baton frontend`."""

    # Whether the config file had `keys` at the start. A frontend reads the keys itself, and with
    # this it keeps the API closed if `baton serve` restarts it after they have gone from the file.
    has_named_keys: bool = False


class WorkerSettings(ServiceSettings, EncoderSettings, RpcSection, AdvertiseSection, DrainSection):
    """What every worker has, and all that `baton embed-worker` has."""


class KvWorkerSettings(WorkerSettings, EngineSettings, TransferSection, KvEventsSection):
    """For `baton prefill-worker` and `baton decode-worker`."""


class ServeSettings(
    FrontendSettings,
    LLMSettings,
    LocalClusterSection,
    TierSection,
    TransferSection,
    ExternalEngineSection,
    SeedSection,
):
    """For `baton serve`, which hands each child its part, and for `baton doctor`."""

    @property
    def num_prefill(self) -> int:
        """A split model is too large to hold twice unasked, so it gets one worker, as in vLLM."""
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size
        is_split = max(*sizes, self.kv_cache_distributed_size or 1) > 1
        asks_for_pools = self.model_fields_set & {"prefill", "decode"}
        asks_to_disaggregate = self.router.disaggregation == "always"
        return self.prefill if asks_for_pools or asks_to_disaggregate or not is_split else 0


class RunSettings(LLMSettings, TierSection, ApiKeySection, ExternalEngineSection):
    """For `baton run`."""


class AdminClientSettings(ClientSection, ApiKeySection, AdminKeySection):
    """For the commands that call a frontend's /admin routes."""


class AutoscaleSettings(
    AdminClientSettings, ConfigFileSection, ProcessSection, SizingSection, AutoscalerSection
):
    """For `baton autoscale`."""


class ReplaySettings(ConfigFileSection, KvEventsSection, SizingSection):
    """For `baton replay`."""

    router: RouterSettings = Field(default_factory=RouterSettings)


SERVICE_SETTINGS: dict[str, type[ServiceSettings]] = {
    "serve": ServeSettings,
    "frontend": FrontendSettings,
    "router": RouterServiceSettings,
    "prefill-worker": KvWorkerSettings,
    "decode-worker": KvWorkerSettings,
    "embed-worker": WorkerSettings,
}
COMMAND_SETTINGS: dict[str, type[Section]] = {
    **SERVICE_SETTINGS,
    "run": RunSettings,
    "status": AdminClientSettings,
    "drain": AdminClientSettings,
    "role": AdminClientSettings,
    "autoscale": AutoscaleSettings,
    "replay": ReplaySettings,
    "doctor": ServeSettings,
}

# Every section, in the order in which `--help` and docs/settings.md show them.
SECTIONS: tuple[type[Section], ...] = (
    *(ConfigFileSection, ModelSection, LocalClusterSection, HttpSection, DrainSection),
    *(ApiKeySection, AccessSection, AdminKeySection, ResponseStoreSection, ClientSection),
    *(SizingSection, AutoscalerSection, RoutingSection, AdmissionSection, KvEventsSection),
    *(EngineSection, ComputeSection, TransferSection, ExternalEngineSection),
    *(DefaultsSection, SeedSection, ParallelSection, MultiNodeSection, TierSection),
    *(RpcSection, AdvertiseSection, ProcessSection, TrustSection, DiscoverySection),
)
