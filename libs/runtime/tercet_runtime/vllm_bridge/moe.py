"""Mixture-of-experts (MoE) layers, on the platform's grouped matmul."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.transformers.moe import TransformersMoERunner

from tercet_kernels.moe import SCORINGS, Choices, Groups, Router, mix_in_passes
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.expert_parallel import ExpertGroup
from tercet_runtime.vllm_bridge.fma_barrier import rounded
from tercet_runtime.vllm_bridge.trace_context import current_trace

_STACKS = ("w13_weight", "w2_weight")  # The gate and up projections together, and the down projection.


def _clamped_swiglu(x: jax.Array) -> jax.Array:
    """gpt-oss's activation, whose gate and up columns alternate."""
    gate, up = jnp.minimum(x[:, ::2], 7), jnp.clip(x[:, 1::2], -7, 7)
    return (up + 1) * gate * jax.nn.sigmoid(1.702 * gate)


def _clamp_halves(x: jax.Array, limit: float) -> jax.Array:
    """Bound the gate from above, and the up projection on both sides."""
    gate, up = jnp.split(x, 2, axis=1)
    return jnp.concatenate([jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)], axis=1)


def _shifted_swiglu(x: jax.Array, alpha: float, beta: float) -> jax.Array:
    """gpt-oss's activation with other constants, on a gate and then an up projection."""
    gate, up = jnp.split(x, 2, axis=1)
    return (up + beta) * gate * jax.nn.sigmoid(alpha * gate)


def _geglu(x: jax.Array, *, approximate: bool) -> jax.Array:
    gate, up = jnp.split(x, 2, axis=1)
    return jax.nn.gelu(gate, approximate=approximate) * up


_SHIFTED_SWIGLU = "swigluoai_uninterleave"
_CLAMPABLE = ("silu", _SHIFTED_SWIGLU)
# By vLLM's names. SiLU is the platform's own kernel.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swigluoai": _clamped_swiglu,
    "gelu": functools.partial(_geglu, approximate=False),
    "gelu_tanh": functools.partial(_geglu, approximate=True),
    "relu2_no_mul": lambda x: jnp.square(jax.nn.relu(x)),
}


