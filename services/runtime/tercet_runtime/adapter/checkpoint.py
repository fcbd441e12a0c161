"""What a checkpoint's folder says about itself, read before the slow import of vLLM."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from tercet_runtime.config_file import read_config
from tercet_serving.errors import StartupError

_SAFETENSORS_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: str
    dtype: np.dtype[Any]  # Holds every matrix without rounding.


def read_checkpoint(folder: Path, *, with_weights: bool) -> Checkpoint:
    config = read_config(folder)
    match config.get("architectures"):
        case [str(architecture), *_]:
            pass
        case _:
            raise StartupError(f"{folder / 'config.json'} names no model class under `architectures`.")
    if config.get("quantization_config") or config.get("compression_config"):
        raise StartupError(f"{folder} holds a quantized checkpoint, which Tercet does not support.")
    # The tensors are the truth: a config may state another dtype, or none.
    dtypes = _matrix_dtypes(folder) if with_weights else {str(config.get("dtype", config.get("torch_dtype")))}
    dtype = dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"
    return Checkpoint(folder, architecture, jnp.dtype(dtype))


def _matrix_dtypes(folder: Path) -> set[str]:
    paths = sorted(folder.glob("*.safetensors"))
    if not paths:
        raise StartupError(
            f"{folder} has no .safetensors files. "
            "Tercet does not load .bin or .pt weights, as they are pickles and can run code."
        )
    dtypes = set()
    for path in paths:
        for name, dtype in _matrices(path).items():
            if dtype not in _SAFETENSORS_DTYPES:
                raise StartupError(
                    f"Tensor {name!r} in {path} is {dtype}. Tercet supports bfloat16, float16 and "
                    "float32 weights, and no quantized checkpoints."
                )
            dtypes.add(_SAFETENSORS_DTYPES[dtype])
    return dtypes


def _matrices(path: Path) -> dict[str, str]:
    """The safetensors dtype of each two-dimensional weight in a file."""
    try:
        with safe_open(path, framework="numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: tensor.get_dtype()
                for name, tensor in tensors.items()
                if name.endswith("weight") and len(tensor.get_shape()) == 2
            }
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
