"""The tokenizer, chat template and processor files of each family that takes images, at a tiny size."""

import io
import json
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.support import tiny_tokenizers

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCAB_SIZE = 400  # More than any of these tokenizers has.
PATCH = 4  # Every tower's patch size, in pixels.
SIDE = 16  # The side of a view, where that is fixed: Idefics3's tiles, Gemma 3 and LLaVA.


class Files(NamedTuple):
    part: str  # What the template writes for an image.
    named_tokens: dict  # Those that tokenizer_config.json names.
    other_tokens: list
    image_processor: dict
    processor: dict


def _qwen(processor_class, video_processor_type):
    # From 4 to 36 features, of 2 by 2 patches.
    sizes = {"patch_size": PATCH, "merge_size": 2, "temporal_patch_size": 2}
    return Files(
        "<|vision_start|><|image_pad|><|vision_end|>",
        {},
        ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 256, "max_pixels": 2304} | sizes,
        {
            "processor_class": processor_class,
            "video_processor": {"video_processor_type": video_processor_type},
        },
    )


# By config.json's model_type.
FILES = {
    "idefics3": Files(  # Up to 3 by 3 tiles and the whole, of 4 features each: a scale_factor of 2.
        "<image>",
        {},
        ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)],
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 3 * SIDE},
            "max_image_size": {"longest_edge": SIDE},
        },
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    ),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", "Qwen2VLVideoProcessor"),
    "qwen3_vl": _qwen("Qwen3VLProcessor", "Qwen3VLVideoProcessor"),
    "qwen3_5": _qwen("Qwen3VLProcessor", "Qwen3VLVideoProcessor"),
    "gemma3": Files(  # 4 features: mm_tokens_per_image.
        "<start_of_image>",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        [],
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": SIDE, "width": SIDE}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    ),
    "gemma4": Files(  # Up to 70 features, the fewest that transformers allows, of 2 by 2 patches.
        "<|image|>",
        {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
        | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        ["<|video|>"],
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": PATCH,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        {
            "processor_class": "Gemma4Processor",
            "video_processor": {"video_processor_type": "Gemma4VideoProcessor"},
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        },
    ),
    "mistral3": Files(  # Up to 6 by 6 features, of 2 by 2 patches.
        "[IMG]",
        {},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 48}, "patch_size": PATCH},
        {"processor_class": "PixtralProcessor", "patch_size": PATCH, "spatial_merge_size": 2},
    ),
    "llava": Files(  # 16 features, without CLIP's class token.
        "<image>\n",
        {"image_token": "<image>"},
        [],
        {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": SIDE},
            "crop_size": {"height": SIDE, "width": SIDE},
        },
        {
            "processor_class": "LlavaProcessor",
            "patch_size": PATCH,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    ),
}
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ PART }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def write_processor(folder, model_type):
    """Returns the ids of the family's tokens, by spelling. config.json is written only if there is none."""
    files = FILES[model_type]
    markers = [*files.named_tokens.values(), *files.other_tokens]
    # Like the published one, LLaVA's template leaves the first token to the tokenizer.
    start = "" if model_type == "llava" else "{{ bos_token }}"
    tokenizer = tiny_tokenizers.write_folder(
        folder,
        markers=markers,
        chat_template=start + _TEMPLATE.replace("PART", json.dumps(files.part)),
        pad_token="</s>",
        **files.named_tokens,
    )
    assert tokenizer.get_vocab_size() <= VOCAB_SIZE
    (folder / "preprocessor_config.json").write_text(json.dumps(files.image_processor))
    (folder / "processor_config.json").write_text(json.dumps(files.processor))
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return {marker: tokenizer.token_to_id(marker) for marker in markers}


def transformers_processor(folder):
    """transformers' whole processor, with the image processor in its PIL form. It needs torch."""
    from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, mistral_format=False)
    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    processor.chat_template = processor.chat_template or tokenizer.chat_template
    return processor


def picture(width, height, seed=0):
    """Smooth random colours."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def image_file(image, file_format="PNG", **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()
