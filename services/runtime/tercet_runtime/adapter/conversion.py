"""Turns a built vLLM model into JAX arrays and plain functions of them."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torchax
import vllm.ir
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from tercet_kernels.layout import TokenLayout
from tercet_runtime.adapter import layers
from tercet_runtime.adapter.construction import BuiltModel, matrix_layers
from tercet_runtime.adapter.errors import UnsupportedFeatureError
from tercet_runtime.adapter.rotary import tabulate_rotary_embeddings
from tercet_runtime.model import KVCache, Model
from tercet_runtime.platforms import Platform
from tercet_serving.errors import StartupError

type Place = Callable[[np.ndarray[Any, Any]], Any]

# A trace swaps tracers into the module and switches torchax's one environment on.
_trace_lock = threading.Lock()


class ModuleWeights(NamedTuple):
    """Both by their names in the module."""

    matrices: dict[str, Any]  # In the platform's packing.
    tensors: dict[str, jax.Array]  # Norms, biases and tables.


def to_jax(built: BuiltModel, platform: Platform, place: Place) -> Model:
    """Moves each weight out of the module, through `place`, and frees torch's copy."""
    architecture, module, config = built
    model_config = config.model_config
    _refuse_layers_without_kernels(module, architecture)
    tabulate_rotary_embeddings(module, architecture, model_config.max_model_len, model_config.dtype)
    layers.route_row_operations(module, platform.kernels)
    attention_layers = layers.route_attention(module, platform.kernels)
    weights = ModuleWeights(_take_matrices(module, platform, place), _take_tensors(module, place))
    traced = _TracedModule(module, architecture)
    return Model(
        architecture=architecture,
        vocab_size=model_config.get_vocab_size(),
        max_model_len=model_config.max_model_len,
        attention_layers=attention_layers,
        weights=weights,
        forward=traced.hidden_states,
        logits=traced.logits,
    )


class _TracedModule(torch.nn.Module):  # type: ignore[misc]
    """Runs a module's methods on JAX values."""

    def __init__(self, module: torch.nn.Module, architecture: str) -> None:
        super().__init__()
        self.inner = module
        self._architecture = architecture

    def hidden_states(
        self, weights: ModuleWeights, cache: KVCache, token_ids: jax.Array, layout: TokenLayout
    ) -> tuple[jax.Array, KVCache]:
        call = layers.Call(weights.matrices, len(token_ids), layout.num_tokens, layout, list(cache))
        return self._trace(self.inner, weights.tensors, call, token_ids, layout.positions), call.cache

    def logits(self, weights: ModuleWeights, hidden: jax.Array, num_rows: jax.Array) -> jax.Array:
        call = layers.Call(weights.matrices, len(hidden), num_rows, layout=None, cache=[])
        return self._trace(self.inner.compute_logits, weights.tensors, call, hidden).astype(jnp.float32)

    def forward(self, method: Callable[..., torch.Tensor], *args: torch.Tensor) -> torch.Tensor:
        """`functional_call` runs only this."""
        return method(*args)

    def _trace(
        self,
        method: Callable[..., torch.Tensor],
        tensors: dict[str, jax.Array],
        call: layers.Call,
        *args: jax.Array,
    ) -> jax.Array:
        token = layers.current_call.set(call)
        try:
            with _trace_lock, torchax.default_env(), torch.no_grad(), vllm.ir.enable_torch_wrap(False):
                state = {f"inner.{name}": torch_view(array) for name, array in tensors.items()}
                inputs = [torch_view(jnp.asarray(array)) for array in args]
                return jax_view(torch.func.functional_call(self, state, (method, *inputs)))
        except (torchax.tensor.OperatorNotFound, jax.errors.ConcretizationTypeError) as error:
            reason = str(error).splitlines()[0]
            raise StartupError(f"{self._architecture} cannot be traced for JAX: {reason}") from error
        finally:
            layers.current_call.reset(token)


def _refuse_layers_without_kernels(module: torch.nn.Module, architecture: str) -> None:
    routed = {layer for _, layer in matrix_layers(module)}
    for layer in module.modules():
        is_other_attention = isinstance(layer, AttentionLayerBase) and (
            type(layer) is not Attention or layer.head_size_v != layer.head_size
        )
        has_matrix = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
        is_other_matrix = has_matrix and layer not in routed and not isinstance(layer, torch.nn.Embedding)
        if is_other_attention or is_other_matrix:
            raise UnsupportedFeatureError(architecture, f"a kind of {type(layer).__name__} layer")


def _take_matrices(module: torch.nn.Module, platform: Platform, place: Place) -> dict[str, Any]:
    """Tied layers share one matrix, under the name of the first."""
    users: dict[torch.nn.Parameter, list[tuple[str, torch.nn.Module]]] = {}
    for name, layer in matrix_layers(module):
        users.setdefault(layer.weight, []).append((name, layer))
    matrices = {}
    for weight, named_layers in users.items():
        name = named_layers[0][0]
        matrices[name] = jax.tree.map(place, platform.kernels.pack_weight(_take(weight)))
        for _, layer in named_layers:
            del layer.weight
            layer.quant_method = layers.KernelMatrix(platform.kernels, name, platform.dtype)
    return matrices


def _take_tensors(module: torch.nn.Module, place: Place) -> dict[str, jax.Array]:
    return {
        name: place(_take(tensor)) for name, tensor in (*module.named_parameters(), *module.named_buffers())
    }


def _take(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The tensor's memory as an array. The tensor is left empty, whoever else refers to it."""
    data, tensor.data = tensor.data, torch.empty(0, dtype=tensor.dtype)
    if data.dtype == torch.bfloat16:  # NumPy has no type of its own for it.
        return data.view(torch.int16).numpy().view(jnp.bfloat16)
    return data.numpy()
