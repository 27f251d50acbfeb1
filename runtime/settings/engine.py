"""Settings of the engine that runs the model: the built-in one, or an external server."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from baton.runtime.settings.section import SECRET, Section
from baton.runtime.settings.speculation import SpeculativeConfig
from baton.runtime.settings.values import (
    NOT_FP8,
    OR_AUTO,
    Count,
    Device,
    Fraction,
    JsonObject,
    Seconds,
    ServerUrl,
    Text,
    Timeout,
    Tokens,
    UserPath,
    also,
)

DEFAULT_MAX_NUM_SEQS = 64  # Except on a large GPU.

StoredQuantization = Literal[
    "awq", "gptq", "bitsandbytes", "compressed-tensors", "fp8", "mxfp4", "gguf"
]
# Baton finds the format from the files.
_READERS_OF_VLLM = (
    *("hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "pt", "gguf"),
    *("mistral", "bitsandbytes"),
)


class EngineSection(Section):
    title = "Engine"

    engine: Literal["builtin", "mock", "vllm", "llamacpp"] = "builtin"
    """What runs the model. mock needs no weights and generates nonsense. vllm and llamacpp are
    external servers."""
    model_impl: Literal["auto", "baton", "transformers"] = "auto"
    """Whose code runs the model in the built-in engine. auto picks Baton's if it implements the
    model, and otherwise that of transformers, which is slower."""
    device: Device = "auto"
    """auto, cpu, cuda (also for AMD GPUs), or cuda:N to use the GPUs from number N on."""
    kernels: Literal["auto", "native", "triton", "torch"] = "auto"
    """auto picks triton on a GPU and native on a CPU, or torch if those are not available."""
    instruction_set: Literal["auto", "avx512vnni", "avx512", "avx2", "neon", "portable"] = "auto"
    """The instruction set of the native kernels. auto picks the widest that the CPU supports."""
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], also(half="float16", float="float32")
    ] = "auto"
    """The type of unquantized weights. float32 also dequantizes quantized weights, and rounds no
    inputs. auto keeps the weights as they were saved."""
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32", "int8"], NOT_FP8
    ] = "auto"
    """The type of the KV cache. auto is --dtype, or float16 if that is auto too. With float16, a
    request fails if its keys or values exceed 65,504. int8 takes about half the memory."""
    quantization: Annotated[
        Literal["none", "int8", StoredQuantization],
        also(
            awq_marlin="awq",
            auto_awq="awq",
            gptq_marlin="gptq",
            auto_gptq="gptq",
            gpt_oss_mxfp4="mxfp4",
            moe_wna16="none",  # A kernel of vLLM's, for AWQ and GPTQ weights alike.
            none="none",
        ),
    ] = "none"
    """int8 quantizes the weights as they load, which halves their size and runs faster. The torch
    kernels do not support it. The other values only check that the weights were saved so."""
    hf_overrides: JsonObject | None = None
    """JSON that replaces keys of the model's config.json, such as its RoPE scaling."""
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    """How tokens are guessed ahead, as JSON. By default they come from the request's own text.
    {"model": DRAFT} adds a small model with the same tokenizer, {"method": "mtp"} adds the model's
    prediction head, and {"method": "none"} turns guessing off. num_speculative_tokens caps the
    guesses for a request in one step."""
    max_num_seqs: Count | None = None
    """The most requests that a worker runs at once. Default: 256 on a GPU of 70 GB or more, 128
    from 35 GB, and otherwise 64."""
    max_num_batched_tokens: Tokens | None = None
    """The most tokens in one engine step. A lower limit makes streams smoother. Default: 256 on a
    CPU, 8,192 on a GPU of 70 GB or more, 4,096 from 35 GB, and otherwise 2,048."""
    block_size: Annotated[int, Field(ge=16, le=4096, multiple_of=16)] = 16
    """The number of tokens in a KV block."""
    kv_cache_tokens: Tokens | None = None
    """The size of each worker's KV cache, in tokens. On a GPU the default is all the memory that
    is left. On a CPU it is four full contexts and at least 32,768 tokens, limited to an eighth of
    the host's memory and to half of what other workers leave free. It exceeds those limits only to
    hold 8,192 tokens, or --max-model-len. For a recurrent model, the cache is up to twice the
    size given, to hold states too, and has room for at least three."""
    cpu_memory_utilization: Fraction = 0.7
    """The fraction of host memory that weights and KV cache may use. `baton serve` divides it
    among its workers."""
    gpu_memory_utilization: Fraction = 0.9
    """The fraction of each GPU's memory that a worker may use. The KV cache gets what the model
    leaves of it."""
    enforce_eager: bool = False
    """Do not capture CUDA graphs."""
    mock_speedup: Annotated[float, Field(gt=0)] = 1.0
    """Makes the mock engine's steps this many times faster."""

    @property
    def uses_external_engine(self) -> bool:
        return self.engine in ("vllm", "llamacpp")


