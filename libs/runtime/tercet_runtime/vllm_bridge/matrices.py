"""Finds a model's matrices, and takes them out of their layers for the platform to pack."""

import functools
from collections.abc import Container, Iterator

import torch
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.models.utils import StageMissingLayer

from tercet_platform import Platform
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.linear import PackedMatrixMethod, TercetEmbedding, TercetLinear
from tercet_runtime.vllm_bridge.moe import expert_stacks
from tercet_runtime.vllm_bridge.torch_arrays import take
from tercet_runtime.weight_packing import HostArray, LatentSplit, Split


def matrix_layers(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield the linear layers, token embeddings and LM head, with their names."""
    for name, layer in module.named_modules():
        if isinstance(layer, TercetLinear | TercetEmbedding) or type(layer) is torch.nn.Linear:
            yield name, layer


def matrix_parameters(module: torch.nn.Module) -> list[torch.nn.Parameter]:
    stacks = (stack for _, stack in expert_stacks(module))
    return [*(layer.weight for _, layer in matrix_layers(module)), *stacks]


def tower_layers(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the names of the modules that make up the vision tower, with what projects its output."""
    modules = dict(module.named_modules())
    names = (name for name in patches.tower_names(module) if name in modules)
    return tuple(name for name in names if not isinstance(modules[name], StageMissingLayer))


def tower_modules(module: torch.nn.Module) -> set[torch.nn.Module]:
    return {each for name in tower_layers(module) for each in module.get_submodule(name).modules()}


def split_layers(module: torch.nn.Module) -> dict[torch.nn.Module, Split]:
    """Return the layers whose weights are split by head: MLA's `kv_b_proj`, and any that names a `split`."""
    named = {layer: layer.split for _, layer in matrix_layers(module) if hasattr(layer, "split")}
    return named | {
        layer.kv_b_proj: LatentSplit(layer.qk_nope_head_dim, layer.v_head_dim)
        for layer in module.modules()
        if isinstance(layer, MLAAttention)
    }


def parameter_name(name: str, matrices: Container[str]) -> str:
    """Return the parameter behind a name in `ModuleWeights`, where a matrix has its layer's name."""
    return f"{name}.weight" if name in matrices and not name.endswith("_weight") else name


def take_matrices(module: torch.nn.Module, platform: Platform) -> dict[str, tuple[HostArray, Split | None]]:
    """Remove the matrices from their layers and return them. Tied layers share the first one's name."""
    splits = split_layers(module)
    users: dict[torch.nn.Parameter, list[tuple[str, torch.nn.Module]]] = {}
    for name, layer in matrix_layers(module):
        users.setdefault(layer.weight, []).append((name, layer))
    matrices: dict[str, tuple[HostArray, Split | None]] = {}
    for weight, named_layers in users.items():
        name, first = named_layers[0]
        matrices[name] = take(weight), splits.get(first)
        for _, layer in named_layers:
            # Some layers read their weight's dtype, to learn that of the activations.
            del layer.weight
            layer.weight = torch.empty(0, dtype=getattr(torch, platform.dtype.name))
            if type(layer) is torch.nn.Linear:
                patches.replace_forward(layer, functools.partial(_torch_linear, PackedMatrixMethod(name)))
            else:
                layer.use_packed_matrix(name)
    return matrices | {name: (take(stack), None) for name, stack in expert_stacks(module)}


def _torch_linear(method: PackedMatrixMethod, layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    return method.apply(layer, x, layer.bias)
