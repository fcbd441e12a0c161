"""The sizes of the feature array, from which tokens take an image's features or a prompt's embeddings.

Each data-parallel rank has one, on the first pipeline stage. Its rows are the encoder cache's blocks, and
then room for one step's prompt embeddings.
"""

import bisect
from dataclasses import dataclass
from typing import Self

from tercet_common.errors import StartupError
from tercet_common.inputs.span_data import PROMPT_EMBEDS
from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.protocol import FEATURE_BLOCK_SIZE
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime.model import Model
from tercet_runtime.vision.tower import Tower

_DEFAULT_CACHE_TOKENS = 8192
_SMALLEST_BUCKET = 64


@dataclass(frozen=True, kw_only=True)
class FeatureSizes:
    width: int
    num_embeds_rows: int = 0
    num_cache_blocks: int = 0
    view_buckets: tuple[int, ...] = ()  # The numbers of features that the tower is compiled for, ascending.
    array_bytes: int  # On each device of the first stage, as is the next.
    scratch_bytes: int = 0  # An estimate of the tower's activations, in its largest bucket.

    @classmethod
    def of(cls, model: Model, platform: Platform, settings: WorkerSettings, max_tokens: int) -> Self | None:
        """`max_tokens` is the largest token bucket. A model that takes only token ids has none."""
        embeds_rows, size = max_tokens if PROMPT_EMBEDS in model.input_kinds else 0, platform.dtype.itemsize
        if not (tower := model.tower) or not tower.processor:
            array_bytes = embeds_rows * model.hidden_size * size
            return (
                cls(width=model.hidden_size, num_embeds_rows=embeds_rows, array_bytes=array_bytes)
                if embeds_rows
                else None
            )
        largest = tower.views.view_features or min(
            tower.processor.largest_layout.features_per_view, model.max_model_len
        )
        _check(tower, largest, settings, platform)
        blocks = cdiv(
            settings.encoder_cache_tokens or max(largest, _DEFAULT_CACHE_TOKENS), FEATURE_BLOCK_SIZE
        )
        return cls(
            width=tower.feature_size,
            num_embeds_rows=embeds_rows,
            num_cache_blocks=blocks,
            view_buckets=_buckets(largest, platform) if tower.views.has_many_sizes else (largest,),
            array_bytes=(blocks * FEATURE_BLOCK_SIZE + embeds_rows) * tower.feature_size * size,
            scratch_bytes=largest * tower.scratch_per_feature * size,
        )

    @property
    def first_embeds_row(self) -> int:
        return self.num_cache_blocks * FEATURE_BLOCK_SIZE

    @property
    def num_rows(self) -> int:
        return self.first_embeds_row + self.num_embeds_rows

    def view_bucket(self, num_features: int) -> int:
        return self.view_buckets[bisect.bisect_left(self.view_buckets, num_features)]


def _buckets(largest: int, platform: Platform) -> tuple[int, ...]:
    """Where padding is nearly free, few buckets keep start-up short."""
    factor, buckets = 4 if platform.skips_padding else 2, [largest]
    while buckets[-1] >= factor * _SMALLEST_BUCKET:
        buckets.append(cdiv(buckets[-1], factor * FEATURE_BLOCK_SIZE) * FEATURE_BLOCK_SIZE)
    return tuple(reversed(buckets))


def _check(tower: Tower, largest: int, settings: WorkerSettings, platform: Platform) -> None:
    if (settings.encoder_cache_tokens or largest) < largest:
        raise StartupError(
            f"--encoder-cache-tokens must hold the largest view of an image, of {largest} tokens."
        )
    step_tokens = settings.max_num_batched_tokens or platform.default_max_num_batched_tokens
    if tower.is_bidirectional and step_tokens < largest:
        raise StartupError(
            f"--max-num-batched-tokens is {step_tokens}, but must be at least {largest}: "
            "this model computes all the tokens of an image in one step."
        )
