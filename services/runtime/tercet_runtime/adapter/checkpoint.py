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
_EMBEDDING_NAMES = ("embed_tokens.weight", "embed_in.weight", "wte.weight")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    architecture: str
    dtype: np.dtype[Any]  # Holds every matrix without rounding.


def read_checkpoint(folder: Path, *, with_weights: bool, architecture: str | None = None) -> Checkpoint:
    """An `architecture` of None is the one that config.json names."""
    config = read_config(folder)
    match [architecture] if architecture else config.get("architectures"):
        case [str(model_class), *_]:
            pass
        case _:
            raise StartupError(f"{folder / 'config.json'} names no model class under `architectures`.")
    if config.get("quantization_config") or config.get("compression_config"):
        raise StartupError(f"{folder} holds a quantized checkpoint, which Tercet does not support.")
    # The tensors are the truth: a config may state another dtype, or none.
    dtypes = _matrix_dtypes(folder) if with_weights else {str(config.get("dtype", config.get("torch_dtype")))}
    dtype = dtypes.pop() if dtypes in ({"bfloat16"}, {"float16"}) else "float32"
    return Checkpoint(folder, model_class, jnp.dtype(dtype))


def tensor_files(folder: Path) -> dict[str, Path]:
    """The file that holds each tensor, by the tensor's name."""
    return {name: path for path in sorted(folder.glob("*.safetensors")) for name in _headers(path)}


def find_embedding(folder: Path) -> tuple[Path, str] | None:
    """The file and the name of the token embedding."""
    files = tensor_files(folder)
    return next(((path, name) for name, path in files.items() if name.endswith(_EMBEDDING_NAMES)), None)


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
    headers = _headers(path).items()
    return {name: dtype for name, (dtype, shape) in headers if name.endswith("weight") and len(shape) == 2}


def _headers(path: Path) -> dict[str, tuple[str, list[int]]]:
    """The dtype and shape of each tensor in a file."""
    try:
        with safe_open(path, framework="numpy") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in tensors.items()}
    except (OSError, SafetensorError) as error:
        raise StartupError(f"Cannot read {path}: {error}") from error