class ComputeSection(Section):
    """The engine's settings that embed workers have too."""

    title = "Threads, context and shared weights"

    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The number of compute threads in each worker. Default: one for each core that the host's
    other workers are not using."""
    max_model_len: Annotated[Tokens | None, OR_AUTO] = None
    """The most tokens in a request, prompt plus output. 32k is 32,000, and 32K is 32,768. Default,
    or with auto: the model's limit, or the size of the KV cache if that is smaller."""
    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Whether the model generates, or embeds or reranks (pooling). auto goes by its files."""
    load_format: Annotated[
        Literal["auto", "dummy"], also(**dict.fromkeys(_READERS_OF_VLLM, "auto"))
    ] = "auto"
    """dummy makes up random weights, to measure speed with only a config.json and a tokenizer."""
    weight_cache_dir: UserPath | None = None
    """A folder on a local disk for the packed weights that a host's CPU workers share. Default:
    baton/weights in $XDG_CACHE_HOME or ~/.cache."""
    weight_cache_size: Annotated[ByteSize, Field(ge=0)] = ByteSize(32 * 10**9)
    """The most that --weight-cache-dir holds. The least recently used weights are deleted first.
    With 0, each worker packs its own copy in memory."""


class ExternalEngineSection(Section):
    title = "vLLM and llama.cpp"

    engine_url: ServerUrl | None = None
    """The URL of a running vLLM or llama.cpp server to use as the engine."""
    engine_command: Text | None = None
    """In place of --engine-url, a command that starts the server, which Baton then supervises. It
    is split into words, and no shell runs it. `{model}` stands for the model or its GGUF file, and
    `{worker}` for the worker's number under `baton serve` (0 elsewhere). Baton chooses the address,
    so leave out --host, --port and --uds."""
    engine_api_key: Annotated[Text | None, SECRET] = None
    """The --api-key that the server was started with."""
    engine_timeout: Seconds = 5.0
    """Seconds to wait at startup for --engine-url to answer. Once the server answers that it is
    loading, the worker waits without a limit."""


class ParallelSection(Section):
    title = "Several ranks"

    tensor_parallel_size: Count = 1
    """The number of ranks that each layer is split across. It must divide the model's attention
    and linear key heads, and either divide its KV heads or be a multiple of them."""
    pipeline_parallel_size: Count = 1
    """The number of pipeline stages that the layers are divided into."""
    kv_cache_distributed_size: Count | None = None
    """The number of ranks that each layer's KV cache is split across. It must be a multiple of
    --tensor-parallel-size, which is also the default, and the only size for a recurrent model."""
    rank_timeout: Timeout = 120.0
    """Seconds that the ranks wait for each other at startup."""


class MultiNodeSection(Section):
    title = "Several hosts"

    nnodes: Count = 1
    """The number of hosts that this worker's ranks are divided among, evenly."""
    node_rank: Annotated[int, Field(ge=0)] = 0
    """This host's number, counting from 0. Host 0 serves the requests."""
    master_addr: Text | None = None
    """The address of host 0."""
    master_port: Annotated[int, Field(ge=1, le=65535)] = 29501
    """The port on host 0 that the other hosts connect to."""
