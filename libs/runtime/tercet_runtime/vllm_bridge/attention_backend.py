"""The attention back end that vLLM's layers are built with. It calls the platform's paged attention."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType

from tercet_kernels.chunked_attention import split_into_chunks
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.fusion import Rotated, origin_of
from tercet_runtime.vllm_bridge.kv_cache_scales import CacheScales
from tercet_runtime.vllm_bridge.trace_context import current_trace

# An MLA layer passes these too. They are read from the layer instead.
_LATENT_SHAPES = (
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "qk_head_dim",
    "v_head_dim",
    "kv_b_proj",
    "q_pad_num_heads",
)


class TercetAttentionBackend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["TercetAttentionImpl"]:
        return TercetAttentionImpl

    @staticmethod
    def get_builder_cls() -> Any:
        """A layer with a mask of its own extends the builder, which Tercet never calls."""
        return AttentionMetadataBuilder

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= head_size


class NoLatentPrefill:
    """A placeholder for the prefill back end that vLLM builds for an MLA layer. Tercet never calls it."""

    def __init__(self, **_: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"


class TercetAttentionImpl(AttentionImpl):  # type: ignore[misc]
    """One layer's attention. Building it refuses any setting that the kernels cannot honour."""

    is_sparse = False
    # `bind_attention` sets these.
    kernel: Callable[..., tuple[jax.Array, jax.Array]]
    cache_index: int
    chunk_size: int | None = None
    cache_owner: torch.nn.Module | None = None  # The earlier layer whose cache this one attends to.
    sees_ahead = False  # Whether the tokens of an image see each other in both directions.
    is_shared = False  # Whether it is another's `cache_owner`.
    # A trace swaps the sinks inside the module that owns them, so they must be looked up there.
    find_sinks: Callable[[], torch.Tensor] | None = None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **extras: Any,
    ) -> None:
        model_config = get_current_vllm_config().model_config
        is_latent = "kv_lora_rank" in extras
        extras = {name: value for name, value in extras.items() if name not in _LATENT_SHAPES}
        if sliding_window is not None and sliding_window >= model_config.max_model_len:
            sliding_window = None
        options = {
            "window": sliding_window,
            "soft_cap": logits_soft_cap or None,
            "sinks": extras.pop("sinks", None),
            "alibi_slopes": alibi_slopes,
        }
        # The kernel's keyword arguments, besides the scale.
        self.options = {name: value for name, value in options.items() if value is not None}
        is_encoder = attn_type == AttentionType.ENCODER_ONLY and model_config.runner_type == "pooling"
        features = {
            f"{attn_type} attention": attn_type != AttentionType.DECODER and not is_encoder,
            "more than a window in an encoder's attention": is_encoder and self.options.keys() - {"window"},
            "latent attention with a shared cache": is_latent and kv_sharing_target_layer_name,
            "latent attention in a window": is_latent and self.options,
            **{f"attention {name}": value is not None for name, value in extras.items()},
        }
        refuse_features(model_config.architecture, features)
        self.max_model_len: int = model_config.max_model_len
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *_: Any,
        output: torch.Tensor,
        **__: Any,
    ) -> torch.Tensor:
        trace, index = current_trace.get(), self.cache_index
        if self.is_shared:
            trace.shared_entries[index] = key, value
        elif self.cache_owner:  # It writes the owner's entries again, so that no kernel need know of sharing.
            key, value = trace.shared_entries[index]
        platform, layout = trace.platform, trace.layouts[index]
        if self.chunk_size:
            layout = split_into_chunks(layout, self.chunk_size, platform.block_size)
        scales, state = CacheScales(self.cache_owner or layer), (trace.cache[index], layout)
        options, value_size = self._kernel_options(layer), value.shape[-1]
        if value_size < self.head_size:  # Narrow values are cached with zeros after them.
            value = torch.nn.functional.pad(value, (0, self.head_size - value_size))
        if platform.rotary_attention and (inputs := self._before_rotation(query, key, value, scales)):
            out, cache = platform.rotary_attention(*inputs, *state, num_heads=self.num_heads, **options)
        else:
            out, cache = self.kernel(*scales.apply(*jax_view((query, key, value))), *state, **options)
        trace.cache[index] = cache
        trace.attended.add(index)
        return output.copy_(torch_view(scales.restore(out[..., :value_size])))

    def _kernel_options(self, layer: torch.nn.Module) -> dict[str, Any]:
        options = self.options | {"scale": self.scale}
        if self.find_sinks:
            options["sinks"] = jax_view(self.find_sinks())
        if self.sees_ahead and (key_ends := current_trace.get().key_ends) is not None:
            options["key_ends"] = key_ends
        if "alibi_slopes" in options:
            options["alibi_slopes"] = jax_view(layer.alibi_slopes)
        return options

    def _before_rotation(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scales: CacheScales
    ) -> tuple[jax.Array, ...] | None:
        """Return `rotary_attention`'s qkv, cos and sin, if query and key come straight from one rotation."""
        if self.is_shared or self.cache_owner:  # Its keys must have the same bits each time they are written.
            return None
        q, k = origin_of(query, Rotated), origin_of(key, Rotated)
        if not (q and k and q.is_by_token and k.is_by_token and q.angles is k.angles):
            return None
        *leading, width = q.angles[0].shape
        if width != self.head_size:
            return None
        # Joined in the shape in which they were split, they are the projection itself, so XLA copies nothing.
        qkv = jnp.concatenate([x.reshape(*leading, -1) for x in scales.apply(q.x, k.x, jax_view(value))], -1)
        cos, sin = (table.reshape(-1, width) for table in q.angles)
        return qkv.reshape(len(cos), -1, width), cos, sin
