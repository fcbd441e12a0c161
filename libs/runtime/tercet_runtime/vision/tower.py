"""The facts about a tower that a worker needs, and what the forward pass takes of its output."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tercet_common.inputs.image_processor import ImageProcessor
from tercet_runtime.vision.views import ViewFormat


@dataclass(frozen=True, kw_only=True)
class Tower:
    views: ViewFormat
    feature_token_id: int
    feature_size: int  # The hidden size, times one more than the later layers that features also enter.
    is_bidirectional: bool  # The tokens of a view attend to each other in both directions.
    tokens_per_feature: float  # What encoding costs, in tokens of the forward pass.
    tokens_per_feature_pair: float  # What attention adds to that, times the square of a view's features.
    scratch_per_feature: int  # About how many activations a device holds at once, while it encodes.
    layers: tuple[str, ...]  # The names of its modules, with which those of its weights begin.
    processor: ImageProcessor | None = None  # The worker loads it. Without it, the model takes no image.


class Features(NamedTuple):
    """What a step's tokens take in place of their embeddings."""

    values: jax.Array  # [T, feature size]; meaningless for other tokens
    is_feature: jax.Array  # bool [T]
    key_ends: jax.Array  # [T]; see `reference.paged_attention`. Only a bidirectional tower's model reads it

    @classmethod
    def shapes(cls, tokens: int, size: int, dtype: DTypeLike) -> Self:
        parts = ((tokens, size), dtype), ((tokens,), jnp.bool), ((tokens,), jnp.int32)
        return cls._make(jax.ShapeDtypeStruct(*each) for each in parts)
