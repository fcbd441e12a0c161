"""Linear layers, embeddings and the SiLU gate, on the platform's kernels.

GELU joins the matmul before it (`fusion.py`). Other activations work on one element at a time, and
torchax lowers them to XLA.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.activation import NewGELU, SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from tercet_kernels.reference import GeluForm
from tercet_platform.meshes import MODEL_AXIS
from tercet_runtime.lora import LoraBatch
from tercet_runtime.vllm_bridge.collectives import gather_columns, own_columns
from tercet_runtime.vllm_bridge.fusion import Multiplied, Normed, apply_to_rows, origin_of, set_origin
from tercet_runtime.vllm_bridge.trace_context import current_trace


@dataclass(frozen=True)
class PackedMatrixMethod:
    """A layer's `quant_method` once its matrix has been packed, and is an argument of the trace."""

    name: str  # In `ModuleWeights.matrices`.

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        source, norm = origin_of(x, Normed) or (jax_view(x), None)
        matmul = functools.partial(self._multiply_output_rows, norm=norm)
        if bias is None and isinstance(layer, ParallelLMHead):
            bias = layer.bias  # A model class may load one, and then not pass it.
        if bias is not None and (bias.ndim, bias.dtype) == (1, x.dtype):
            matmul, bias = functools.partial(matmul, bias=jax_view(bias)), None
        product = set_origin(apply_to_rows(source, matmul), Multiplied(source, matmul))
        return product if bias is None else product + bias

    def embedding(self, layer: torch.nn.Module, token_ids: torch.Tensor) -> torch.Tensor:
        trace = current_trace.get()
        rows = trace.platform.embed(trace.matrices[self.name], jax_view(token_ids).reshape(-1))
        return torch_view(rows.astype(trace.platform.dtype).reshape(*token_ids.shape, -1))

    def _multiply_output_rows(self, rows: jax.Array, num_rows: jax.Array, **options: Any) -> jax.Array:
        trace = current_trace.get()
        adapters, wanted = trace.adapters, trace.rows_to_multiply(len(rows))
        if wanted is None:
            return self._multiply(rows, num_rows, adapters, **options)
        if "addend" in options:
            options["addend"] = options["addend"][wanted.order]
        adapters = adapters and adapters._replace(lora_slots=adapters.lora_slots[wanted.order])
        return self._multiply(rows[wanted.order], wanted.num_rows, adapters, **options)[wanted.places]

    def _multiply(
        self, rows: jax.Array, num_rows: jax.Array, adapters: LoraBatch | None, *, norm: Any, **options: Any
    ) -> jax.Array:
        trace = current_trace.get()
        platform, packed = trace.platform, trace.matrices[self.name]
        has_adapters = adapters is not None and self.name in adapters.layers
        if "bias" in options or "gelu" in options:
            if has_adapters or "gated" in options:
                return _finish(self._multiply(rows, num_rows, adapters, norm=norm), num_rows, **options)
            return platform.biased_matmul(rows, packed, num_rows, norm=norm, **options)
        if adapters is None or not has_adapters:
            return platform.fused_matmul(rows, packed, num_rows, norm=norm, **options)
        # An adapter's product is added before the gate, so the LoRA kernel absorbs what follows the matmul.
        bank, index, widths = adapters.layers[self.name]
        inputs = platform.fused_matmul(rows, packed, num_rows, norm=norm), rows, bank, adapters.lora_slots
        return platform.add_low_rank(*inputs, num_rows, layer=index, widths=widths, norm=norm, **options)


def _finish(
    product: jax.Array,
    num_rows: jax.Array,
    *,
    bias: jax.Array | None = None,
    gelu: GeluForm | None = None,
    gated: bool = False,
    addend: jax.Array | None = None,
) -> jax.Array:
    """Apply a matmul's options one by one, where no kernel has them all."""
    platform = current_trace.get().platform
    product = product if bias is None else product + bias
    product = platform.gelu(product, gelu, num_rows) if gelu else product
    product = platform.silu_and_mul(product, num_rows) if gated else product
    return product if addend is None else product + addend


class _ShardedVocabularyMethod(PackedMatrixMethod):
    """Makes one tensor shard of an embedding or an LM head look like the whole."""

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return gather_columns(super().apply(layer, x, bias))

    def embedding(self, layer: torch.nn.Module, token_ids: torch.Tensor) -> torch.Tensor:
        shard, row = jnp.divmod(jax_view(token_ids), layer.num_embeddings_per_partition)
        rows = jax_view(super().embedding(layer, torch_view(row)))
        is_own = shard == jax.lax.axis_index(MODEL_AXIS)
        # All terms but one are zero, so the order of this sum does not matter.
        return torch_view(jax.lax.psum(jnp.where(is_own[..., None], rows, 0), MODEL_AXIS))


class TercetLinear(LinearBase):  # type: ignore[misc]
    def use_packed_matrix(self, name: str) -> None:
        self.quant_method = PackedMatrixMethod(name)


class TercetRowParallelLinear(RowParallelLinear):  # type: ignore[misc]
    """vLLM's would index a whole input by its TP rank, which a trace for all shards does not have."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._takes_whole_input = self.tp_size > 1 and not self.input_is_parallel
        self.input_is_parallel: bool = self.input_is_parallel or self._takes_whole_input

    def forward(self, input_: torch.Tensor) -> Any:
        return super().forward(own_columns(input_) if self._takes_whole_input else input_)


class TercetEmbedding(VocabParallelEmbedding):  # type: ignore[misc]
    tp_size: int

    def use_packed_matrix(self, name: str) -> None:
        self.quant_method = (_ShardedVocabularyMethod if self.tp_size > 1 else PackedMatrixMethod)(name)
        self.tp_size = 1  # The method has already joined the shards' results.


class TercetLMHead(ParallelLMHead):  # type: ignore[misc]
    def add_bias(self) -> None:
        self._register_bias()


class TercetSiluAndMul(SiluAndMul):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if product := origin_of(x, Multiplied):
            return apply_to_rows(product.x, functools.partial(product.matmul, gated=True))
        return apply_to_rows(jax_view(x), current_trace.get().platform.silu_and_mul)


class TercetNewGELU(NewGELU):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """vLLM's spells the formula out, which a matmul could not absorb."""
        return torch.nn.functional.gelu(x, approximate="tanh")
