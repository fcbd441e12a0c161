"""Reads a checkpoint's config.json and tensor headers, before the slow import of vLLM."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from tercet_common.errors import StartupError
from tercet_common.layer_names import is_router
from tercet_common.pooling.config import PoolingConfig
from tercet_runtime import multimodal, pooling_checkpoint
from tercet_runtime.checkpoint_tensors import FLOAT_DTYPES, NUMPY_DTYPES, Tensors, list_tensors
from tercet_runtime.config_file import read_config
from tercet_runtime.fingerprint import fingerprint_loaded
from tercet_runtime.quantization.cache_scales import is_cache_scale
from tercet_runtime.quantization.decoding import decode
from tercet_runtime.quantization.formats import read_format
from tercet_runtime.quantization.targets import QuantizationConfig


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: str
    dtype: np.dtype[Any]  # Wide enough for every unquantized matrix but the routers.
    router_dtype: np.dtype[Any]  # Wide enough for those too. Some 16-bit checkpoints have them in float32.
    tensors: Tensors  # Empty if it was read without weights.
    quant_config: QuantizationConfig | None = None
    has_towers: bool = False  # As published. `tensors` has none of a tower that is not built.
    with_vision: bool = False  # Whether its vision tower is built.
    pooling: PoolingConfig | None = None

    @property
    def weights(self) -> Tensors:
        """The tensors that vLLM's class is to load."""
        return {name: stored for name, stored in self.tensors.items() if not is_cache_scale(name)}

    def fingerprint(self) -> str:
        """Hash config.json and the tensors that have been read. Call it once the load has ended."""
        return fingerprint_loaded(self.folder, self.tensors)


def read_checkpoint(
    folder: Path,
    *,
    with_weights: bool,
    architecture: str | None = None,
    language_model_only: bool = False,
    matrix_dtype: str | None = None,
) -> Checkpoint:
    """Describe the checkpoint in `folder`. `architecture` and `matrix_dtype` override its own."""
    config = read_config(folder)
    match [architecture] if architecture else config.get("architectures"):
        case [str(model_class), *_]:
            pass
        case _:
            raise StartupError(f"{folder / 'config.json'} names no model class under `architectures`.")
    quant_config = read_format(config, folder)
    has_towers = multimodal.has_towers(config)
    with_vision = not (language_model_only or multimodal.vision_obstacle(folder, model_class))
    tensors = list_weights(folder, quant_config, with_vision=with_vision) if with_weights else {}
    if with_weights and not tensors:
        raise StartupError(
            f"{folder} has no .safetensors files. "
            "Tercet does not load .bin or .pt weights, as they are pickles and can run code."
        )
    # The tensors are the truth: a config may state another dtype, or none.
    dtype, router_dtype = _matrix_dtypes(tensors) if with_weights else [_stated_dtype(folder)] * 2
    if matrix_dtype:  # Neither may then depend on the checkpoint.
        dtype, router_dtype = jnp.dtype(matrix_dtype), jnp.dtype("float32")
    return Checkpoint(
        folder, model_class, dtype, router_dtype, tensors, quant_config, has_towers, with_vision
    )


def as_pooling(checkpoint: Checkpoint, pooling: PoolingConfig | None, requested_dtype: str) -> Checkpoint:
    """Describe the checkpoint as any pooling model. An explicit bfloat16 rounds its weights."""
    if pooling is None:
        return checkpoint
    tensors = checkpoint.tensors and {
        **pooling_checkpoint.model_tensors(checkpoint.tensors, pooling),
        **pooling_checkpoint.head_tensors(checkpoint.folder, pooling),
    }
    dtype = jnp.dtype("bfloat16") if requested_dtype == "bfloat16" else checkpoint.dtype
    return replace(
        checkpoint, architecture=pooling.architecture, dtype=dtype, tensors=tensors, pooling=pooling
    )


def list_weights(
    folder: Path, quant_config: QuantizationConfig | None, *, with_vision: bool = False
) -> Tensors:
    tensors = list_tensors(folder)
    if multimodal.has_towers(read_config(folder)):
        is_unused = functools.partial(multimodal.is_unused_tensor, with_vision=with_vision)
        tensors = {name: stored for name, stored in tensors.items() if not is_unused(name)}
    if not quant_config:
        return tensors
    decoded = decode(tensors, quant_config).items()
    return {
        name: stored for name, stored in decoded if quant_config.has_cache_scales or not is_cache_scale(name)
    }


def check_fit(weight_bytes: int, free_bytes: int) -> None:
    if weight_bytes > free_bytes:
        raise StartupError(
            f"The model's weights need {weight_bytes / 2**30:.1f} GiB of memory, "
            f"but only {free_bytes / 2**30:.1f} GiB is free."
        )


def _stated_dtype(folder: Path) -> np.dtype[Any]:
    config = read_config(folder)
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, dict))
    stated = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
    return _holding({str(next(filter(None, stated), None))})


def _holding(dtypes: set[str]) -> np.dtype[Any]:
    return jnp.dtype(dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32")


def _matrix_dtypes(tensors: Tensors) -> list[np.dtype[Any]]:
    """Return a checkpoint's `dtype` and its `router_dtype`."""
    plain = (each for each in tensors.values() if not each.encoding)
    matrices = [each for each in plain if each.name.endswith("weight") and len(each.shape) == 2]
    for matrix in matrices:
        if matrix.dtype not in FLOAT_DTYPES:
            raise StartupError(
                f"Tensor {matrix.name!r} in {matrix.path} is {matrix.dtype}, and config.json names no "
                "quantization. Other weights must be bfloat16, float16 or float32."
            )
    others = [each for each in matrices if not is_router(each.name.removesuffix(".weight"))]
    return [_holding({NUMPY_DTYPES[each.dtype].name for each in own}) for own in (others, matrices)]
