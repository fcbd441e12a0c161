"""A drafter's settings."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, same_as, setting
from tercet_common.settings.role import RoleSettings
from tercet_common.settings.scheduler import SchedulerSettings
from tercet_common.settings.worker import WorkerSettings

_ngram_length = types.integer_between(1, 32)  # The n-gram index has an entry for each token and length.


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
