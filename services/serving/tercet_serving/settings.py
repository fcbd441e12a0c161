"""What each role is told when it starts. A field is a flag of the same name; None lets the role choose."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    model: str  # A name on the hub, or a folder.
    revision: str | None = None
    download_dir: str | None = None


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings:
    source: ModelSource
    worker_addresses: tuple[str, ...]
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    served_model_name: tuple[str, ...] = ()
    chat_template: str | None = None  # A file, or the template itself.
    generation_config: str = "auto"  # Or a folder to take sampling defaults from, or "vllm" for none.
    enable_prefix_caching: bool = True
    max_queued_sequences: int = 4096
    shutdown_timeout: float = 30.0


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    source: ModelSource
    host: str = "127.0.0.1"
    grpc_port: int = 50061
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    load_format: str = "auto"
    shutdown_timeout: float = 30.0
