"""Quantized checkpoints in the published formats, each with what the format's own library makes of it.

A maker takes a 16-bit tensor's name and values. It gives the tensors that store it and their dequantization
in float32, or None to leave it as it is.
"""

import functools
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tercet_runtime.vllm_bridge import plugin
from tests.support.checkpoints import edit_config

_LINEAR = re.compile(r"(_proj(_with_mqa|_qkvz?|_z)?|\.w[123]|(attn|indexer)\.w(q_[ab]|kv?|o_[ab]))\.weight$")
_STACKED_EXPERTS = ("experts.gate_up_proj", "experts.down_proj")


class Maker(NamedTuple):
    config: dict
    store: Callable


def quantize_checkpoint(source, folder, maker):
    """Gives the folders of the quantized checkpoint and of its dequantization."""
    stored, dequantized = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        parts, dequantized[name] = maker.store(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    for name, tensors in (("quantized", stored), ("dequantized", dequantized)):
        shutil.copytree(source, folder / name)
        tensors = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
    edit_config(folder / "quantized", quantization_config=maker.config)
    return folder / "quantized", folder / "dequantized"


def _by_block(weight, rows, columns):
    """[blocks down, blocks across, a block's values], padded with zeros."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    return padded.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).transpose(1, 2).flatten(2)


def compressed_tensors(preset, compression, ignore=(), **changes):
    """`changes` are to the preset's arguments for weights."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = QuantizationArgs(**scheme.weights.model_dump() | changes)
    scheme.format = compression
    compressor = BaseCompressor.get_value_from_registry(compression)
    cache = QuantizationArgs(type="float", num_bits=8)
    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=compression,
        ignore=["lm_head", *ignore],
        kv_cache_scheme=cache,
    )

    def store(name, weight):
        layer = name.removesuffix(".weight")
        if not _LINEAR.search(name) or any(re.match(each.removeprefix("re:"), layer) for each in ignore):
            return None
        weight = weight.float()
        rows = len(weight) if args.strategy == "tensor" else 1
        blocks = _by_block(weight, *args.block_structure or (rows, args.group_size or weight.shape[1]))
        overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
        scale, zero = calculate_qparams(blocks.amin(2), blocks.amax(2), args, overall)
        if args.strategy == "tensor":
            scale, zero = scale.reshape(1), zero.reshape(1)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        if overall is None:
            parts = compressor.compress(state, scheme)
            dequantized = compressor.decompress(dict(parts), scheme)["weight"].float()
        else:  # Its `decompress` would round the values to bfloat16.
            parts = compressor.compress(state | {"weight_global_scale": overall}, scheme)
            codes = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, dtype=torch.float32)
            dequantized = dequantize(codes, parts["weight_scale"].float(), args=args, global_scale=overall)
            parts["input_global_scale"] = torch.ones(1)
        if scheme.input_activations and not scheme.input_activations.dynamic:
            parts["input_scale"] = torch.ones(1)
        return {f"{layer}.{key}": part for key, part in parts.items()}, dequantized

    return Maker(config.model_dump(mode="json"), store)


