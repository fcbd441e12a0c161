"""What a request may choose about its pooling, and the result's encoding: little-endian float32."""

import struct
from typing import NamedTuple, Self

from tercet_common.pooling.config import PoolingConfig

VALUE_DTYPE = "<f4"
VALUE_BYTES = 4

_ENCODING = struct.Struct("<IbII")


class PoolingParams(NamedTuple):
    """The `head_params` of one input to a "pool" head."""

    dimensions: int = 0  # A vector is cut to so many before it is normalized. 0 is the model's default.
    use_activation: bool | None = None  # Normalize a vector, or activate scores. None is the default.
    second_segment_start: int = 0  # In a pair, where the tokens of type 1 begin. 0 if there are none.
    num_skipped_tokens: int = 0  # The leading tokens that are attended to, but not pooled.

    def encode(self) -> bytes:
        use_activation = -1 if self.use_activation is None else self.use_activation
        return _ENCODING.pack(self.dimensions, use_activation, *self[2:])

    @classmethod
    def decode(cls, encoded: bytes, config: PoolingConfig, num_tokens: int) -> Self:
        """Check the parameters of an input, and fill in their defaults. Raises ValueError."""
        if len(encoded) not in (0, _ENCODING.size):
            raise ValueError(f"pooling parameters must be {_ENCODING.size} bytes, or none")
        dimensions, use_activation, second, skipped = _ENCODING.unpack(encoded) if encoded else (0, -1, 0, 0)
        if dimensions:
            check_dimensions(dimensions, config)
        if second >= num_tokens or skipped >= num_tokens:
            name = "second_segment_start" if second >= num_tokens else "num_skipped_tokens"
            raise ValueError(f"{name} must be less than the input's {num_tokens} tokens")
        return cls(
            dimensions or config.dimensions,
            config.uses_activation if use_activation < 0 else bool(use_activation),
            second if config.has_token_types else 0,
            skipped,
        )


def check_dimensions(dimensions: int, config: PoolingConfig) -> None:
    """Raise a ValueError unless the model's vectors can be cut to that size."""
    if config.task != "embed":
        raise ValueError("dimensions is only for a model that gives vectors, and this one gives scores")
    if config.allowed_dimensions and dimensions not in config.allowed_dimensions:
        allowed = ", ".join(map(str, config.allowed_dimensions))
        raise ValueError(f"dimensions must be one of {allowed} for this model, not {dimensions}")
    if not 1 <= dimensions <= config.size:
        raise ValueError(f"dimensions must be from 1 to {config.size}, not {dimensions}")
