"""The settings of the three roles. Each field is a flag and a TERCET_ variable of the same name.

A new field reaches its role's command and `tercet serve` with no other edit. None lets the role choose.
"""

import json
from dataclasses import asdict, dataclass
from typing import Self

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, list_setting, same_as, setting, switch
from tercet_common.inputs import media_flags
from tercet_common.parallelism import MAX_DEVICES, Parallelism
from tercet_common.protocol import (
    DEFAULT_MAX_LOGPROBS,
    MAX_BURST_TOKENS,
    MAX_LORA_RANK,
    MAX_SPECULATIVE_TOKENS,
)
from tercet_common.quantization_rules import Rule, scheme_named
from tercet_common.text.content_format import ALLOWED_FORMATS
from tercet_common.text.parser_names import REASONING_PARSERS, TOOL_CALL_PARSERS

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_PLATFORM_DEFAULT = "the platform's"
_parallel_size = types.integer_between(1, MAX_DEVICES)
_ngram_length = types.integer_between(1, 32)  # The n-gram index has an entry for each token and length.


def _parse_draft_devices(text: str) -> str | int | None:
    if text in ("auto", "worker", "cpu"):
        return None if text == "auto" else text
    try:
        return _parallel_size.parse(text)
    except ValueError:
        raise ValueError(f"must be auto, worker, cpu or a number of TPU devices, not {text!r}") from None


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    model: str = setting(REQUIRED, types.text("MODEL"), "another way to give MODEL")
    revision: str | None = setting(None, types.text("REVISION"), "a branch, tag or commit on the hub")
    download_dir: str | None = setting(
        None, types.folder, "where models are kept", default_help="the hub's cache"
    )
    hf_overrides: str | None = setting(None, types.json_object, "fields that replace those of config.json")
    tokenizer: str | None = setting(
        None, types.text("TOKENIZER"), "a name on the hub, or a folder", default_help="the model's"
    )
    tokenizer_revision: str | None = setting(None, types.text("REVISION"), "as --revision, for the tokenizer")


