"""The attention back end that vLLM's layers are built with. It only vets their settings."""

from typing import Any, NoReturn

from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from tercet_runtime.adapter.errors import UnsupportedFeatureError
from tercet_serving.errors import StartupError


class TercetAttentionBackend(AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["AttentionSettings"]:
        return AttentionSettings


class AttentionSettings(AttentionImpl):  # type: ignore[misc]
    """Receives all that a model asks of an attention layer, and refuses what the kernels cannot do."""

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
        features = {
            "ALiBi": alibi_slopes is not None,
            "a soft cap on attention scores": bool(logits_soft_cap),
            f"{attn_type} attention": attn_type != AttentionType.DECODER,
            "a cache shared between layers": kv_sharing_target_layer_name is not None,
            **{f"attention {name}": value is not None for name, value in extras.items()},
        }
        for feature, is_used in features.items():
            if is_used:
                raise UnsupportedFeatureError(model_config.architecture, feature)
        if sliding_window is not None and sliding_window < model_config.max_model_len:
            raise StartupError(
                f"{model_config.architecture} uses a sliding window of {sliding_window} tokens, which Tercet "
                f"does not support. With --max-model-len {sliding_window} the window has no effect."
            )
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError("attention layers are routed to the platform's kernel")
