"""What Baton does with each flag of vLLM 0.36 and Dynamo 1.6 that is not one of its own settings.

Flags that those have since dropped are here too, since model cards still show them. A flag is
ignored only if no reply and no protection depends on it. `rules.py` explains the notation.
"""

from functools import partial

from baton.launch import conversions as convert
from baton.launch.conversions import to, to_command, to_hf_override, to_speculative
from baton.launch.rules import FlagIndex, Rule

_accepted, _ignored = partial(Rule, "accepted"), partial(Rule, "ignored")
_mapped, _refused = partial(Rule, "mapped"), partial(Rule, "refused")

SHORT_FLAGS = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "ep": "enable-expert-parallel",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpr": "data-parallel-start-rank",
    "dpa": "data-parallel-address",
    "dpp": "data-parallel-rpc-port",
    "dpb": "data-parallel-backend",
    "dph": "data-parallel-hybrid-lb",
    "dpe": "data-parallel-external-lb",
    "dpm": "data-parallel-multi-port-external-lb",
    "q": "quantization",
    "n": "nnodes",
    "r": "node-rank",
    "sc": "speculative-config",
    "cc": "compilation-config",
    "ac": "attention-config",
    "dc": "diffusion-config",
    "asc": "api-server-count",
    "O": "optimization-level",
    "i": "interactive",
    "v": "verbose",
    "vv": "verbose",
}

# Baton's own flags that a vLLM server takes in its place, and those that both need.
SERVER_FLAGS = frozenset(
    """tensor-parallel-size pipeline-parallel-size dtype kv-cache-dtype quantization hf-overrides
    gpu-memory-utilization enforce-eager max-num-batched-tokens speculative-config model-impl
    load-format
    """.split()  # noqa: SIM905
)
SHARED_FLAGS = frozenset(
    (
        "max-num-seqs",
        "max-model-len",
        "block-size",
        "revision",
        "tokenizer",
        "enable-prefix-caching",
    )
)

