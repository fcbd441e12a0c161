"""For each family, the format of its views, and how its tower is called on them.

vLLM's own entry points read the values of an image's grid, which a trace does not have. So each family calls
the same layers with the arrays that `vision/views.py` has worked out on the host.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from transformers import AttentionInterface
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention

from tercet_runtime.vision import views
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.vision.layers import transformers_attention

_ATTENTION = "tercet_tower"
AttentionInterface.register(_ATTENTION, transformers_attention)


class Family(ABC):
    def __init__(self, config: Any) -> None:
        """`config` is transformers', for the whole model."""
        self.config, self.vision = config, config.vision_config

    @abstractmethod
    def view_format(self) -> views.ViewFormat: ...

    @abstractmethod
    def encode(self, model: torch.nn.Module, *args: Any, **inputs: Any) -> torch.Tensor:
        """Return a view's features, in any shape that ends with their size."""

    def unsupported_features(self) -> dict[str, bool]:
        return {}

    def adapt(self, model: torch.nn.Module) -> None:
        """Change what the family needs in a model that has just been built."""
        return

    def is_bidirectional(self, layer: Attention) -> bool:
        """Whether the tokens of a view see each other in this layer of the language model."""
        return False

    @property
    def num_deep_features(self) -> int:
        """How many of the language model's first layers have further features added to their output."""
        return 0

    def _squares(self, features: int) -> views.Squares:
        num_patches = (self.vision.image_size // self.vision.patch_size) ** 2
        return views.Squares(
            patches_per_feature=max(1, num_patches // features),
            view_features=features,
            side=self.vision.image_size,
        )


class Idefics3(Family):
    def view_format(self) -> views.ViewFormat:
        return self._squares(
            (self.vision.image_size // self.vision.patch_size // self.config.scale_factor) ** 2
        )

    def adapt(self, model: torch.nn.Module) -> None:
        tower = model.model.vision_model
        tower.use_data_parallel = False  # It would deal the views out among the shards, by their number.
        tower.register_buffer("position_ids", self._position_ids(), persistent=False)

    def encode(self, model: torch.nn.Module, pixels: torch.Tensor, **_: Any) -> torch.Tensor:
        tower = model.model.vision_model
        return model.model.connector(tower(pixels, position_ids=tower.position_ids))

    def _position_ids(self) -> torch.Tensor:
        """Ask transformers, whose rounding repeats some ids where a side's patches are no power of two."""
        from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionEmbeddings

        side = self.vision.image_size // self.vision.patch_size
        sizes = {"hidden_size": 1, "num_attention_heads": 1, "num_channels": 1, "patch_size": 1}
        probe, found = Idefics3VisionEmbeddings(type(self.vision)(image_size=side, **sizes)).float(), []
        probe.position_embedding.register_forward_pre_hook(lambda _, inputs: found.extend(inputs))
        probe(torch.zeros(1, 1, side, side), torch.ones(1, side, side, dtype=torch.bool))
        return found[0].int()


class Llava(Family):
    def view_format(self) -> views.ViewFormat:
        num_patches = (self.vision.image_size // self.vision.patch_size) ** 2
        has_class_token = self.vision.model_type == "clip_vision_model"
        return self._squares(
            num_patches + has_class_token - (self.config.vision_feature_select_strategy == "default")
        )

    def unsupported_features(self) -> dict[str, bool]:
        is_known = self.vision.model_type in ("clip_vision_model", "siglip_vision_model")
        return {f"a {self.vision.model_type} tower": not is_known} | _takes_several_layers(self.config)

    def adapt(self, model: torch.nn.Module) -> None:
        patches.load_tower_by_either_name(model.vision_tower)

    def encode(self, model: torch.nn.Module, pixels: torch.Tensor, **_: Any) -> torch.Tensor:
        strategy = self.config.vision_feature_select_strategy
        return model.multi_modal_projector(model.vision_tower(pixels, feature_select_strategy=strategy))


class Gemma3(Family):
    def view_format(self) -> views.ViewFormat:
        return self._squares(self.config.mm_tokens_per_image)

    def is_bidirectional(self, layer: Attention) -> bool:
        return True

    def adapt(self, model: torch.nn.Module) -> None:
        patches.load_tower_by_either_name(model.vision_tower)

    def encode(self, model: torch.nn.Module, pixels: torch.Tensor, **_: Any) -> torch.Tensor:
        return model.multi_modal_projector(model.vision_tower(pixels))


class Gemma4(Family):
    """vLLM builds this tower from transformers' class."""

    def view_format(self) -> views.ViewFormat:
        return views.PooledGrid(
            patches_per_feature=self.vision.pooling_kernel_size**2, patch_values=3 * self.vision.patch_size**2
        )

    def adapt(self, model: torch.nn.Module) -> None:
        model.vision_tower.config._attn_implementation = _ATTENTION

    def is_bidirectional(self, layer: Attention) -> bool:
        return self.config.text_config.use_bidirectional_attention == "vision" and bool(layer.sliding_window)

    def encode(
        self, model: torch.nn.Module, pixels: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor
    ) -> torch.Tensor:
        tower, positions = model.vision_tower, positions[None]
        is_padding = torch.arange(len(pixels), device=pixels.device)[None] >= segments[1]
        embedded = tower.patch_embedder(pixels[None], positions, is_padding)
        hidden = tower.encoder(embedded, None, positions, segments=segments).last_hidden_state
        pooled, _ = tower.pooler(
            hidden, positions, is_padding, len(pixels) // self.vision.pooling_kernel_size**2
        )
        if self.vision.standardize:
            pooled = (pooled - tower.std_bias.float()) * tower.std_scale.float()
        return model.embed_vision(pooled.to(hidden.dtype))


class Mistral3(Family):
    def view_format(self) -> views.ViewFormat:
        side, merged = self.vision.patch_size, self.config.spatial_merge_size**2
        return views.PixelGrid(patches_per_feature=merged, patch_values=3 * side**2, patch_side=side)

    def unsupported_features(self) -> dict[str, bool]:
        return _takes_several_layers(self.config)

    def adapt(self, model: torch.nn.Module) -> None:
        model.multi_modal_projector.norm.variance_epsilon = self.config.text_config.rms_norm_eps

    def encode(
        self, model: torch.nn.Module, pixels: torch.Tensor, positions: torch.Tensor, segments: torch.Tensor
    ) -> torch.Tensor:
        tower, count, side = model.vision_tower, len(pixels), self.vision.patch_size
        embedded = tower.ln_pre(tower.patch_conv(pixels.view(count, -1, side, side)).view(1, count, -1))
        angles = tower.patch_positional_embedding(embedded, positions)
        hidden = tower.transformer(embedded, angles, segments, None, None, return_all_hidden_states=False)
        merged = torch.arange(count, device=pixels.device).view(-1, self.config.spatial_merge_size**2)
        return model.multi_modal_projector.forward_packed(hidden[0], merged)


class _Qwen(Family):
    def _grid_sizes(self) -> dict[str, Any]:
        patch = self.vision.in_channels, self.vision.temporal_patch_size, self.vision.patch_size**2
        return {"patches_per_feature": self.vision.spatial_merge_size**2, "patch_values": math.prod(patch)}

    def _metadata(
        self, tower: torch.nn.Module, positions: torch.Tensor, segments: torch.Tensor
    ) -> dict[str, Any]:
        cos, sin = tower.rotary_pos_emb.cos_sin_cache[positions].chunk(2, dim=-1)
        return {
            "rotary_pos_emb_cos": cos.reshape(len(positions), -1),
            "rotary_pos_emb_sin": sin.reshape(len(positions), -1),
            "cu_seqlens": segments,
        } | dict.fromkeys(("max_seqlen", "max_seqlen_full", "max_seqlen_window"))


class Qwen25(_Qwen):
    def view_format(self) -> views.ViewFormat:
        side = self.vision.window_size // self.vision.spatial_merge_size // self.vision.patch_size
        return views.WindowedGrid(**self._grid_sizes(), window_side=side)

    def encode(
        self,
        model: torch.nn.Module,
        pixels: torch.Tensor,
        windows: torch.Tensor,
        unsorted: torch.Tensor,
        **grid: Any,
    ) -> torch.Tensor:
        # The host has sorted the patches already.
        order = {"window_index": slice(None), "reverse_indices": unsorted, "cu_window_seqlens": windows}
        return model.visual(pixels, None, encoder_metadata=self._metadata(model.visual, **grid) | order)


class Qwen3(_Qwen):
    """Qwen3-VL and Qwen3.5."""

    def view_format(self) -> views.ViewFormat:
        return views.InterpolatedGrid(
            **self._grid_sizes(), table_side=math.isqrt(self.vision.num_position_embeddings)
        )

    @property
    def num_deep_features(self) -> int:
        return len(getattr(self.vision, "deepstack_visual_indexes", ()))

    def encode(
        self,
        model: torch.nn.Module,
        pixels: torch.Tensor,
        corners: torch.Tensor,
        shares: torch.Tensor,
        **grid: Any,
    ) -> torch.Tensor:
        tower = model.visual
        first, *others = (tower.pos_embed(corners[:, each]) * shares[:, each, None] for each in range(4))
        table = {"pos_embeds": sum(others, first).to(pixels.dtype)}
        return tower(pixels, None, encoder_metadata=self._metadata(tower, **grid) | table)


def _takes_several_layers(config: Any) -> dict[str, bool]:
    return {"features from several layers of its tower": not isinstance(config.vision_feature_layer, int)}


# `multimodal.VISION_ARCHITECTURES` lists the same, for those who may not import vLLM.
FAMILIES: dict[str, type[Family]] = {
    "Gemma3ForConditionalGeneration": Gemma3,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Idefics3ForConditionalGeneration": Idefics3,
    "LlavaForConditionalGeneration": Llava,
    "Mistral3ForConditionalGeneration": Mistral3,
    "Qwen2_5_VLForConditionalGeneration": Qwen25,
    "Qwen3VLForConditionalGeneration": Qwen3,
    "Qwen3VLMoeForConditionalGeneration": Qwen3,
    "Qwen3_5ForConditionalGeneration": Qwen3,
    "Qwen3_5MoeForConditionalGeneration": Qwen3,
}


def family_of(config: ModelConfig) -> Family:
    return FAMILIES[config.architecture](config.hf_config)
