"""Every setting, once. Flags, variables, config keys and the reference page come from here."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field

from baton.runtime.errors import SettingsError
from baton.runtime.settings.sections import (
    ACCESS,
    ADMIN,
    ADMISSION,
    ADOPTED,
    API_KEY,
    AUTOSCALER,
    CLIENT,
    CLUSTER,
    DISCOVERY,
    DRAIN,
    ENGINE,
    EVENTS,
    FILE,
    HTTP,
    MODEL,
    NODES,
    PROCESS,
    ROUTER,
    RPC,
    SIZE,
    SIZING,
    SPLIT,
    TIERS,
    TRANSFER,
    TRUST,
    WORKER,
    Doc,
)
from baton.runtime.settings.values import (
    FROM_JSON,
    CommaList,
    Count,
    Device,
    HostNames,
    Keys,
    Names,
    Networks,
    Origins,
    Port,
    Positive,
    Seconds,
    ServerUrl,
    Share,
    Text,
    Timeout,
    TraceLink,
    UserPath,
    Weight,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton")


RouterMode = Literal["latency", "kv", "least-loaded", "round-robin", "random"]
Disaggregation = Literal["auto", "always", "never"]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class RouterSettings(_Table):
    mode: Annotated[RouterMode, Doc(ROUTER, "How to choose a worker.", "--router-mode")] = "latency"
    disaggregation: Annotated[
        Disaggregation, Doc(ROUTER, "When a prefill worker computes the prompt.")
    ] = "auto"
    kv_overlap_score_weight: Annotated[
        Weight, Doc(ROUTER, "In kv mode, what a block to compute costs against a block in use.")
    ] = 1.0
    queue_order: Annotated[
        Literal["auto", "shortest", "arrival"],
        Doc(ROUTER, "Of prompts on a worker. auto is shortest in latency mode, else arrival."),
    ] = "auto"
    ageing: Annotated[
        Weight,
        Doc(ROUTER, "A prompt lets shorter ones pass for this many times its own compute time."),
    ] = 2.0
    interference_weight: Annotated[
        Weight, Doc(ROUTER, "What a millisecond of work is taken to cost prompts yet to come.")
    ] = 2.0
    stream_weight: Annotated[
        Weight, Doc(ROUTER, "What a millisecond added to a reply costs, against one before it.")
    ] = 0.25
    reply_tokens: Annotated[
        Count, Doc(ROUTER, "The length that a reply is taken to have, unless its limit is less.")
    ] = 256
    admission: Annotated[
        Literal["auto", "strict", "patient"],
        Doc(ADMISSION, "auto is patient, but strict while more comes than the queues can hold."),
    ] = "auto"
    max_queued: Annotated[
        int, Field(ge=0, lt=2**31), Doc(ADMISSION, "Requests that may wait for a worker's places.")
    ] = 512
    max_wait: Annotated[
        Seconds, Doc(ADMISSION, "Seconds of predicted waiting past which a request is refused.")
    ] = 60.0
    max_slowdown: Annotated[
        float,
        Field(gt=1, le=1e6),
        Doc(ADMISSION, "When strict, the latency allowed, as a multiple of an idle cluster's."),
    ] = 5.0

    @property
    def sorts_queues(self) -> bool:
        order = self.queue_order
        return order == "shortest" or (order == "auto" and self.mode == "latency")


class KvEventsConfig(_Table):
    enable_kv_cache_events: bool = True
    # These are as vLLM was given them.
    publisher: Literal["zmq"] = "zmq"
    endpoint: Text | None = None
    replay_endpoint: Text | None = None
    topic: str = ""
    buffer_steps: Count = 10_000
    hwm: Count = 100_000
    max_queue_size: Count = 100_000


class Settings(_Table):
    config: Annotated[UserPath | None, Doc(FILE, "A TOML file of settings. Not a key in it.")] = (
        None
    )

    model: Annotated[
        Text | None,
        Doc(MODEL, "A hub id, a folder, a GGUF file, or repo:quant.", aliases=("--model-path",)),
    ] = None
    revision: Annotated[
        Text | None, Doc(MODEL, "A branch, tag or commit of the model on the hub. Unset: main.")
    ] = None
    tokenizer: Annotated[
        Text | None, Doc(MODEL, "A hub id or a folder whose tokenizer replaces the model's own.")
    ] = None
    served_model_name: Annotated[
        Names,
        Doc(MODEL, "A name for the model; repeatable. Unset: the id or path, and its last part."),
    ] = ()
    chat_template: Annotated[
        Text | None, Doc(MODEL, "A Jinja file, or its text, in place of the model's own.")
    ] = None

    prefill: Annotated[int, Field(ge=0, le=256), Doc(CLUSTER, "Prefill workers to start.")] = 1
    decode: Annotated[int, Field(ge=1, le=256), Doc(CLUSTER, "Decode workers to start.")] = 1
    embedding_model: Annotated[
        Names, Doc(CLUSTER, "An embedding model or a reranker to serve as well; repeatable.")
    ] = ()

    http_port: Annotated[
        Port, Doc(HTTP, "The API's port; 0 takes a free one.", aliases=("--port",))
    ] = 8000
    admin_networks: Annotated[
        Networks,
        Doc(HTTP, "Ranges such as 10.0.0.0/8, between commas, that /admin trusts like loopback."),
    ] = ()
    trace_url: Annotated[
        TraceLink,
        Doc(HTTP, "The console's link to a trace, as in http://localhost:16686/trace/{trace_id}."),
    ] = None
    router_endpoint: Annotated[
        Text | None, Doc(HTTP, "host:port of a `baton router`. Unset: the frontend plans alone.")
    ] = None
    record_trace: Annotated[
        UserPath | None, Doc(HTTP, "A file to append traffic to, without text, for `baton replay`.")
    ] = None

    max_connections: Annotated[
        Count,
        Doc(HTTP, "Requests answered at once. One more gets a 429. Idle connections do not count."),
    ] = 4096
    client_timeout: Annotated[
        Timeout,
        Doc(HTTP, "Seconds that a client may take to send a request, or leave a reply unread."),
    ] = 30.0

    max_attempts: Annotated[
        Count, Doc(HTTP, "A request fails once this many workers have been lost under it.")
    ] = 4
    failover_timeout: Annotated[
        Seconds, Doc(HTTP, "Seconds for which a request that lost its worker waits for another.")
    ] = 30.0
    drain_timeout: Annotated[
        Seconds, Doc(DRAIN, "Seconds from SIGTERM or `baton drain` until it stops in any case.")
    ] = 30.0

    api_key: Annotated[
        Keys,
        Doc(API_KEY, "The bearer token for the API; several go between commas.", is_secret=True),
    ] = ()
    allowed_origins: Annotated[
        Origins,
        Doc(ACCESS, "Web origins whose pages may call the API, between commas, or *. Unset: none."),
    ] = ()
    allowed_hosts: Annotated[
        HostNames,
        Doc(ACCESS, "Public DNS names of this frontend, between commas, as in *.example.com."),
    ] = ()
    ssl_certfile: Annotated[
        UserPath | None, Doc(ACCESS, "A PEM certificate and its chain. It turns on HTTPS.")
    ] = None
    ssl_keyfile: Annotated[
        UserPath | None, Doc(ACCESS, "Its private key, if that is not in the same file.")
    ] = None

    admin_key: Annotated[
        Text | None,
        Doc(
            ADMIN,
            "The bearer token for /admin, which without one is for local clients.",
            is_secret=True,
        ),
    ] = None
    url: Annotated[Text, Doc(CLIENT, "The frontend to ask.")] = "http://127.0.0.1:8000"

    ttft_ms: Annotated[
        Positive | None, Doc(SIZING, "The target for first tokens. Unset: five times an idle one.")
    ] = None
    itl_ms: Annotated[Positive | None, Doc(SIZING, "Likewise, for a reply's mean gap.")] = None
    min_prefill: Annotated[int, Field(ge=0, le=4096), Doc(SIZING, "Prefill workers to keep.")] = 1
    min_decode: Annotated[int, Field(ge=1, le=4096), Doc(SIZING, "Decode workers to keep.")] = 1
    autoscale_window: Annotated[
        float,
        Field(ge=0.5, le=3600),
        Doc(SIZING, "Seconds of traffic that a decision weighs, and between switches of roles."),
    ] = 10.0
    autoscale_model: Annotated[
        Text | None, Doc(AUTOSCALER, "The one model to size, by its listed name. Unset: each.")
    ] = None
    pool_label: Annotated[
        Text | None, Doc(AUTOSCALER, "A `pool` label for its metrics, for a scaler to select by.")
    ] = None
    dry_run: Annotated[bool, Doc(AUTOSCALER, "Only log what it would do.")] = False
    metrics_port: Annotated[Port, Doc(AUTOSCALER, "For its /metrics; 0 takes a free one.")] = 8001

    router: RouterSettings = Field(default_factory=RouterSettings)
    kv_events_config: Annotated[
        KvEventsConfig,
        FROM_JSON,
        Doc(EVENTS, "JSON. With events off, routers guess caches from their own decisions."),
    ] = KvEventsConfig()

    engine: Annotated[
        Literal["builtin", "mock", "vllm", "llamacpp"],
        Doc(ENGINE, "The mock needs no weights and writes nonsense. The last two are servers."),
    ] = "builtin"
    device: Annotated[
        Device, Doc(ENGINE, "auto, cpu, cuda (also for AMD), or cuda:N for the first card to take.")
    ] = "auto"
    kernels: Annotated[
        Literal["auto", "native", "triton", "torch"],
        Doc(ENGINE, "auto is triton on a GPU; else native, or torch where those are missing."),
    ] = "auto"
    instruction_set: Annotated[
        Literal["auto", "avx512vnni", "avx512", "avx2", "neon", "portable"],
        Doc(ENGINE, "Of the native kernels. auto is the widest that the processor has."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Doc(
            ENGINE,
            "Of KV and unquantized weights; float32 also expands the others. "
            "auto keeps weights as saved, with float16 KV.",
        ),
    ] = "auto"
    quantization: Annotated[
        Literal["none", "int8"],
        Doc(ENGINE, "int8 halves the weights as they load, and is faster. Not with torch kernels."),
    ] = "none"
    threads: Annotated[
        Annotated[int, Field(ge=1, le=1024)] | None,
        Doc(SIZE, "Per worker. Unset: the cores that the host's other workers are not using."),
    ] = None
    max_model_len: Annotated[
        Count | None,
        Doc(SIZE, "Prompt plus output. Unset: the model's limit, or the pool if that is less."),
    ] = None
    max_num_seqs: Annotated[Count, Doc(ENGINE, "Requests that a worker runs at once.")] = 64
    max_num_batched_tokens: Annotated[
        Count | None,
        Doc(
            ENGINE, "Tokens in one step. Fewer keep streams smoother. Unset: 256, or 2,048 on GPUs."
        ),
    ] = None
    block_size: Annotated[
        int, Field(ge=16, le=4096, multiple_of=16), Doc(ENGINE, "Tokens in a KV block.")
    ] = 16
    kv_cache_tokens: Annotated[
        Count | None,
        Doc(
            ENGINE,
            "Each worker's pool. Unset: all that a GPU has left. On a CPU, four contexts "
            "and at least 32,768, within an eighth of the host's memory and what other workers "
            "leave. It grows to hold --max-model-len.",
        ),
    ] = None
    cpu_memory_utilization: Annotated[
        Share,
        Doc(ENGINE, "The most memory for weights and pool, shared out under `baton serve`."),
    ] = 0.7
    gpu_memory_utilization: Annotated[
        Share,
        Doc(ENGINE, "The share of each card that a worker may take. The pool gets what is left."),
    ] = 0.9
    enforce_eager: Annotated[bool, Doc(ENGINE, "Capture no CUDA graphs.")] = False
    mock_speedup: Annotated[
        float, Field(gt=0), Doc(ENGINE, "Divides the time that the mock's steps take.")
    ] = 1.0

    kv_transport: Annotated[
        Literal["auto", "ucx", "tcp"],
        Doc(
            TRANSFER,
            "How blocks move. auto is UCX over shared memory or RDMA, else authenticated TCP. "
            "ucx also allows UCX's own TCP, which authenticates nobody.",
        ),
    ] = "auto"
    prefill_queue_timeout: Annotated[
        float,
        Field(gt=0),
        Doc(TRANSFER, "Seconds in a prefill worker's queue before the decode worker takes over."),
    ] = 30.0

    engine_url: Annotated[ServerUrl, Doc(ADOPTED, "The server to adopt.")] = None
    engine_command: Annotated[
        Text | None, Doc(ADOPTED, "In its place, a command to start and supervise, with no port.")
    ] = None
    engine_api_key: Annotated[
        Text | None, Doc(ADOPTED, "The server's own --api-key.", is_secret=True)
    ] = None
    engine_timeout: Annotated[
        Seconds,
        Doc(ADOPTED, "Seconds at start for --engine-url to answer, if only to say it loads."),
    ] = 5.0

    tensor_parallel_size: Annotated[Count, Doc(SPLIT, "Ranks that share each layer.")] = 1
    pipeline_parallel_size: Annotated[Count, Doc(SPLIT, "Stages that share the layers.")] = 1
    kv_cache_distributed_size: Annotated[
        Count | None,
        Doc(
            SPLIT,
            "Ranks that share a layer's KV. Unset: the tensor size, of which it is a multiple.",
        ),
    ] = None
    rank_timeout: Annotated[
        Timeout, Doc(SPLIT, "Seconds that ranks wait for each other to come.")
    ] = 120.0
    nnodes: Annotated[Count, Doc(NODES, "Hosts that share this worker's ranks evenly.")] = 1
    node_rank: Annotated[
        int, Field(ge=0), Doc(NODES, "Which of them this is. The first, 0, does the serving.")
    ] = 0
    master_addr: Annotated[Text | None, Doc(NODES, "The address of the first.")] = None
    master_port: Annotated[
        int, Field(ge=1, le=65535), Doc(NODES, "The port where the others dial it.")
    ] = 29501

    host_cache_size: Annotated[
        ByteSize, Field(ge=0), Doc(TIERS, "Host memory below each pool, such as 8GB; 0 is none.")
    ] = ByteSize(0)
    disk_cache_dir: Annotated[
        UserPath | None, Doc(TIERS, "A folder for blocks, kept over restarts. Unset: none.")
    ] = None
    disk_cache_size: Annotated[
        ByteSize, Field(ge=0), Doc(TIERS, "The most that each worker keeps there, such as 50GB.")
    ] = ByteSize(10**10)

    rpc_port: Annotated[Port, Doc(RPC, "The gRPC port; 0 takes a free one.")] = 0
    advertise_host: Annotated[
        Text | None,
        Doc(WORKER, "Where others reach this worker. Unset: --host, or the host name for 0.0.0.0."),
    ] = None

    host: Annotated[Text, Doc(PROCESS, "The address to listen on.")] = "127.0.0.1"
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], Doc(PROCESS, "The least that is logged.")
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], Doc(PROCESS, "Either is one line for each record.")
    ] = "text"

    cluster_secret: Annotated[
        Text | None,
        Doc(
            TRUST,
            "For mutual TLS, the same on every service. Unset: one is made for this user, "
            "and serves on loopback only.",
            is_secret=True,
        ),
    ] = None
    cluster_ca_file: Annotated[
        UserPath | None, Doc(TRUST, "For mutual TLS with your own certificates: their CA.")
    ] = None
    cluster_cert_file: Annotated[UserPath | None, Doc(TRUST, "This service's certificate.")] = None
    cluster_key_file: Annotated[UserPath | None, Doc(TRUST, "Its private key.")] = None
    cluster_trust: Annotated[
        Literal["auto", "insecure"],
        Doc(TRUST, "insecure lets services talk with no secret and no TLS, off loopback too."),
    ] = "auto"

    discovery_backend: Annotated[
        Literal["auto", "file", "etcd"],
        Doc(DISCOVERY, "How workers are found. auto is etcd if it has endpoints, else file."),
    ] = "auto"
    discovery_dir: Annotated[
        UserPath | None,
        Doc(
            DISCOVERY,
            "The folder where workers register. Unset: ~/.local/state/baton/discovery, "
            "or a private one under `baton serve`.",
        ),
    ] = None
    etcd_endpoints: Annotated[
        CommaList, Doc(DISCOVERY, "host:port or a URL; several go between commas.")
    ] = ()
    etcd_username: Annotated[Text | None, Doc(DISCOVERY, "For etcd's authentication.")] = None
    etcd_password: Annotated[Text | None, Doc(DISCOVERY, "Its password.", is_secret=True)] = None
    etcd_ca_file: Annotated[UserPath | None, Doc(DISCOVERY, "The CA of etcd's certificate.")] = None
    etcd_cert_file: Annotated[UserPath | None, Doc(DISCOVERY, "Our own, for mutual TLS.")] = None
    etcd_key_file: Annotated[UserPath | None, Doc(DISCOVERY, "Its private key.")] = None
    nats_server: Annotated[
        CommaList,
        Doc(DISCOVERY, "URLs, between commas. Unset: routers ask each worker.", is_secret=True),
    ] = ()

    # The keys of the policy that flags and variables set, and so that the file cannot change.
    pinned_policy: frozenset[str] = frozenset()

    @property
    def adopts_engine(self) -> bool:
        return self.engine in ("vllm", "llamacpp")

    @property
    def uses_etcd(self) -> bool:
        backend = self.discovery_backend
        return backend == "etcd" or (backend == "auto" and bool(self.etcd_endpoints))

    @property
    def discovery_folder(self) -> Path:
        try:
            return self.discovery_dir or (state_folder() / "discovery").expanduser()
        except RuntimeError:  # No HOME, and no entry in /etc/passwd.
            raise SettingsError(
                "this user has no home folder to keep discovery in; "
                "give a --discovery-dir that this user can write"
            ) from None