VLLM = (
    _accepted(
        "Formats of tool calls and reasoning come from the chat template",
        """enable-auto-tool-choice tool-call-parser= reasoning-parser= enable-reasoning
        chat-template-content-format= exclude-tools-when-tool-choice-none""",
    ),
    _accepted(
        "Baton does this anyway",
        """enable-prompt-tokens-details enable-request-id-headers enable-offline-docs
        disable-log-requests disable-log-stats disable-uvicorn-access-log""",
    ),
    _accepted(
        "A model that needs its own code is still refused",
        "trust-remote-code code-revision=",
        is_for_server=True,
    ),
    _accepted(
        "Baton chunks prompts and honours `priority` anyway",
        "enable-chunked-prefill scheduling-policy=",
        is_for_server=True,
    ),
    _mapped("`--tensor-parallel-size`", "tensor-parallel=", to("tensor_parallel_size"), True),
    _mapped("`--pipeline-parallel-size`", "pipeline-parallel=", to("pipeline_parallel_size"), True),
    _mapped("`--decode N --prefill 0`", "data-parallel-size=", convert.data_parallel, True),
    _mapped("`--runner pooling`, for `embed` and `score`", "task= convert=", convert.task),
    _mapped(
        "`--gpu-memory-utilization`",
        "device-memory-utilization=",
        to("gpu_memory_utilization"),
        True,
    ),
    _mapped("`--kv-cache-tokens`", "num-gpu-blocks-override=", convert.num_blocks, True),
    _mapped("`--host-cache-size`", "kv-offloading-size=", convert.offloading_size, True),
    _mapped("`--drain-timeout`", "shutdown-timeout=", to("drain_timeout")),
    _mapped("`--speculative-config`", "spec-method=", to_speculative("method"), True),
    _mapped(
        "`--speculative-config`", "spec-model= speculative-model=", to_speculative("model"), True
    ),
    _mapped(
        "`--speculative-config`",
        "spec-tokens= num-speculative-tokens=",
        to_speculative("num_speculative_tokens"),
        True,
    ),
    _mapped("`--hf-overrides`", "rope-scaling=", to_hf_override("rope_scaling"), True),
    _mapped("`--hf-overrides`", "rope-theta=", to_hf_override("rope_theta"), True),
    _mapped("`HF_HUB_CACHE`", "download-dir=", convert.download_dir),
    _mapped("`HF_TOKEN`", "hf-token=?", convert.hf_token),
    _mapped("`OTEL_EXPORTER_OTLP_TRACES_ENDPOINT`", "otlp-traces-endpoint=", convert.otlp_endpoint),
    _mapped("It must equal `--revision`", "tokenizer-revision=", convert.tokenizer_revision),
    _mapped("Only `NixlConnector`", "kv-transfer-config=", convert.kv_transfer, True),
    _mapped(
        "Only `backend` and `reasoning_parser`",
        "structured-outputs-config=",
        convert.structured_outputs,
    ),
    _mapped("Only for a worker with `--node-rank`", "headless", convert.headless),
    _ignored(
        "They tune vLLM's kernels, scheduler, memory or loading",
        """
        attention-backend= attention-config= compilation-config= optimization-level=
        performance-mode= kernel-config= ir-op-priority= moe-backend= linear-backend= monokernel
        sparse-indexer-topk-backend= enable-flashinfer-autotune gdn-prefill-backend=
        kda-prefill-backend= kda-decode-backend= cudagraph-capture-sizes=... cuda-graph-sizes=...
        max-cudagraph-capture-size= max-seq-len-to-capture= disable-cascade-attn use-fp64-gumbel
        guided-decoding-backend= ngram-prompt-lookup-min= ngram-prompt-lookup-max=

        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-philox-rounds=
        mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode=
        enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint use-replayssm
        replayssm-buffer-len= mamba-config=

        enable-expert-parallel enable-ep-weight-filter enable-eplb eplb-config= enable-hc-sp
        expert-placement-strategy= all2all-backend= all2all-timeout-seconds= enable-dbo ubatch-size=
        dbo-decode-token-threshold= dbo-prefill-token-threshold= dbo-schedule= dp-sync-interval=
        dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        disable-custom-all-reduce disable-nccl-for-dp-synchronization enable-batch-sharded-sampling
        distributed-executor-backend= distributed-timeout-seconds= cpu-distributed-timeout-seconds=
        numa-bind numa-bind-nodes=... numa-bind-cpus=... enable-fault-tolerance
        fault-tolerance-config= watchdog-config=

        max-num-scheduled-tokens= max-num-active-seqs= max-num-inflight-kv-loads= watermark=
        max-async-kv-loads-per-step= long-prefill-token-threshold= max-num-partial-prefills=
        long-prefill-token-threshold-adaptive pp-microbatch-min-tokens= scheduler-reserve-full-isl
        prefill-schedule-interval= enable-prefill-hold prefill-hold-ttft-weight= stream-interval=
        prefill-hold-max-wait= cache-aware-admission-window= cache-aware-admission-threshold=
        async-scheduling async-scheduling-depth= num-scheduler-steps=
        multi-step-stream-outputs max-long-partial-prefills= preemption-mode= num-lookahead-slots=
        scheduler-delay-factor= disable-async-output-proc worker-use-ray engine-use-ray

        swap-space= enable-extensible-kv-cache prefix-cache-retention-interval= prefix-match-unit=
        kv-sharing-fast-prefill swa-bounded-replay disable-hybrid-kv-cache-manager
        use-v2-block-manager enable-cumem-allocator prefix-caching-hash-algo=

        safetensors-load-strategy= safetensors-prefetch-num-threads= use-tqdm-on-load
        safetensors-prefetch-block-size= shuffle-safetensors-files release-weight-page-cache
        max-parallel-loading-workers= pt-load-map-location= model-loader-extra-config=
        ignore-patterns=... allow-deprecated-quantization
        """,
        is_for_server=True,
    ),
    _ignored(
        "Baton takes only text",
        """
        language-model-only limit-mm-per-prompt= allowed-local-media-path= allowed-media-domains=...
        media-io-kwargs= mm-processor-kwargs= mm-processor-cache-gb= mm-processor-cache-type=
        mm-processor-device= mm-hasher-algorithm= mm-shm-cache-max-object-size-mb= mm-tensor-ipc=
        mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend= mm-ipc-gpu-memory-gb=
        mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path=
        mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap skip-mm-profiling
        mm-device-do-normalize interleave-mm-strings video-pruning-rate= video-pruning-method=
        disable-chunked-mm-input disable-mm-preprocessor-cache encoder-cache-size=
        enable-shm-tensor-arena trust-request-mm-kwargs enable-mm-processor-stats
        """,
        is_for_server=True,
    ),
    _ignored(
        "Baton has its own server, logs and metrics",
        """
        api-server-count= renderer-num-workers= disable-frontend-multiprocessing uvicorn-log-level=
        enable-flash-late-interaction endpoint-plugin-stop-timeout= fail-on-environ-validation
        enable-log-requests enable-log-outputs enable-log-deltas max-log-len= log-error-stack
        disable-access-log-for-endpoints= aggregate-engine-logging enable-logging-iteration-details
        logging-config= collect-detailed-traces=... show-hidden-metrics-for-version=
        kv-cache-metrics kv-cache-metrics-sample= custom-histogram-buckets= cudagraph-metrics
        enable-mfu-metrics enable-server-load-tracking enable-layerwise-nvtx-tracing
        jit-monitor-mode= jit-monitor-verbose ray-workers-use-nsight profiler-config=
        """,
    ),
    _refused(
        "Baton reads the model's Hugging Face or GGUF files as they are",
        """
        tokenizer-mode=auto|hf|slow|mistral config-format=auto|hf|mistral hf-config-path=
        quantization-config= disable-sliding-window calculate-kv-scales model-weights=
        kv-cache-dtype-skip-layers=...
        """,
        is_for_server=True,
    ),
    _refused("Give `--kv-cache-tokens`", "kv-cache-memory-bytes= kv-cache-memory=", None, True),
    _refused(
        "Give `--kv-cache-distributed-size`",
        "decode-context-parallel-size=1 prefill-context-parallel-size=1",
        is_for_server=True,
    ),
    _refused(
        "Weights are not offloaded; split or quantize the model",
        "cpu-offload-gb=0|0.0 offload-group-size=0 cpu-offload-params=... offload-*",
        is_for_server=True,
    ),
    _refused(
        "Give `--host-cache-size` or `--disk-cache-dir`", "kv-offloading-backend=native", None, True
    ),
    _refused("Set `CUDA_VISIBLE_DEVICES`", "device-ids=", is_for_server=True),
    _refused(
        "Start one `baton decode-worker` for each replica",
        "data-parallel-* dp-supervisor-* headless-* enable-elastic-ep elastic-ep-*",
    ),
    _refused(
        "Baton has no such feature; keep vLLM, with `--engine vllm`",
        """
        logits-processors=... worker-cls=auto worker-extension-cls= scheduler-cls=
        additional-config= model-class-overrides= masked-token-ids=... watermark-config=
        engram-config= model-share-config=
        """,
        is_for_server=True,
    ),
    _refused("Merge the adapter into the model's weights", "*lora*"),
    _refused("Give `--max-queued` or `--max-wait`", "max-num-queued-*"),
    _refused(
        "Do this in a proxy in front of Baton",
        """
        uds= root-path= middleware= allow-credentials allowed-methods=["*"] allowed-headers=["*"]
        ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh disable-fastapi-docs h11-*
        sse-keep-alive-interval=0 max-tokenize-tokens=
        """,
    ),
    _refused(
        "Baton's API has no such feature; leave it out",
        """
        max-logprobs=20 logprobs-mode=raw_logprobs response-role=assistant tool-strict-level=auto
        tool-parser-plugin= tool-server= reasoning-parser-plugin= reasoning-config=
        reasoning-effort-map= anthropic-disabled-thinking-effort=auto cohere-* chat-template-config=
        trust-request-chat-template return-tokens-as-token-ids return-sampling-mask tokens-only
        skip-tokenizer-init enable-prompt-embeds enable-prompt-token-ids enable-force-include-usage
        enable-per-request-metrics per-request-spec-decode-metrics=none enable-trace-replay
        enable-tokenizer-info-endpoint enable-return-routed-experts aux-output-config=
        enable-scale-out fingerprint-* grpc grpc-port= pooler-config= override-pooler-config=
        io-processor-plugin= diffusion-config= enable-mm-embeds mm-encoder-only
        mm-tensor-refs-config= ec-* enable-sleep-mode sleep-* enable-nccl-comm-suspend
        checkpoint-prepare-on-startup weight-transfer-config=
        """,
    ),
)