@dataclass(frozen=True, kw_only=True)
class LoraModule:
    """One item of --lora-modules."""

    name: str
    path: str  # A folder, or a name on the hub.
    base_model_name: str | None = None  # What /v1/models gives as its parent.

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.lstrip().startswith("{"):
            name, _, path = text.partition("=")
            if not (name and path):
                raise ValueError(f"must be NAME=PATH, or a JSON object with a name and a path, not {text!r}")
            return cls(name=name, path=path)
        items = types.parse_json(text, dict, "a JSON object").items()
        given = {key: value for key, value in items if value not in (None, False)}
        if unknown := sorted(given.keys() - cls.__annotations__.keys()):
            raise ValueError(f"has {', '.join(map(repr, unknown))}, which this version does not support")
        is_all_text = all(value and isinstance(value, str) for value in given.values())
        if not (is_all_text and {"name", "path"} <= given.keys()):
            raise ValueError(f"must have a name and a path, with text for every value, not {text!r}")
        return cls(**given)

    def __str__(self) -> str:
        """The inverse of `parse`."""
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    source: ModelSource  # For a drafter, the target model.
    host: str = setting("127.0.0.1", types.host, "where to listen")
    probe_port: int | None = setting(None, types.port, "for gRPC health alone, without TLS")
    cell_key: str | None = setting(
        None, types.key, "a secret that all roles of a cell share; prefer the variable", secret=True
    )
    cell_tls_dir: str | None = setting(
        None, types.folder, "holds tls.crt, tls.key and ca.crt, for mutual TLS between roles", role_only=True
    )
    otlp_traces_endpoint: str | None = setting(None, types.text("URL"), "an OpenTelemetry collector")


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(RoleSettings):
    # Listening and stopping
    port: int = setting(8000, types.port, "for HTTP; 0 lets the system choose")
    grpc_port: int = setting(50051, types.port, "for gRPC; 0 lets the system choose")
    grpc_socket: str | None = setting(
        None, types.text("PATH"), "a Unix socket for gRPC too, without TLS", role_only=True
    )
    root_path: str | None = setting(None, types.url_prefix, "HTTP routes answer under this prefix too")
    max_connection_age: float = setting(
        300.0, types.seconds, "a client then reconnects, and so finds new cells; 0 is never"
    )
    shutdown_delay: float = setting(
        0.0, types.seconds, "how long it keeps taking requests after SIGTERM, while a load balancer notices"
    )
    shutdown_timeout: float = setting(30.0, types.seconds, "how long open requests get after SIGTERM")

    # Access
    api_key: tuple[str, ...] = list_setting(
        (),
        types.key,
        "a client needs one of these; prefer the variable, since other users can read a command line",
        secret=True,
        fallback_variable="VLLM_API_KEY",  # Or a deployment that was vLLM's would lose its key unnoticed.
    )
    admin_key: str | None = setting(
        None,
        types.key,
        "lets its holder update the weights and pause the cell; prefer the variable",
        secret=True,
    )
    share_prefixes_across_keys: bool = switch(
        False, "let API keys reuse each other's cached prefixes, which shows what others have sent"
    )
    allowed_origins: tuple[str, ...] = setting(
        (), types.origins, 'web pages that may call the cell, such as ["https://chat.example"] or ["*"]'
    )
    ssl_certfile: str | None = setting(None, types.file, "a PEM chain, for TLS on HTTP and gRPC")
    ssl_keyfile: str | None = setting(None, types.file, "its key", default_help="in the same file")
    ssl_ca_certs: str | None = setting(None, types.file, "a client needs a certificate from one of these")

    # Requests
    served_model_name: tuple[str, ...] = list_setting(
        (), types.name, "names that requests may use; replies give the first", default_help="MODEL"
    )
    chat_template: str | None = setting(
        None, types.text("TEMPLATE"), "a Jinja template, or a file that holds one", default_help="the model's"
    )
    chat_template_content_format: str = setting(
        "auto", types.one_of(*ALLOWED_FORMATS), "a template gets content as a string, or with openai as parts"
    )
    default_chat_template_kwargs: str | None = setting(
        None, types.json_object, "the template's variables, unless a request sets them"
    )
    tool_call_parser: str | None = setting(
        None,
        types.one_of(*TOOL_CALL_PARSERS)._replace(metavar="FORMAT"),
        "how the model writes tool calls",
        default_help="the model's",
    )
    reasoning_parser: str | None = setting(
        None,
        types.one_of(*REASONING_PARSERS)._replace(metavar="FORMAT"),
        "how the model marks its reasoning",
        default_help="the model's",
    )
    generation_config: str = setting(
        "auto",
        types.text("SOURCE"),
        "of sampling defaults: auto for the model, vllm for none, or a folder with a generation_config.json",
    )
    override_generation_config: str | None = setting(
        None, types.json_object, "sampling defaults that replace those; max_new_tokens caps every request"
    )
    seed: int | None = setting(
        None,
        types.integer_between(0, 2**32 - 1),
        "decides the seeds that requests without one are given, in order of arrival",
        default_help="random seeds",
    )
    enable_tokenizer_info_endpoint: bool = switch(
        False, "serve /tokenizer_info, which shows the tokenizer's settings and the chat template"
    )
    enable_per_request_metrics: bool = switch(
        False, "add vLLM's `metrics` to completions and chat replies that have one choice"
    )
    enable_prefix_caching: bool = switch(True, "reuse the KV blocks of a prefix that was seen before")
    enable_log_requests: bool = switch(True, "log each request's times, and none of its text")
    disable_log_requests: bool = switch(False, "the same as --no-enable-log-requests")
    lora_modules: tuple[LoraModule, ...] = list_setting(
        (),
        types.FlagType("NAME=PATH", LoraModule.parse),
        "PEFT adapters that requests may name as their model, in folders or on the hub",
    )
    lora_dir: str | None = setting(
        None, types.folder, "lets clients load adapters from within this folder, and unload any"
    )

    # Images
    limit_mm_per_prompt: int = setting(999, media_flags.image_limit, "the most images in a prompt")
    mm_processor_kwargs: str = setting(
        "{}", media_flags.processor_options, 'options of the image processor, such as {"max_pixels": 1003520}'
    )
    allowed_media_domains: tuple[str, ...] = list_setting(
        (), media_flags.domain, "hosts from which an image's URL may be fetched"
    )

    # Overload. The default memory budget and the rest of the scheduler fit in 2 GiB together.
    max_queued_sequences: int = setting(4096, types.positive, "new requests are refused past this many")
    max_client_memory: int = setting(
        768 * 2**20, types.memory_size, "the budget for request bodies, queued prompts and unread replies"
    )
    max_stored_responses_memory: int = setting(
        128 * 2**20,
        types.memory_size_or_zero,
        "the memory for replies that /v1/responses stores; 0 stores none",
    )
    client_timeout: float = setting(
        60.0, types.timeout, "how long a client may take to start a request, send its body, or read more"
    )

    # Workers and drafters
    worker_addresses: tuple[str, ...] = list_setting(
        REQUIRED, types.address, "required; every address behind a name is a worker", role_only=True
    )
    drafter_addresses: tuple[str, ...] = list_setting(
        (), types.address, "the drafters, as the workers reach them", role_only=True
    )
    min_handover_tokens: int = setting(
        64, types.token_count, "a prompt with fewer uncached tokens is prefilled where it is decoded"
    )
    transfer_timeout: float = setting(10.0, types.timeout, "a KV transfer that takes longer is recomputed")
    heartbeat_timeout: float = setting(5.0, types.timeout, "a worker that is silent this long is lost")
    step_timeout: float = setting(120.0, types.timeout, "a worker whose step takes this long is lost")
    worker_wait_timeout: float = setting(60.0, types.seconds, "how long requests wait with no worker")


