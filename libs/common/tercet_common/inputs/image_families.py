"""For each family of models, how an image's size decides its features, and the text that stands for them.

transformers' processors know both, but several cannot be loaded without torch, and all need the pixels.
So only the image processor is loaded, and a family repeats the rest. Tests compare each with transformers.
"""

import abc
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tercet_common.protocol import MAX_IMAGE_ASPECT_RATIO

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class Layout(NamedTuple):
    """The features of one image. A view is a picture that the tower encodes: the whole, a tile or a crop."""

    num_views: int
    features_per_view: int
    rows: int = 0  # Of tiles in Idefics3. Of features in Qwen-VL, Gemma 4 and Mistral 3.
    columns: int = 0

    @property
    def num_features(self) -> int:
        return self.num_views * self.features_per_view


class Tokens(NamedTuple):
    """How a family spells an image in a prompt."""

    feature: str  # Stands for one feature.
    placeholder: str  # A template writes it once for each image, and `Family.expand` replaces it.
    part: str  # All that a template writes for an image. It holds the placeholder.


class Family(abc.ABC):
    image_processors: ClassVar[tuple[str, ...]]  # The names of transformers' classes.
    options: ClassVar[tuple[str, ...]] = ()  # What --mm-processor-kwargs may set.

    def __init__(self, pixels: Any, config: Mapping[str, Any]) -> None:
        """`pixels` is the image processor, with all options set, and `config` is processor_config.json."""
        self._pixels = pixels
        self._config = config

    @classmethod
    def overrides(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        """The options that transformers' processor gives its image processor at every call."""
        return {}

    @abc.abstractmethod
    def layout(self, width: int, height: int) -> Layout: ...

    def largest_layout(self) -> Layout:
        """No image has more views than this, or more features in a view."""
        return self.layout(1, 1)

    @abc.abstractmethod
    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens: ...

    def expand(self, layout: Layout, tokenizer: "TokenizersBackend") -> str:
        """Returns the text that takes the placeholder's place."""
        return self.tokens(tokenizer).feature * layout.num_features


def _blank(width: int, height: int) -> np.ndarray:
    """An image that takes no memory, for functions of transformers that read only its shape."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


def _grid(rows: int, columns: int) -> Layout:
    return Layout(1, rows * columns, rows, columns)


class Idefics3(Family):
    """Square tiles, row by row, and then the whole image. A small image has no tiles."""

    image_processors = ("Idefics3ImageProcessorPil",)
    options = ("size", "do_image_splitting")

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        features, tile = self._config.get("image_seq_len", 169), self._pixels.max_image_size["longest_edge"]
        height, width = get_resize_output_image_size(_blank(width, height), self._pixels.size.longest_edge)
        # `get_number_of_image_patches` miscounts unless the longest edge is a whole number of tiles.
        sizes_only = SimpleNamespace(resize=lambda image, size, resample: size)
        size = type(self._pixels).resize_for_vision_encoder(sizes_only, _blank(width, height), tile)
        rows, columns = size.height // tile, size.width // tile
        if not self._pixels.do_image_splitting or rows == columns == 1:
            return Layout(1, features)
        return Layout(rows * columns + 1, features, rows, columns)

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        return Tokens("<image>", "<image>", "<image>")

    def expand(self, layout: Layout, tokenizer: "TokenizersBackend") -> str:
        edge, view = "<fake_token_around_image>", "<image>" * layout.features_per_view
        lines = [
            "".join(f"{edge}<row_{row}_col_{column}>{view}" for column in range(1, layout.columns + 1))
            for row in range(1, layout.rows + 1)
        ]
        whole = f"{edge}<global-img>{view}{edge}"
        return "\n".join([*lines, "", whole]) if lines else whole


class QwenVL(Family):
    """One grid of merged patches, whose area is between two bounds."""

    image_processors = ("Qwen2VLImageProcessorPil",)
    options = ("size", "min_pixels", "max_pixels")

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        size, side = self._pixels.size, self._side
        height, width = smart_resize(height, width, side, size.shortest_edge, size.longest_edge)
        return _grid(height // side, width // side)

    def largest_layout(self) -> Layout:
        fewest, most = (self._pixels.size[edge] / self._side**2 for edge in ("shortest_edge", "longest_edge"))
        # An image passes the upper bound if its sides are rounded up to reach the lower, or one is kept at 1.
        enlarged = fewest + math.sqrt(fewest * (MAX_IMAGE_ASPECT_RATIO + 3)) + 1
        return Layout(1, int(max(most, enlarged, math.sqrt(most * MAX_IMAGE_ASPECT_RATIO))))

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        pad = getattr(tokenizer, "image_token", "<|image_pad|>")
        return Tokens(pad, pad, f"<|vision_start|>{pad}<|vision_end|>")

    @property
    def _side(self) -> int:
        return self._pixels.patch_size * self._pixels.merge_size


class Gemma3(Family):
    """The whole image, and with pan and scan some crops after it."""

    image_processors = ("Gemma3ImageProcessorPil",)
    _CROPPING: ClassVar = {
        "pan_and_scan_min_crop_size": 256,
        "pan_and_scan_max_num_crops": 4,
        "pan_and_scan_min_ratio_to_activate": 1.2,
    }
    options = ("do_pan_and_scan", *_CROPPING)

    @classmethod
    def overrides(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"do_convert_rgb": True, "do_pan_and_scan": False, **cls._CROPPING}

    def layout(self, width: int, height: int) -> Layout:
        cropping = {name: getattr(self._pixels, name) for name in self._CROPPING}
        return self._with_crops(len(self._pixels.pan_and_scan(_blank(width, height), **cropping)))

    def largest_layout(self) -> Layout:
        return self._with_crops(self._pixels.pan_and_scan_max_num_crops)

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        return Tokens(tokenizer.image_token, tokenizer.boi_token, tokenizer.boi_token)

    def expand(self, layout: Layout, tokenizer: "TokenizersBackend") -> str:
        features = tokenizer.image_token * layout.features_per_view
        view = f"\n\n{tokenizer.boi_token}{features}{tokenizer.eoi_token}\n\n"
        if not (crops := " ".join([view] * (layout.num_views - 1))):
            return view
        return f"Here is the original image {view} and here are some crops to help you see better {crops}"

    def _with_crops(self, num_crops: int) -> Layout:
        num_views = 1 + num_crops if self._pixels.do_pan_and_scan else 1
        return Layout(num_views, self._config.get("image_seq_length", 256))


class Gemma4(Family):
    """One grid of pooled patches, as large as `max_soft_tokens` allows."""

    image_processors = ("Gemma4ImageProcessorPil",)
    options = ("max_soft_tokens",)

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pool = self._pixels.patch_size, self._pixels.pooling_kernel_size
        max_patches = self._pixels.max_soft_tokens * pool**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pool)
        return _grid(height // (patch * pool), width // (patch * pool))

    def largest_layout(self) -> Layout:
        return Layout(1, self._pixels.max_soft_tokens)

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        return Tokens(tokenizer.image_token, tokenizer.image_token, tokenizer.image_token)

    def expand(self, layout: Layout, tokenizer: "TokenizersBackend") -> str:
        return tokenizer.boi_token + super().expand(layout, tokenizer) + tokenizer.eoi_token


class Pixtral(Family):
    """One grid of merged patches, with a token at the end of each row."""

    image_processors = ("PixtralImageProcessorPil",)
    options = ("size",)

    @classmethod
    def overrides(cls, config: Mapping[str, Any]) -> dict[str, Any]:
        return {"patch_size": config.get("patch_size", 16) * config.get("spatial_merge_size", 1)}

    def layout(self, width: int, height: int) -> Layout:
        from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

        edge, side = self._pixels.size.longest_edge, self._pixels.patch_size
        height, width = get_resize_output_image_size(_blank(width, height), edge, side, "channels_first")
        return _grid(height // side, width // side)

    def largest_layout(self) -> Layout:
        return self.layout(self._pixels.size.longest_edge, self._pixels.size.longest_edge)

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        token = self._config.get("image_token", "[IMG]")
        return Tokens(token, token, token)

    def expand(self, layout: Layout, tokenizer: "TokenizersBackend") -> str:
        rows = [self.tokens(tokenizer).feature * layout.columns] * layout.rows
        row_end = self._config.get("image_break_token", "[IMG_BREAK]")
        return row_end.join(rows) + self._config.get("image_end_token", "[IMG_END]")


class Llava(Family):
    """One view of a fixed size."""

    image_processors = ("CLIPImageProcessorPil", "LlavaImageProcessorPil", "SiglipImageProcessorPil")

    def layout(self, width: int, height: int) -> Layout:
        size = self._pixels.crop_size if self._pixels.do_center_crop else self._pixels.size
        if not (patch := self._config.get("patch_size")):
            raise ValueError("processor_config.json has no patch_size")
        num_features = (size.height // patch) * (size.width // patch)
        num_features += self._config.get("num_additional_image_tokens", 0)
        drops_class_token = self._config.get("vision_feature_select_strategy") == "default"
        return Layout(1, num_features - drops_class_token)

    def tokens(self, tokenizer: "TokenizersBackend") -> Tokens:
        token = getattr(tokenizer, "image_token", self._config.get("image_token", "<image>"))
        return Tokens(token, token, token)


# By config.json's model_type.
FAMILIES: dict[str, type[Family]] = {
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "llava": Llava,
    "mistral3": Pixtral,
    "qwen2_5_vl": QwenVL,
    "qwen3_5": QwenVL,
    "qwen3_5_moe": QwenVL,
    "qwen3_vl": QwenVL,
    "qwen3_vl_moe": QwenVL,
}
