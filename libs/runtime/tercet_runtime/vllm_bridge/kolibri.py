"""Kolibri on transformers' class, with a router that vLLM's Transformers back end does not recognize."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from tercet_kernels.moe import Choices, Router
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.transformers_layers import replace_experts, replace_linears


class _LogitRouter(Router):
    """It adds the bias to the logits, and not to the scores."""

    def choose(self, logits: jax.Array, bias: jax.Array | None = None) -> Choices:
        ranked = logits.astype(jnp.float32) + (0 if bias is None else bias)
        return self.weigh(logits, jax.lax.top_k(ranked, self.top_k)[1])


class KolibriOnTransformers(patches.extend_transformers_backend("kolibri1")):  # type: ignore[misc]
    def create_attention(self, create_dense: Callable[[], None]) -> None:
        create_dense()

    def replace_modules(self) -> None:
        config = self.text_config
        router = _LogitRouter(
            top_k=config.num_experts_per_tok, scoring="sigmoid", renormalizes=config.norm_topk_prob
        )
        for index, layer in enumerate(self.model.layers):
            if hasattr(layer.mlp, "experts"):
                replace_linears(
                    layer.mlp.shared_experts, gate_proj="colwise", up_proj="colwise", down_proj="rowwise"
                )
                replace_experts(layer.mlp, f"model.layers.{index}.mlp", router, activation=config.hidden_act)
        super().replace_modules()