@dataclass(frozen=True, kw_only=True)
class ParallelSettings:
    tensor_parallel_size: int = setting(1, _parallel_size, "devices that share each layer", short="-tp")
    pipeline_parallel_size: int = setting(1, _parallel_size, "stages of consecutive layers", short="-pp")
    data_parallel_size: int = setting(
        1, _parallel_size, "copies of the model in one worker, each with a KV pool", short="-dp"
    )
    enable_expert_parallel: bool = switch(
        False, "spread whole experts over the tensor shards and data-parallel ranks", short="-ep"
    )
    nnodes: int = setting(1, _parallel_size, "Ray nodes that share those devices, this host among them")
    master_addr: str | None = setting(None, types.local_ip, "this host's address, as its Ray node has it")
    ray_address: str | None = setting(
        None, types.address, "Ray's head node", default_help="the one that this host has joined"
    )

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            dp_ranks=self.data_parallel_size,
            stages=self.pipeline_parallel_size,
            shards=self.tensor_parallel_size,
            by_expert=self.enable_expert_parallel,
        )


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    enable_lora: bool = switch(
        False, "make room for adapters in each step", default_help="with --lora-modules or --lora-dir"
    )
    max_loras: int = setting(4, types.integer_between(1, 256), "the most adapters in a step")
    max_lora_rank: int = setting(16, types.integer_between(1, MAX_LORA_RANK), "the highest of any adapter")
    max_cpu_loras: int | None = setting(
        None, types.positive, "adapters kept in host memory", default_help="four times --max-loras"
    )
    lora_dtype: str = setting("auto", types.one_of(*_DTYPES), "of adapters; auto follows --dtype")


