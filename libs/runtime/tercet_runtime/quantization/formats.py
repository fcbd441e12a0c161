"""Parses the `quantization_config` of a checkpoint's config.json."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tercet_common.errors import StartupError
from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8
from tercet_kernels.quantizing import Scheme
from tercet_runtime.quantization.modelopt import read_modelopt
from tercet_runtime.quantization.targets import (
    BFLOAT16,
    EMBEDDING,
    LINEAR,
    MXFP4,
    NVFP4,
    QuantizationConfig,
    QuantizationTarget,
    UnsupportedFormatError,
    group_size_of,
    is_fp8_cache,
    name_pattern,
    refuse,
)

CONFIG_KEYS = ("quantization_config", "compression_config")

_FLOAT16 = np.dtype(np.float16)
_CODES = {("int", 8): INT8, ("int", 4): INT4, ("float", 8): FLOAT8, ("float", 4): FLOAT4}
_COMPRESSIONS = (
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
)
_EXPERTS = r".*\.experts\."
# Model types that store all experts of a layer as one tensor, [experts, inputs, outputs].
_WITH_TRANSPOSED_EXPERTS = ("qwen3_vl_moe", "llama4", "llama4_text")


def read_format(config: dict[str, Any], origin: object) -> QuantizationConfig | None:
    """Parse the config's quantization, if it has any. `origin` names the checkpoint in errors."""
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    key, settings = next(
        ((key, part[key]) for part in parts for key in CONFIG_KEYS if part.get(key)), ("", None)
    )
    if not settings:
        return None
    try:
        method = _method(key, settings)
        refuse({f"the method {method!r}": method not in _READERS})
        # The FP8 format leaves two facts about experts to the model's own settings.
        of_model = {name: config.get(name) for name in ("expert_dtype", "model_type")}
        found = _READERS[method](of_model | settings)
        for pattern in (*found.ignored, *(each.pattern for each in found.targets)):
            re.compile(pattern)
    except UnsupportedFormatError as error:
        raise StartupError(
            f"{origin} is quantized with {error}, which Tercet does not support. "
            f"It reads the usual forms of {', '.join(_READERS)}."
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise StartupError(
            f"{origin} is quantized, but its config.json does not say how: {type(error).__name__}: {error}"
        ) from error
    return found


def _method(key: str, settings: dict[str, Any]) -> Any:
    """Return `quant_method`. Older exports of compressed-tensors and of ModelOpt have none."""
    if "quant_algo" in settings.get("quantization", settings):
        return "modelopt"
    return settings.get("quant_method", "compressed-tensors" if key == "compression_config" else None)


def _unquantized_patterns(settings: dict[str, Any]) -> list[str]:
    names = [
        "lm_head",
        *(settings.get("modules_to_not_convert") or ()),
        *(settings.get("ignored_layers") or ()),
    ]
    return list(map(name_pattern, names))


def _group_or_row(size: object) -> int | None:
    return None if size == -1 else group_size_of(size)


def _compressed_tensors(settings: dict[str, Any]) -> QuantizationConfig:
    def pattern(target: str) -> str:
        if target in (LINEAR, EMBEDDING):
            return target
        return target.removeprefix("re:") if target.startswith("re:") else f"{re.escape(target)}$"

    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    refuse({f"{sparsity} sparsity": sparsity != "dense", "transforms": settings.get("transform_config")})
    targets = []
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            scheme, rows = _compressed_scheme(weights, group.get("format") or settings.get("format"))
            targets += [QuantizationTarget(pattern(each), scheme, rows) for each in group["targets"]]
    ignored = [pattern(each) for each in settings.get("ignore") or ()]
    return QuantizationConfig(
        "compressed-tensors", targets, ignored, is_fp8_cache(settings.get("kv_cache_scheme"))
    )


def _compressed_scheme(weights: dict[str, Any], compression: str | None) -> tuple[Scheme, int]:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    code, has_zeros = _CODES.get((kind, bits)), not weights.get("symmetric", True)
    is_nvfp4 = (kind, bits, strategy) == ("float", 4, "tensor_group")
    refuse(
        {
            f"the format {compression!r}": compression not in _COMPRESSIONS,
            f"{bits}-bit {kind} weights": code is None,
            f"asymmetric {bits}-bit {kind} weights": has_zeros and (kind, bits) != ("int", 4),
            f"scales by {strategy}": strategy not in ("tensor", "channel", "group", "block") and not is_nvfp4,
            "columns in activation order (g_idx)": weights.get("actorder") in (True, "group", "dynamic"),
        }
    )
    assert code is not None
    if is_nvfp4:
        return NVFP4, 1
    if strategy == "block":
        rows, columns = map(group_size_of, weights["block_structure"])
        return Scheme(code, columns, has_zeros, BFLOAT16), rows
    group_size = group_size_of(weights["group_size"]) if strategy == "group" else None
    return Scheme(code, group_size, has_zeros, BFLOAT16), 1


def _fp8(settings: dict[str, Any]) -> QuantizationConfig:
    kind = settings.get("fmt", "e4m3")
    refuse({f"FP8 weights in {kind}": kind not in ("e4m3", "float8_e4m3fn")})
    rows, columns = map(group_size_of, block) if (block := settings.get("weight_block_size")) else (1, None)
    targets = [QuantizationTarget(LINEAR, Scheme(FLOAT8, columns), rows or 1)]
    if settings["expert_dtype"] == "fp4":  # DeepSeek-V4.
        targets.append(QuantizationTarget(_EXPERTS, MXFP4))
    if settings["model_type"] in _WITH_TRANSPOSED_EXPERTS:
        targets.append(targets[0]._replace(pattern=rf"{_EXPERTS}(gate_up|down)$", is_transposed=True))
    return QuantizationConfig("fp8", targets, _unquantized_patterns(settings))


def _mxfp8(settings: dict[str, Any]) -> QuantizationConfig:
    return _fp8(settings | {"weight_block_size": [1, 32]})


def _gptq(settings: dict[str, Any]) -> QuantizationConfig:
    layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
    word = settings.get("pack_dtype") or "int32"
    refuse(
        {
            "GPTQ's marlin layout": settings.get("is_marlin_format"),
            f"GPTQ's {layout} layout": layout not in ("gptq", "gptq_v2"),
            f"GPTQ in words of {word}": word != "int32",
        }
    )
    targets, ignored = [], [] if settings.get("lm_head") else [name_pattern("lm_head")]
    for rule, changes in (settings.get("dynamic") or {}).items():
        if rule.startswith("-:"):
            ignored.append(rule.removeprefix("-:"))
        else:
            targets.append(QuantizationTarget(rule.removeprefix("+:"), _gptq_scheme(settings | changes)))
    return QuantizationConfig(layout, [*targets, QuantizationTarget(LINEAR, _gptq_scheme(settings))], ignored)


def _gptq_scheme(settings: dict[str, Any]) -> Scheme:
    bits, group_size = settings["bits"], _group_or_row(settings["group_size"])
    has_zeros = not settings.get("sym", True)
    is_reordered = group_size and settings.get("desc_act") and not settings.get("static_groups")
    refuse(
        {
            f"{bits}-bit GPTQ": bits not in (4, 8),
            "asymmetric 8-bit GPTQ": has_zeros and bits == 8,
            "columns in activation order (desc_act)": is_reordered,
        }
    )
    return Scheme(_CODES["int", bits], group_size, has_zeros, _FLOAT16)


def _awq(settings: dict[str, Any]) -> QuantizationConfig:
    bits, group_size = settings.get("bits", 4), settings["group_size"]
    version = str(settings.get("version") or settings.get("format") or "gemm").lower()
    refuse(
        {
            f"{bits}-bit AWQ": bits != 4,
            f"AWQ's {version} layout": version != "gemm",
            "AWQ with no zero points": not settings.get("zero_point", True),
        }
    )
    scheme = Scheme(INT4, _group_or_row(group_size), True, _FLOAT16)
    return QuantizationConfig("awq", [QuantizationTarget(LINEAR, scheme)], _unquantized_patterns(settings))


def _mxfp4(settings: dict[str, Any]) -> QuantizationConfig:
    return QuantizationConfig("mxfp4", [QuantizationTarget(_EXPERTS, MXFP4)], _unquantized_patterns(settings))


_READERS: dict[str, Callable[[dict[str, Any]], QuantizationConfig]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "modelopt": read_modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