def _round_blocks(weight, rows, columns, *, exponents=False):
    """Gives FP8 codes, their scales, and transformers' dequantization. A last block may be cut short."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks = _by_block(weight.float(), rows, columns)
    scales = blocks.abs().amax(2) / 448
    scales = scales.log2().ceil().exp2() if exponents else scales
    padded = (
        (blocks / scales[:, :, None]).unflatten(2, (rows, columns)).transpose(1, 2).flatten(0, 1).flatten(1)
    )
    codes, own = padded.to(torch.float8_e4m3fn), (slice(len(weight)), slice(weight.shape[1]))
    scales = (scales.log2() + 127).to(torch.uint8) if exponents else scales
    return (
        codes[own],
        scales,
        Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)[own],
    )


def block_fp8(rows, columns, *, method="fp8"):
    """As DeepSeek-V3 is published, or with the method "mxfp8", as MiniMax-M3 is."""

    def store(name, weight):
        round_blocks = functools.partial(
            _round_blocks, rows=rows, columns=columns, exponents=method == "mxfp8"
        )
        if name.endswith((*_STACKED_EXPERTS, "moe.input_linear.weight", "moe.output_linear.weight")):
            codes, scales, dequantized = map(torch.stack, zip(*map(round_blocks, weight), strict=True))
        elif _LINEAR.search(name) and weight.ndim == 2:
            codes, scales, dequantized = round_blocks(weight)
        else:
            return None
        return {name: codes, f"{name}_scale_inv": scales}, dequantized

    config = {"quant_method": method, "fmt": "e4m3", "activation_scheme": "dynamic"}
    return Maker(config | {"weight_block_size": [rows, columns]}, store)


def fp8_with_fp4_experts(block):
    """As DeepSeek-V4 is published: every scale is a power of two. Its experts' codes are random."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    generator = torch.Generator().manual_seed(0)

    def store(name, weight):
        if not _LINEAR.search(name):
            return None
        if ".experts." in name:
            rows, depth = weight.shape
            codes = torch.randint(-128, 128, (rows, depth // 2), generator=generator, dtype=torch.int8)
            scales = torch.randint(121, 124, (rows, depth // 32), generator=generator, dtype=torch.uint8)
            dequantized = Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)
        else:
            codes, scales, dequantized = _round_blocks(weight, block, block, exponents=True)
        return {
            name: codes,
            name.removesuffix("weight") + "scale": scales.view(torch.float8_e8m0fnu),
        }, dequantized

    return Maker(block_fp8(block, block).config | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}, store)


def modelopt(algorithm):
    """With "MIXED_PRECISION", attention is in FP8 and the rest in NVFP4, which vLLM dequantizes."""
    plugin.activate()
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

    nvfp4, layers = compressed_tensors("NVFP4", "nvfp4-pack-quantized"), {}

    def store(name, weight):
        if not _LINEAR.search(name):
            return None
        layer = name.removesuffix(".weight")
        own = algorithm if algorithm != "MIXED_PRECISION" else "FP8" if "attn" in name else "NVFP4"
        layers[layer] = {"quant_algo": own}
        if own == "FP8":
            codes, scale, dequantized = _round_blocks(weight, *weight.shape)
            parts = {"weight": codes, "weight_scale": scale.reshape(())}
        elif own == "FP8_PB_WO":
            codes, scales, dequantized = _round_blocks(weight, 128, 128)
            parts = {"weight": codes, "weight_scale": scales[:, None, :, None]}
        elif own == "MXFP8":
            codes, scales, dequantized = _round_blocks(weight, 1, 32, exponents=True)
            parts = {"weight": codes, "weight_scale": scales}
        else:
            stored, _ = nvfp4.store(name, weight)
            codes, scales, overall = (
                stored[f"{name}_{each}"] for each in ("packed", "scale", "global_scale")
            )
            parts = {"weight": codes, "weight_scale": scales, "weight_scale_2": 1 / overall.reshape(())}
            dequantized = dequantize_to_dtype(*parts.values(), torch.float32, swizzle=False)
        parts["input_scale"] = torch.ones(())
        return {f"{layer}.{key}": part for key, part in parts.items()}, dequantized

    settings = {"quant_algo": algorithm, "exclude_modules": ["lm_head"], "quantized_layers": layers}
    return Maker({"producer": {"name": "modelopt"}, "quantization": settings}, store)


def gptq(bits, group_size, *, sym=True, layout="gptq", dynamic=None):
    """vLLM rounds and packs it."""
    plugin.activate()
    from vllm.model_executor.layers.quantization.utils.gptq_utils import match_dynamic_override
    from vllm.model_executor.layers.quantization.utils.quant_utils import (
        gptq_pack,
        pack_cols,
        quantize_weights,
    )
    from vllm.scalar_type import ScalarType

    def store(name, weight):
        layer = name.removesuffix(".weight")
        width = match_dynamic_override(dynamic or {}, layer, "bits", bits)
        if not _LINEAR.search(name) or not width:
            return None
        (outputs, depth), middle = weight.shape, 2 ** (width - 1)
        size = depth if group_size == -1 else group_size
        kind = ScalarType.uint(width, middle if sym else None)
        dequantized, codes, scales, zeros = quantize_weights(
            weight.float().T, kind, size, zero_points=not sym
        )
        zeros = torch.full(scales.shape, middle) if sym else zeros
        words = pack_cols(zeros, width, *zeros.shape)
        parts = {
            "qweight": gptq_pack(codes, width, depth, outputs),
            "qzeros": words - pack_cols(torch.ones_like(zeros), width, *zeros.shape) * (layout == "gptq"),
            "scales": scales,
            "g_idx": torch.arange(depth, dtype=torch.int32) // size,
        }
        return {f"{layer}.{key}": part for key, part in parts.items()}, dequantized.T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": False, "sym": sym}
    return Maker(config | {"checkpoint_format": layout, "dynamic": dynamic}, store)


def awq(group_size):
    """vLLM packs it, and compressed-tensors' converter reads it."""
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter as Converter

    plugin.activate()
    from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack

    def store(name, weight):
        if not _LINEAR.search(name):
            return None
        groups = weight.float().T.unflatten(0, (-1, group_size))
        scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
        zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
        codes = ((groups / scales[:, None]).round() + zeros[:, None]).clamp(0, 15).flatten(0, 1)
        packed = [awq_pack(each.int(), 4, *each.shape) for each in (codes, zeros)]
        codes, zeros = (
            each & 15 for each in Converter.reverse_awq_order(*Converter.unpack_awq(*packed, 4), 4)
        )
        dequantized = (codes.unflatten(0, (-1, group_size)) - zeros[:, None]) * scales[:, None].float()
        parts = zip(("qweight", "qzeros", "scales"), (*packed, scales), strict=True)
        return {name.replace("weight", key): part for key, part in parts}, dequantized.flatten(0, 1).T

    config = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "gemm",
        "zero_point": True,
    }
    return Maker(config, store)


def mxfp4():
    """As gpt-oss is published. Its experts' codes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)

    def store(name, weight):
        if not name.endswith(_STACKED_EXPERTS):
            return None
        experts, depth, outputs = weight.shape
        blocks = torch.randint(
            256, (experts, outputs, depth // 32, 16), generator=generator, dtype=torch.uint8
        )
        scales = torch.randint(121, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        dequantized = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, dequantized

    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return Maker({"quant_method": "mxfp4", "modules_to_not_convert": kept}, store)


def _compressed(compression, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": compression,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


# A `quantization_config` of each format, with its usual sizes.
USUAL_CONFIGS = {
    "W8A8": _compressed("int-quantized", num_bits=8, strategy="channel"),
    "FP8": _compressed("float-quantized", type="float", num_bits=8, strategy="channel"),
    "W4A16": _compressed("pack-quantized", num_bits=4, strategy="group", group_size=128),
    "FP8 blocks": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    "AWQ": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
    "MXFP4": {"quant_method": "mxfp4"},
    "GPTQ": {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
}