def expert_stacks(module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """Yield the experts' stacked weights [experts, N, K], with their names."""
    for name, layer in module.named_modules():
        if isinstance(layer, TercetRoutedExperts):
            yield from ((f"{name}.{stack}", getattr(layer, stack)) for stack in _STACKS)


def count_experts(module: torch.nn.Module) -> int:
    """Return the most routed experts that any layer has, on all devices together."""
    layers = (layer for layer in module.modules() if isinstance(layer, TercetRoutedExperts))
    return max((layer.global_num_experts for layer in layers), default=0)


def is_expert_stack(name: str) -> bool:
    return name.rpartition(".")[2] in _STACKS


def bind_experts(module: torch.nn.Module, architecture: str) -> None:
    """Point each MoE layer at its packed weights. Call it after `take_matrices`."""
    for name, layer in module.named_modules():
        if isinstance(layer, MoERunner):
            _refuse_variants(layer, architecture)
            layer.routed_experts.use_packed_stacks(f"{name}.routed_experts")


def _refuse_variants(runner: MoERunner, architecture: str) -> None:
    experts = runner.routed_experts
    activation, is_custom = experts.activation.value, experts.custom_routing_function is not None
    features = {
        f"experts with the activation {activation}": activation not in (*_CLAMPABLE, *_ACTIVATIONS),
        f"{experts.scoring_func} routing": experts.scoring_func not in SCORINGS and not is_custom,
        "experts with clamped activations": experts.swiglu_limit is not None and activation not in _CLAMPABLE,
        # Only a plain matrix can be applied to each tensor shard's term before they are summed.
        "experts in a latent space with a norm or a bias": (up := runner.routed_output_transform) is not None
        and not (isinstance(up, ReplicatedLinear) and up.bias is None),
        "routing by token id": experts.hash_indices_table is not None,
        "zero experts other than the identity": getattr(runner.router, "zero_expert_type", "identity")
        != "identity",
    }
    refuse_features(architecture, features)


class TercetRoutedExperts(RoutedExperts):  # type: ignore[misc]
    def use_packed_stacks(self, name: str) -> None:
        self._packed_name = name
        for stack in _STACKS:
            delattr(self, stack)
        self._expert_map = self.expert_mask = None  # They describe shard 0, and all shards run one trace.

    def run(self, x: jax.Array, choices: Choices) -> jax.Array:
        """Return each token's weighted sum over its chosen experts, or this tensor shard's term of it."""
        trace = current_trace.get()
        group = ExpertGroup(trace.platform.meshes.parallelism, self.global_num_experts)
        first, num_own = group.first_own_expert(), group.experts_each

        def mix(x: jax.Array, choices: Choices, num_tokens: jax.Array) -> jax.Array:
            groups = Groups(choices.experts, num_own, num_tokens)
            rows, weights = groups.spread(x), choices.weights
            if self.apply_router_weight_on_input:
                rows, weights = (rows * groups.sort(weights)[:, None]).astype(x.dtype), jnp.ones_like(weights)
            return groups.join(self._run_groups(rows, groups), weights, rounded).astype(x.dtype)

        if group.num_ranks == 1:
            return mix(x, choices._replace(experts=choices.experts - first), trace.num_rows)
        # A pass reads the weights again, so it takes at least as many tokens as make that worthwhile.
        pass_tokens = max(len(x), num_own * trace.platform.doubling_tokens)
        is_real = (jnp.arange(len(x)) < trace.num_rows)[:, None]
        x, weights, experts = group.dispatch((x, choices.weights, jnp.where(is_real, choices.experts, -1)))
        return group.combine(mix_in_passes(mix, x, Choices(weights, experts - first), num_own, pass_tokens))

    def _run_groups(self, rows: jax.Array, groups: Groups) -> jax.Array:
        """Pass each group of rows through its expert's MLP."""
        inner = self._project("w13", rows, groups)
        if self.swiglu_limit is not None:
            inner = _clamp_halves(inner, self.swiglu_limit)
        if (name := self.activation.value) == "silu":
            inner = current_trace.get().platform.silu_and_mul(inner, groups.num_rows)
        elif name == _SHIFTED_SWIGLU:
            constants = self.swiglu_alpha or 1.0, self.swiglu_beta or 0.0
            inner = _shifted_swiglu(inner.astype(jnp.float32), *constants).astype(inner.dtype)
        else:
            inner = _ACTIVATIONS[name](inner.astype(jnp.float32)).astype(inner.dtype)
        return self._project("w2", inner, groups)

    def _project(self, stack: str, rows: jax.Array, groups: Groups) -> jax.Array:
        trace = current_trace.get()
        packed = trace.matrices[f"{self._packed_name}.{stack}_weight"]
        product = trace.platform.grouped_matmul(rows, packed, groups.sizes)
        bias = getattr(self, f"{stack}_bias", None)
        return product if bias is None else product + jax_view(bias)[groups.experts]


class TercetMoERunner(MoERunner):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        settings = get_current_vllm_config().model_config.hf_text_config
        self._is_greedy = getattr(settings, "topk_method", None) == "greedy"

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> Iterable[str]:
        """Also load a routing bias that is stored among the experts, which vLLM would skip."""

        def without_bias() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in weights:
                if name == patches.ROUTING_BIAS and (bias := getattr(self.routed_experts, name)) is not None:
                    bias.weight_loader(bias, tensor)
                else:
                    yield name, tensor

        return super().load_weights(without_bias())

    def forward(self, hidden_states: torch.Tensor, router_logits: torch.Tensor, **_: Any) -> torch.Tensor:
        experts = self.routed_experts
        if self.gate is not None:
            router_logits, *_bias = self.gate(hidden_states)
        if choose := experts.custom_routing_function:
            chosen = choose(
                hidden_states=hidden_states,
                gating_output=router_logits,
                topk=experts.top_k,
                renormalize=experts.renormalize,
            )
            return self.run_experts(hidden_states, Choices(*map(jax_view, chosen)))
        bias = jax_view(experts.e_score_correction_bias)
        # vLLM would choose within groups even under `greedy`. A router with a bias ignores `topk_method`.
        is_grouped = experts.use_grouped_topk and not (self._is_greedy and bias is None)
        router = Router(
            top_k=experts.top_k,
            scoring=experts.scoring_func,
            renormalizes=experts.renormalize,
            scale=experts.routed_scaling_factor,
            num_groups=experts.num_expert_group if is_grouped else 1,
            top_groups=experts.topk_group if is_grouped else 1,
        )
        return self.run_experts(hidden_states, router.choose(jax_view(router_logits), bias))

    def run_experts(self, hidden_states: torch.Tensor, choices: Choices) -> torch.Tensor:
        """Return each token's weighted sum over its chosen experts, plus the shared experts' output."""
        config = self.moe_config
        choices = choices._replace(weights=choices.weights * self.routed_scaling_factor)
        routed, _ = self.apply_routed_input_transform(hidden_states)  # To a latent space, if it has one.
        total = self.apply_routed_output_transform(
            torch_view(self.routed_experts.run(jax_view(routed), choices))
        )
        if self.shared_experts is not None:
            total = total + patches.call_shared_experts(self.shared_experts, hidden_states)
        if config.tp_size * config.ep_size > 1 and not config.skip_final_all_reduce:
            total = tensor_model_parallel_all_reduce(total)
        if isinstance(self.router, ZeroExpertRouter):  # Ids past the real experts' stand for the identity.
            share = choices.total_weight_from(self.router.num_logical_experts)
            total = total + hidden_states * torch_view(share[:, None]).to(hidden_states.dtype)
        return total


class TercetTransformersMoERunner(TransformersMoERunner):  # type: ignore[misc]
    """transformers' MoE blocks have already chosen the experts when they call this layer."""

    def forward(
        self, hidden_states: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        return self.run_experts(hidden_states, Choices(jax_view(topk_weights), jax_view(topk_ids)))
