"""The commands, and the settings classes from which each gets its flags."""

from typing import NamedTuple

from tercet_cli import command_settings
from tercet_cli.bench.settings import BenchSettings
from tercet_cli.flags.kv_offloading import KVTransferConfigSettings
from tercet_cli.flags.speculative import SpeculativeConfigSettings
from tercet_cli.flags.vllm_flags import COMPAT_FLAGS, FRONTEND_COMPAT_FLAGS
from tercet_cli.run_batch.settings import BATCH_COMPAT_FLAGS, BatchSettings
from tercet_cli.self_test.settings import SelfTestSettings
from tercet_common.dataclass_flags import Flag, flags_of
from tercet_common.settings import (
    DrafterSettings,
    FrontendSettings,
    FrontSettings,
    ModelSource,
    SchedulerSettings,
    WorkerSettings,
)
from tercet_drafter.training.settings import TrainingSettings


class Command(NamedTuple):
    function: str  # As MODULE:NAME within this package, so that a command imports only what it uses.
    summary: str
    flags: dict[str, Flag]


def _role_flags(*settings_classes: type) -> dict[str, Flag]:
    flags = flags_of(ModelSource, *settings_classes, command_settings.ProcessSettings)
    has_frontend = issubclass(settings_classes[0], FrontendSettings)
    compat = COMPAT_FLAGS + (FRONTEND_COMPAT_FLAGS if has_frontend else ())
    return flags | {flag.key: flag for flag in compat if flag.key not in flags}


def _client(name: str, summary: str, settings_class: type) -> Command:
    return Command(f"client_commands.{name}:{name}", summary, flags_of(settings_class))


_SCHEDULER = _role_flags(SchedulerSettings)
_WORKER = _role_flags(WorkerSettings, SpeculativeConfigSettings, KVTransferConfigSettings)
_DRAFTER = _role_flags(DrafterSettings, SpeculativeConfigSettings)
# Where roles declare the same flag differently, as with --grpc-port, `serve` has the first one's.
_CELL = _role_flags(
    SchedulerSettings,
    command_settings.ServeSettings,
    WorkerSettings,
    DrafterSettings,
    SpeculativeConfigSettings,
    KVTransferConfigSettings,
)
_SERVE = {key: flag for key, flag in _CELL.items() if not flag.role_only}
# Those that say who can reach a cell. A private cell decides them itself.
PUBLIC_CELL_FLAGS = (
    *("host", "port", "grpc_port", "probe_port", "api_key", "admin_key", "cell_key", "allowed_origins"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs"),
)
# The worker's settings that decide how much memory it needs.
_PLANNED = (
    *("max_model_len", "max_num_batched_tokens", "gpu_memory_utilization", "kv_staging_tokens"),
    *("recurrent_states", "kv_offloading_size", "kv_offloading_dir", "kv_offloading_disk_size"),
    *("dtype", "kv_cache_dtype", "quantization", "quantization_rules", "language_model_only"),
    *("runner", "convert", "pooler_config"),
    *("limit_mm_per_prompt", "mm_processor_kwargs", "encoder_cache_tokens", "enable_prompt_embeds"),
    *("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("enable_lora", "max_loras", "max_lora_rank", "lora_dtype"),
)
# The settings of the cell that a self-test starts.
_SELF_TESTED = (
    *(key for key in _PLANNED if "lora" not in key and "offloading" not in key),
    *("platform", "load_format", "max_num_seqs", "kv_cache_tokens", "compilation_cache_dir"),
    *("workers", "prefill_workers", "decode_workers"),
)

COMMANDS = {
    "serve": Command("cell.serve:serve", "Serve a model from a scheduler and workers on this host.", _SERVE),
    "scheduler": Command("roles:scheduler", "Run a cell's scheduler alone.", _SCHEDULER),
    "front": Command(
        "roles:front", "Take requests for a scheduler that runs elsewhere.", _role_flags(FrontSettings)
    ),
    "worker": Command("roles:worker", "Run one worker alone.", _WORKER),
    "drafter": Command("roles:drafter", "Run one drafter alone.", _DRAFTER),
    "run-batch": Command(
        "run_batch.command:run_batch",
        "Answer a batch file in OpenAI's format, on a cell of its own or a running one.",
        flags_of(BatchSettings)
        | {flag.key: flag for flag in BATCH_COMPAT_FLAGS}
        | {key: flag for key, flag in _SERVE.items() if key not in PUBLIC_CELL_FLAGS},
    ),
    "train-drafter": Command(
        "train_drafter:train_drafter",
        "Train an EAGLE3 draft head for a model.",
        flags_of(ModelSource, TrainingSettings),
    ),
    "plan": Command(
        "plan:plan",
        "Work out whether a model fits a TPU slice or some GPUs, with none at hand.",
        flags_of(ModelSource, command_settings.PlanSettings) | {key: _WORKER[key] for key in _PLANNED},
    ),
    "check-platform": Command(
        "check_platform:check_platform",
        "Run the conformance tests on a platform.",
        flags_of(command_settings.CheckPlatformSettings),
    ),
    "self-test": Command(
        "self_test.command:self_test",
        "Check this host's kernels and a whole cell, and write a report.",
        flags_of(ModelSource, SelfTestSettings) | {key: _SERVE[key] for key in _SELF_TESTED},
    ),
    "generate": _client(
        "generate", "Answer a prompt, or a file of requests.", command_settings.GenerateSettings
    ),
    "chat": _client("chat", "Hold a conversation with the model.", command_settings.ChatSettings),
    "status": _client(
        "status", "Show a cell's readiness, workers and drafters.", command_settings.StatusSettings
    ),
    "health": _client("health", "Exit with 0 if a role is serving.", command_settings.HealthSettings),
    "profile": _client(
        "profile", "Take a JAX profiler trace of a live worker.", command_settings.ProfileSettings
    ),
    "bench": Command("bench.command:bench", "Measure any server's speed.", flags_of(BenchSettings)),
}
# Every variable that some command reads as a flag.
VARIABLES = frozenset(
    variable
    for command in COMMANDS.values()
    for flag in command.flags.values()
    for variable in filter(None, (flag.variable, flag.fallback_variable))
)