@dataclass(frozen=True, kw_only=True)
class PoolingSettings:
    runner: str = setting(
        "auto",
        types.one_of("auto", "generate", "pooling"),
        "whether the model generates, or gives vectors or scores",
    )
    convert: str = setting(
        "auto",
        types.one_of("auto", "embed", "classify", none="auto"),
        "use a model for vectors, or for scores",
    )
    pooler_config: str | None = setting(
        None, types.json_object, "pooling_type, use_activation or dimensions, in place of the checkpoint's"
    )


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(PoolingSettings, LoraSettings, ParallelSettings, RoleSettings):
    grpc_port: int = same_as(SchedulerSettings, "grpc_port", default=50061)
    shutdown_timeout: float = same_as(SchedulerSettings, "shutdown_timeout")

    # Hand-over
    role: str = setting(
        "both", types.one_of("prefill", "decode", "both"), "the work that it gets first", role_only=True
    )
    transfer_host: str | None = setting(
        None,
        types.local_ip,
        "where other workers pull its KV blocks",
        default_help="where the scheduler reaches it",
        role_only=True,
    )
    kv_transfer: str = setting(
        "auto",
        types.one_of("auto", "direct"),
        "auto encrypts KV blocks if there is a --cell-tls-dir; direct is JAX's transfer, never encrypted",
        role_only=True,
    )
    kv_staging_tokens: int | None = setting(
        None,
        types.token_count_or_zero,
        "room for KV blocks in transit; with 0 it hands none over, and takes none",
        default_help="eight chunks of a prompt; 0 for the only worker of serve",
    )

    # Capacity
    max_model_len: int | None = setting(
        None,
        types.context_length,
        "the most in a prompt and its output",
        default_help="auto, the model's, up to 1,048,576",
    )
    max_num_seqs: int | None = setting(
        None, types.positive, "the most sequences in a step", default_help=_PLATFORM_DEFAULT
    )
    max_num_batched_tokens: int | None = setting(
        None, types.token_count, "the most tokens in a step", default_help=_PLATFORM_DEFAULT
    )
    max_burst_tokens: int | None = setting(
        None,
        types.integer_between(1, MAX_BURST_TOKENS),
        "the most that a CPU decodes for a stream in one step",
        default_help="up to 8, for a small model",
    )
    kv_cache_tokens: int | None = setting(
        None, types.token_count, "the size of the KV pool", default_help="from the free memory"
    )
    recurrent_states: int | None = setting(
        None,
        types.positive,
        "the size of the pool for recurrent layers: one for each running sequence, and the rest saved",
        default_help="as much memory as the KV pool",
    )
    mamba_block_size: int | None = setting(
        None,
        types.token_count,
        "the tokens between the places where any recurrent state is saved, and so a prefix hit may end",
        default_help="64, or one block if that is more",
    )
    gpu_memory_utilization: float | None = setting(
        None, types.positive_up_to(1, "SHARE"), "how much of its device's memory it may fill, on any platform"
    )

    # The model
    platform: str = setting(
        "auto", types.unset_by("auto", types.name), "cpu, tpu, gpu or a plug-in; auto prefers a TPU or GPU"
    )
    dtype: str = setting(
        "auto", types.one_of(*_DTYPES, half="float16", float="float32"), "of weights and activations"
    )
    kv_cache_dtype: str = setting(
        "auto", types.one_of(*_DTYPES, "fp8", "fp8_e4m3", "fp8_e5m2"), "of the KV pool"
    )
    quantization: str | None = setting(
        None,
        types.unset_by("None", types.name),
        "what 16-bit weights are rounded to as they load: int8, fp8, int4 or a plug-in's own",
        short="-q",
    )
    quantization_rules: tuple[str, ...] = list_setting(
        (),
        types.FlagType("PATTERN=SCHEME", lambda text: str(Rule.parse(text))),
        "layers whose whole name matches get int8, fp8, int4 or none instead; the first match holds",
    )
    load_format: str = setting(
        "auto", types.one_of("auto", "dummy", safetensors="auto"), "dummy makes up the weights"
    )
    weights_dir: str | None = setting(
        None, types.folder, "new weights may be loaded from within this folder while the cell serves"
    )
    language_model_only: bool = switch(
        False, "serve a multimodal checkpoint as a text model, without its towers"
    )
    compilation_cache_dir: str | None = setting(
        None, types.folder, "where compiled programs are kept", default_help="~/.cache/tercet/compiled"
    )

    # Images. The scheduler must have the same.
    limit_mm_per_prompt: int = same_as(SchedulerSettings, "limit_mm_per_prompt")
    mm_processor_kwargs: str = same_as(SchedulerSettings, "mm_processor_kwargs")

    # Other inputs than text
    encoder_cache_tokens: int | None = setting(
        None,
        types.positive,
        "how many tokens' worth of encoded images are kept",
        default_help="8192, or the largest image",
    )
    enable_prompt_embeds: bool = switch(False, "lets a prompt be given as embeddings")

    # Logprobs
    logprobs_mode: str = setting(
        "raw_logprobs",
        types.one_of("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"),
        "raw values are the model's own, and processed ones are those that were sampled from",
    )
    max_logprobs: int = setting(
        DEFAULT_MAX_LOGPROBS,
        types.integer_between(-1, 2**31 - 1),
        "the most alternatives that a request may ask for; -1 is the whole vocabulary",
    )

    # Speculative decoding
    speculative: str | None = setting(
        None,
        types.one_of(
            "ngram",
            "draft",
            "eagle3",
            "mtp",
            draft_model="draft",
            deepseek_mtp="mtp",
            glm4_moe_mtp="mtp",
            qwen3_next_mtp="mtp",
            qwen3_5_mtp="mtp",
        ),
        "how tokens are drafted",
    )
    # A worker with no drafter of its own reads only its configuration, for the hidden states to send.
    draft_model: str | None = setting(
        None, types.text("DRAFTER"), "the smaller model or EAGLE3 draft head: a name on the hub, or a folder"
    )
    draft_quantization: str | None = setting(
        None,
        types.FlagType("NAME", scheme_named),
        "what the smaller model's weights are rounded to as they load: int8, fp8 or int4",
    )
    draft_devices: str | int = setting(
        "auto",
        types.FlagType("WHERE", _parse_draft_devices),
        "worker runs the draft head or model inside each worker; serve also takes cpu, or N TPU devices",
    )
    num_speculative_tokens: int | None = setting(
        None,
        types.integer_between(1, MAX_SPECULATIVE_TOKENS),
        "the most drafts for a sequence in a step",
        default_help="the method's",
    )
    draft_timeout_ms: float | None = setting(
        None,
        types.positive_up_to(10_000, "MS"),
        "the longest that a step waits for drafts",
        default_help="the time that they save, from 20 to 500",
    )