DYNAMO = (
    _accepted(
        "Baton does this anyway",
        """dyn-tool-call-parser= dyn-reasoning-parser= dyn-chat-processor= use-vllm-tokenizer
        enable-anthropic-api router-conditional-disagg enforce-disagg""",
    ),
    _mapped("The kind of worker", "disaggregation-mode=", convert.disaggregation_mode),
    _mapped("The kind of worker", "is-prefill-worker", to_command("prefill-worker")),
    _mapped("The kind of worker", "is-decode-worker", to_command("decode-worker")),
    _mapped("The kind of worker", "embedding-worker", to_command("embed-worker")),
    _mapped("`--host`", "http-host=", to("host")),
    _mapped("`--ssl-certfile`", "tls-cert-path=", to("ssl_certfile")),
    _mapped("`--ssl-keyfile`", "tls-key-path=", to("ssl_keyfile")),
    _mapped("`--served-model-name`", "model-name=", to("served_model_name")),
    _mapped("`--max-model-len`", "context-length=", to("max_model_len")),
    _mapped("`--chat-template`", "custom-jinja-template=", to("chat_template")),
    _mapped("`--discovery-backend`", "store-kv=", to("discovery_backend")),
    _mapped("`--max-attempts N+1`, on the frontend", "migration-limit=", convert.migration_limit),
    _mapped(
        "`--default-chat-template-kwargs`", "dyn-default-thinking-mode=", convert.thinking_mode
    ),
    _mapped("`--kv-events-config`", "router-kv-events kv-events", convert.kv_events),
    _mapped(
        "`--kv-overlap-score-weight`",
        "router-kv-overlap-score-weight=",
        to("router.kv_overlap_score_weight"),
    ),
    _ignored(
        "Baton has its own router, transports and tokenizer",
        """
        router-kv-overlap-score-credit= router-kv-overlap-score-credit-decay= router-temperature=
        router-prefill-load-scale= router-prefill-load-model= router-decode-active-request-weight=
        router-host-cache-hit-weight= router-disk-cache-hit-weight= router-replica-sync load-aware
        router-track-active-blocks router-track-output-blocks router-track-prefill-tokens
        router-assume-kv-reuse track-active-blocks track-output-blocks assume-kv-reuse
        router-ttl-secs= router-predicted-ttl-secs= router-approximate-cache-policy=
        router-queue-threshold= router-queue-policy= router-event-threads= router-reset-states
        router-snapshot-threshold= router-min-initial-workers= router-conditional-disagg-config=
        router-session-affinity-ttl-secs= router-session-affinity-mode= serve-indexer
        use-remote-indexer enable-session-prefix-index shared-cache-multiplier= shared-cache-type=
        kv-cache-block-size= migration-max-seq-len= request-plane= response-plane= event-plane=
        kv-state-endpoint= health-check-payload= tokenizer-fallback dyn-preprocess-workers=
        dyn-debug-perf fpm-trace verbose strip-anthropic-preamble embedding-worker-processes=
        embedding-frontend-tokenization model-express-url= grpc-metrics-port=
        """,
    ),
    _refused("Give `baton run --url`", "interactive"),
    _refused(
        "A frontend serves every worker that it finds; give each group its own discovery",
        "namespace=dynamo namespace-prefix= endpoint=",
    ),
    _refused("To offload KV, give `--host-cache-size`", "connector=nixl|none|null"),
    _refused("Give `--cluster-secret`, or the `--cluster-*-file` flags", "tcp-tls-*"),
    _refused("Give `--nats-server tls://HOST`", "nats-tls-*"),
    _refused("Do this in a proxy in front of Baton", "tls-client-ca-cert-path="),
    _refused(
        "Give `--admission`, `--max-queued` or `--max-wait`",
        "admission-control=none active-* engine-request-limit=",
    ),
    _refused(
        "Baton has no such feature; leave it out",
        """
        reasoning-field-name=reasoning_content endpoint-types=chat,completions metrics-prefix=
        dyn-endpoint-types=chat,completions no-exclude-tools-when-tool-choice-none dump-config-to=
        kserve-grpc-server frontend-route-extension= enable-streaming-* dyn-*structural-tag*
        router-tracking-* router-*policy* ais-* aic-* benchmark-* *-samples enable-rl realtime
        gms-shadow-mode classify-worker enable-multimodal multimodal-* route-to-encoder
        frontend-decoding custom-encoder-class= mm-prompt-template= embedding-transfer-mode=
        output-modalities=text media-output-*
        """,
    ),
)

FLAGS, DYNAMO_FLAGS = FlagIndex((*VLLM, *DYNAMO)), FlagIndex(DYNAMO)
