"""A worker's settings."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import list_setting, same_as, setting, switch
from tercet_common.parallelism import MAX_DEVICES, Parallelism
from tercet_common.protocol import (
    DEFAULT_MAX_LOGPROBS,
    MAX_BURST_TOKENS,
    MAX_LORA_RANK,
    MAX_SPECULATIVE_TOKENS,
)
from tercet_common.quantization_rules import Rule, scheme_named
from tercet_common.settings.role import RoleSettings
from tercet_common.settings.scheduler import SchedulerSettings

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_PLATFORM_DEFAULT = "the platform's"
_parallel_size = types.integer_between(1, MAX_DEVICES)


def _parse_draft_devices(text: str) -> str | int | None:
    if text in ("auto", "worker", "cpu"):
        return None if text == "auto" else text
    try:
        return _parallel_size.parse(text)
    except ValueError:
        raise ValueError(f"must be auto, worker, cpu or a number of TPU devices, not {text!r}") from None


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
class TierSettings:
    kv_offloading_size: float | None = setting(
        None,
        types.number_between(0, 2**20, "GIB", "a number of GiB"),
        "host memory for KV blocks that leave the device, for each data-parallel rank",
        default_help="none, or a small buffer with --kv-offloading-dir",
    )
    kv_offloading_dir: str | None = setting(
        None, types.folder, "keeps KV blocks on a disk too, where they outlive a restart"
    )
    kv_offloading_disk_size: float = setting(
        16.0,
        types.number_between(0, 2**20, "GIB", "a number of GiB"),
        "the most that all KV blocks in that folder may take",
    )

    @property
    def has_kv_tiers(self) -> bool:
        return bool(self.kv_offloading_size or self.kv_offloading_dir)


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(TierSettings, PoolingSettings, LoraSettings, ParallelSettings, RoleSettings):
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
        default_help="eight chunks of a prompt; 0 for the only worker of serve, if it has no tiers",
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
        "worker runs the draft head or model inside each worker; serve also takes cpu, or N TPUs or GPUs",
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