@dataclass(frozen=True, kw_only=True)
class DrafterSettings(RoleSettings):
    grpc_port: int = same_as(SchedulerSettings, "grpc_port", default=50071)
    speculative: str = same_as(WorkerSettings, "speculative", default=REQUIRED)
    prompt_lookup_min: int = setting(3, _ngram_length, "the shortest match that ngram continues")
    prompt_lookup_max: int = setting(5, _ngram_length, "the longest match that ngram looks for")

    # These apply to the draft model or draft head, and not to the target model.
    draft_model: str | None = same_as(WorkerSettings, "draft_model")
    draft_quantization: str | None = same_as(WorkerSettings, "draft_quantization")
    max_model_len: int | None = same_as(WorkerSettings, "max_model_len", help="the longest sequence drafted")
    max_num_seqs: int | None = same_as(WorkerSettings, "max_num_seqs")
    kv_cache_tokens: int | None = same_as(WorkerSettings, "kv_cache_tokens", default_help=None)
    platform: str = same_as(WorkerSettings, "platform")
    dtype: str = same_as(WorkerSettings, "dtype")
    compilation_cache_dir: str | None = same_as(WorkerSettings, "compilation_cache_dir")
    tensor_parallel_size: int = same_as(WorkerSettings, "tensor_parallel_size")
