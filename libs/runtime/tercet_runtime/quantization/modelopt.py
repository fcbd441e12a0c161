"""Parses the settings of checkpoints from NVIDIA's ModelOpt, which publishes NVFP4 and FP8."""

import re
from collections import defaultdict
from typing import Any

from tercet_kernels.quantized import FLOAT8
from tercet_kernels.quantizing import Scheme
from tercet_runtime.quantization.targets import (
    LINEAR,
    MXFP8,
    NVFP4,
    QuantizationConfig,
    QuantizationTarget,
    is_fp8_cache,
    name_pattern,
    refuse,
)

# For each `quant_algo`: its scheme, and how many rows share a scale.
_ALGORITHMS = {
    "NVFP4": (NVFP4, 1),
    "W4A16_NVFP4": (NVFP4, 1),
    "FP8": (Scheme(FLOAT8), 1),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme(FLOAT8), 1),
    "FP8_PB_WO": (Scheme(FLOAT8, 128), 128),
    "MXFP8": (MXFP8, 1),
}
_CACHE_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")


def read_modelopt(settings: dict[str, Any]) -> QuantizationConfig:
    settings = settings.get("quantization", settings)  # hf_quant_config.json nests them.
    algorithm = settings["quant_algo"]
    if algorithm is None:  # Only the KV cache has scales.
        targets = []
    elif algorithm.upper() == "MIXED_PRECISION":
        refuse({"a mixture of ModelOpt's formats and DeepSeek's FP8": settings.get("quant_method") == "fp8"})
        targets = _by_layer(settings["quantized_layers"])
    else:
        targets = [QuantizationTarget(LINEAR, *_scheme(settings))]
    ignored = settings.get("ignore") or settings.get("exclude_modules") or ()
    has_cache_scales = any(is_fp8_cache(settings.get(key)) for key in _CACHE_KEYS)
    return QuantizationConfig("modelopt", targets, list(map(name_pattern, ignored)), has_cache_scales)


def _scheme(settings: dict[str, Any]) -> tuple[Scheme, int]:
    algorithm = settings["quant_algo"].upper()
    refuse(
        {
            f"ModelOpt's {algorithm}": algorithm not in _ALGORITHMS,
            "compressed scales": settings.get("weight_scale_encoding"),
        }
    )
    return _ALGORITHMS[algorithm]


def _by_layer(layers: dict[str, dict[str, Any]]) -> list[QuantizationTarget]:
    """Make one target of all layers with a scheme. A layer's experts, which may be hundreds, count as one."""
    patterns: dict[tuple[Scheme, int], set[str]] = defaultdict(set)
    for name, settings in layers.items():
        patterns[_scheme(settings)].add(
            r"\.experts\.\d+".join(map(re.escape, re.split(r"\.experts\.\d+", name)))
        )
    return [
        QuantizationTarget(rf"({'|'.join(sorted(own))})(\.|$)", *scheme) for scheme, own in patterns.items()
    ]
