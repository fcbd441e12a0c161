"""Presents a quantized checkpoint as a 16-bit one, with one entry for all the tensors of a weight."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tercet_common.errors import StartupError
from tercet_runtime.checkpoint_tensors import FLOAT_DTYPES, StoredTensor, Tensors
from tercet_runtime.quantization import encodings
from tercet_runtime.quantization.targets import EMBEDDING, LINEAR, QuantizationConfig

# Activations are never rounded to a checkpoint's static scales, so those are not needed.
_UNUSED = re.compile(
    r"\.(weight_shape|(input|output|q|k|v|prob)_zero_point|(input|input_global|output|activation|q|prob)_scale)$"
    r"|_proj_activation_scale$"
)


class _Layout(NamedTuple):
    """The suffixes that a layer's name has in the names of a weight's tensors."""

    encoding: type[encodings.Encoding]
    required: dict[str, str]  # By the encoding's fields, as is `optional`.
    optional: Mapping[str, str] = MappingProxyType({})
    weight: str = ".weight"  # That of the same weight in a 16-bit checkpoint.


_WEIGHT = {"codes": ".weight", "scales": ".weight_scale"}
_PACKED = _WEIGHT | {"codes": ".weight_packed"}
_ZEROS = {"zeros": ".weight_zero_point"}
_QWEIGHT, _QZEROS = {"codes": ".qweight", "scales": ".scales"}, {"zeros": ".qzeros"}
# For each method, the first that fits a layer's tensors is used.
_LAYOUTS = {
    "compressed-tensors": [
        _Layout(encodings.Nvfp4, _PACKED | {"tensor_scale": ".weight_global_scale"}),
        _Layout(encodings.Compressed, _PACKED, _ZEROS),
        _Layout(encodings.Compressed, _WEIGHT, _ZEROS),
    ],
    "fp8": [
        _Layout(encodings.Compressed, _WEIGHT | {"scales": ".weight_scale_inv"}),
        _Layout(encodings.Compressed, _WEIGHT),
        _Layout(encodings.Compressed, _WEIGHT | {"scales": ".scale"}),  # DeepSeek-V4.
        # All of a layer's experts in one tensor.
        _Layout(encodings.Compressed, {"codes": "_proj", "scales": "_proj_scale_inv"}, weight="_proj"),
    ],
    "modelopt": [
        _Layout(encodings.ModelOptNvfp4, _WEIGHT | {"tensor_scale": ".weight_scale_2"}),
        _Layout(encodings.Compressed, _WEIGHT),
    ],
    "awq": [_Layout(encodings.Awq, _QWEIGHT, _QZEROS)],
    "gptq": [_Layout(encodings.Gptq, _QWEIGHT, _QZEROS | {"column_groups": ".g_idx"})],
    "gptq_v2": [_Layout(encodings.GptqV2, _QWEIGHT, _QZEROS | {"column_groups": ".g_idx"})],
    "mxfp4": [_Layout(encodings.Mxfp4Experts, {"codes": "_blocks", "scales": "_scales"}, weight="")],
}


def decode(tensors: Tensors, quant_config: QuantizationConfig) -> Tensors:
    decoded: dict[str, StoredTensor] = {}
    consumed = set(filter(_UNUSED.search, tensors))
    for name, stored in tensors.items():
        if found := _find_encoding(name, tensors, quant_config):
            weight, encoding = found
            # The dtype is for the compilation cache, which must tell one encoding from another.
            dtype = f"{stored.dtype} with {encoding.scales.dtype} scales"
            decoded[weight] = StoredTensor(
                stored.path, weight, dtype, list(encoding.shape), encoding=encoding
            )
            consumed |= {part.name for part in encoding.parts}
        else:
            decoded[name] = stored
    left = {name: stored for name, stored in decoded.items() if stored.encoding or name not in consumed}
    codes = tuple(layout.required["codes"] for layout in _LAYOUTS[quant_config.method])
    for name, stored in left.items():
        is_code = name.endswith(codes) or stored.dtype.startswith("F8")
        if is_code and not stored.encoding and stored.dtype not in FLOAT_DTYPES:
            raise StartupError(
                f"Tensor {name!r} is {stored.dtype}, "
                f"and has no scales where {quant_config.method} keeps them."
            )
    return left


def _find_encoding(
    name: str, tensors: Tensors, quant_config: QuantizationConfig
) -> tuple[str, encodings.Encoding] | None:
    """If the tensor holds codes, return its weight's name and its encoding."""
    for layout in _LAYOUTS[quant_config.method]:
        layer = name.removesuffix(layout.required["codes"])
        if layer == name or any(layer + suffix not in tensors for suffix in layout.required.values()):
            continue
        if not (target := quant_config.target_of(layer, LINEAR) or quant_config.target_of(layer, EMBEDDING)):
            raise StartupError(f"Tensor {name!r} is quantized, but config.json gives its layer no scheme.")
        suffixes = {**layout.required, **layout.optional}.items()
        parts = {field: tensors[layer + suffix] for field, suffix in suffixes if layer + suffix in tensors}
        return layer + layout.weight, layout.encoding(target, **parts)
    return None
