"""Chooses the quantization scheme for each of a model's matrices."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from tercet_common.errors import StartupError
from tercet_common.layer_names import is_router, spellings
from tercet_common.quantization_rules import Rules
from tercet_kernels.quantized import FLOAT8, INT4, INT8
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint
from tercet_runtime.platforms.flags import quantization_rules_of
from tercet_runtime.quantization.targets import EMBEDDING, LINEAR, QuantizationConfig
from tercet_runtime.vllm_bridge.matrices import matrix_layers, split_layers, tower_modules
from tercet_runtime.vllm_bridge.moe import expert_stacks

_SCHEMES = {
    "int8": Scheme(INT8),
    "fp8": Scheme(FLOAT8),
    "int4": Scheme(INT4, 32, has_zeros=True, scale=np.dtype(jnp.bfloat16)),
}
# The few layers that follow a pooling are spared, as routers are.
_POOLING_HEAD = re.compile(r"(classifier|score|pooling|sentence_layers|bert\.pooler)\b")
# For each of vLLM's fused layers, the name that a checkpoint gives its first part.
_STORED_NAMES = {
    "qkv_proj": "q_proj",
    "gate_up_proj": "gate_proj",
    "fused_qkv_a_proj": "q_a_proj",
    "routed_experts.w13_weight": "0.gate_proj",
    "routed_experts.w2_weight": "0.down_proj",
}
_MAX_NAMES_SHOWN = 12


class _Matrix(NamedTuple):
    name: str  # In `ModuleWeights`.
    layers: list[str]  # The names of the layers that share it.
    kind: str = LINEAR
    is_vocabulary: bool = False
    is_of_tower: bool = False


def choose_schemes(module: torch.nn.Module, checkpoint: Checkpoint, platform: Platform) -> dict[str, Scheme]:
    """Return the scheme of each matrix that is to be quantized. Call it before `take_matrices`.

    For a checkpoint that was read without tensors, the schemes in its config.json are included.
    """
    matrices, rules = list(_matrices(module)), quantization_rules_of(platform)
    _check_rules(rules, matrices)
    assumed = None if checkpoint.tensors else checkpoint.quant_config
    schemes = {}
    for each in matrices:
        # Like a router, a tower is quantized only by a rule that names it.
        is_spared = each.is_of_tower or is_router(each.name) or bool(_POOLING_HEAD.match(each.name))
        asked = rules.scheme_for(each.layers, is_vocabulary=each.is_vocabulary, is_router=is_spared)
        if scheme := (assumed and not is_spared and _configured_scheme(each, assumed)) or _SCHEMES.get(asked):
            schemes[each.name] = scheme
    return schemes


def _check_rules(rules: Rules, matrices: list[_Matrix]) -> None:
    names = [name for each in matrices for name in each.layers]
    for rule in rules.rules:
        if not rule.matches(names):
            examples = [name for name in names if not re.search(r"\.[1-9]\d*\.", name)]
            raise StartupError(
                f"--quantization-rules {str(rule)!r} matches the whole name of no layer. "
                f"The layers have names such as {', '.join(examples[:_MAX_NAMES_SHOWN])}."
            )


def _matrices(module: torch.nn.Module) -> Iterator[_Matrix]:
    """Yield the matrices that can be quantized. Those that are split by head, as MLA's are, cannot."""
    splits, of_tower = split_layers(module), tower_modules(module)
    by_weight: dict[torch.nn.Parameter, _Matrix] = {}
    for name, layer in matrix_layers(module):
        if layer not in splits:
            is_vocabulary = isinstance(layer, VocabParallelEmbedding)
            kind = EMBEDDING if is_vocabulary and not isinstance(layer, ParallelLMHead) else LINEAR
            matrix = _Matrix(name, [], kind, is_vocabulary, layer in of_tower)
            by_weight.setdefault(layer.weight, matrix).layers.append(name)
    yield from by_weight.values()
    for name, _ in expert_stacks(module):
        yield _Matrix(name, [name.rpartition(".routed_experts.")[0]])


def _configured_scheme(matrix: _Matrix, quant_config: QuantizationConfig) -> Scheme | None:
    parts = (
        matrix.name.removesuffix(own) + stored
        for own, stored in _STORED_NAMES.items()
        if matrix.name.endswith(own)
    )
    names = [each for name in (*parts, matrix.name) for each in spellings(name)]
    if any(quant_config.ignores(name, matrix.kind) for name in names):
        return None
    targets = filter(None, (quant_config.target_of(name, matrix.kind) for name in names))
    return next((target.scheme for target in targets), None)
