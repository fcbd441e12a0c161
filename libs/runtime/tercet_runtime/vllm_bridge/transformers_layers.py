"""Layers for the families that run on transformers' classes because vLLM's are written for GPUs.

vLLM's Transformers back end builds such a class, and replaces the layers that it recognizes. It would give
these families' experts a plain SiLU, and split projections among the shards that each needs whole.
"""

from typing import Any

import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.distributed import get_tensor_model_parallel_world_size, tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.transformers import moe
from vllm.model_executor.models.transformers.utils import replace_linear_class
from vllm.model_executor.utils import set_weight_attrs

from tercet_kernels.moe import Router


def replace_linears(parent: torch.nn.Module, **styles: str) -> None:
    """Replace `parent`'s own linear layers. Each is replicated, unless given a style of vLLM's."""
    for name, layer in parent.named_children():
        if type(layer) is torch.nn.Linear:
            setattr(parent, name, replace_linear_class(layer, styles.get(name, "replicate")))


def replace_experts(block: Any, prefix: str, router: Router, **activation: Any) -> None:
    """Replace an MoE block's router and experts. Its shared experts must already be vLLM's layers."""
    num_experts, hidden_size, inner_size = block.experts.down_proj.shape
    block.gate = ExpertRouter(block.gate, router)
    block.experts = FusedMoEFactory(
        num_experts,
        router.top_k,
        hidden_size,
        inner_size,
        prefix=f"{prefix}.experts",
        reduce_results=False,
        runner_cls=moe.TransformersMoERunner,
        runner_args={"moe_state": moe.TransformersMoEState()},
        routed_experts_cls=moe.TransformersRoutedExperts,
        **activation,
    )
    block.shared_experts.down_proj.reduce_results = False
    if get_tensor_model_parallel_world_size() > 1:  # One sum over the shards serves both kinds of expert.
        block.register_forward_hook(lambda _, __, total: tensor_model_parallel_all_reduce(total))


class ExpertRouter(ReplicatedLinear):  # type: ignore[misc]
    """Stands in for a router of transformers'. It chooses by biased scores, or else by token id."""

    def __init__(self, original: Any, router: Router) -> None:
        num_experts, hidden_size = original.weight.shape
        super().__init__(hidden_size, num_experts, bias=False, return_bias=False)
        self._router = router
        table = getattr(original, "tid2eid", None)
        self.e_score_correction_bias = _vector(num_experts) if table is None else None
        # In floats, like every other parameter. They hold an expert's number exactly.
        self.tid2eid = None if table is None else _vector(table.numel())
        if table is not None:
            set_weight_attrs(self.tid2eid, {"weight_loader": self._load_table})

    def _load_table(self, table: torch.nn.Parameter, stored: torch.Tensor) -> None:
        table.data.view(len(stored), self._router.top_k).copy_(stored)

    def forward(
        self, hidden: torch.Tensor, token_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        logits = super().forward(hidden.view(-1, self.input_size))
        if self.tid2eid is None:
            choices = self._router.choose(jax_view(logits), jax_view(self.e_score_correction_bias))
        else:
            table = jax_view(self.tid2eid).reshape(-1, self._router.top_k)
            experts = table[jax_view(token_ids).reshape(-1)].astype(jnp.int32)
            choices = self._router.weigh(jax_view(logits), experts)
        return logits, torch_view(choices.weights), torch_view(choices.experts)


def _vector(size: int) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.empty(size, dtype=torch.float32), requires_grad=False)
