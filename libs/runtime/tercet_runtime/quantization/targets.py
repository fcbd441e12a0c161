"""Which layers of a checkpoint are quantized, and how. Every format's settings are read into this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from tercet_kernels.quantized import FLOAT4, FLOAT8
from tercet_kernels.quantizing import Scheme

LINEAR, EMBEDDING = "Linear", "Embedding"  # The kinds of layer, as compressed-tensors names them.

BFLOAT16 = np.dtype(jnp.bfloat16)
MXFP4, MXFP8 = Scheme(FLOAT4, 32, scale=BFLOAT16), Scheme(FLOAT8, 32, scale=BFLOAT16)
NVFP4 = Scheme(FLOAT4, 16)  # Each group's scale is held times the tensor's, which takes a float32.


class QuantizationTarget(NamedTuple):
    """A set of layers that are quantized alike."""

    pattern: str  # A regular expression for the beginning of their names, or their kind.
    scheme: Scheme
    block_rows: int = 1  # How many rows share a scale.
    is_transposed: bool = False  # Whether the codes and scales are stored with a row for each input.


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    targets: Sequence[QuantizationTarget]
    ignored: Sequence[str]  # Patterns for the layers that are not quantized.
    has_cache_scales: bool = True  # Whether its KV cache scales, if any, are meant for FP8.

    def target_of(self, layer: str, kind: str) -> QuantizationTarget | None:
        """Return the layer's target. One that matches its name comes before one for its kind."""
        named = (each for each in self.targets if re.match(each.pattern, layer))
        return next(named, None) or next((each for each in self.targets if each.pattern == kind), None)

    def ignores(self, layer: str, kind: str) -> bool:
        return any(pattern == kind or re.match(pattern, layer) for pattern in self.ignored)


class UnsupportedFormatError(Exception):
    """Its message names a feature of a format."""


def refuse(features: dict[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise UnsupportedFormatError(feature)


def group_size_of(value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r} is not the size of a group")
    return value


def name_pattern(name: str) -> str:
    """Return a pattern that finds a name, which may have wildcards, in any part of a layer's."""
    return rf"(.*\.)?{re.escape(name).replace(r'\*', '.*')}(\.|$)"


def is_fp8_cache(scheme: dict[str, object] | str | None) -> bool:
    """Whether a `kv_cache_scheme` is that of an FP8 cache. ModelOpt may give only a name."""
    if isinstance(scheme, str):
        return scheme.upper() == "FP8"
    return bool(scheme and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8))
