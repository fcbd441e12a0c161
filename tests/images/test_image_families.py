"""From an image's size alone, each family gives the tokens that transformers' processor gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import snapshot_download
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tercet_common.errors import StartupError
from tercet_common.inputs.image_files import ImageError
from tercet_common.inputs.image_processor import ImageProcessor
from tercet_common.inputs.image_prompts import ImagePrompts
from tercet_common.inputs.span_data import ImageData
from tercet_common.text.loading import load_tokenizer
from tests.support.tiny_processors import (
    FILES,
    SMOLVLM,
    image_file,
    picture,
    transformers_processor,
    write_processor,
)

CASES = [
    *((model_type, {}) for model_type in FILES),
    ("idefics3", {"size": {"longest_edge": 70}}),  # No whole number of tiles, and some have no token.
    ("idefics3", {"size": {"longest_edge": 16}}),
    ("idefics3", {"do_image_splitting": False}),
    ("qwen2_5_vl", {"min_pixels": 1024, "max_pixels": 1024}),
    ("qwen3_vl", {"size": {"shortest_edge": 64, "longest_edge": 9000}}),
    ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ("gemma4", {"max_soft_tokens": 140}),
    ("mistral3", {"size": {"longest_edge": 100}}),
]
SIZES = st.lists(st.tuples(st.integers(5, 200), st.integers(5, 200)), min_size=1, max_size=3)


def comparison(folder, options):
    """Returns a function that compares a prompt with images of some sizes."""
    theirs, tokenizer = transformers_processor(folder), load_tokenizer(folder)
    ours = ImageProcessor(folder, json.dumps(options))
    prompts = ImagePrompts(ours.family, tokenizer)

    def compare(sizes):
        images = [picture(*size) for size in sizes]
        text = "Look\n\n" + "\nand ".join([prompts.tokens.part] * len(sizes)) + "\n\nWhat is it?"
        expected = theirs(text=[text], images=[images], return_tensors="np", **options)
        layouts = [ours.layout(*size) for size in sizes]
        token_ids = tokenizer.encode(prompts.expand(text, layouts))
        assert token_ids == expected["input_ids"][0].tolist()
        for span, layout in zip(prompts.locate(token_ids, layouts), layouts, strict=True):
            assert token_ids[span[0]] == token_ids[span[-1]] == theirs.image_token_ids[0]
            assert token_ids[span.start : span.stop].count(prompts.feature_id) == layout.num_features
            assert layout.num_views <= ours.largest_layout.num_views
            assert layout.features_per_view <= ours.largest_layout.features_per_view
        if len(sizes) == 1:
            pixels = ours.pixels(ImageData(*sizes[0], ours.options, image_file(images[0])))
            np.testing.assert_array_equal(pixels["pixel_values"], expected["pixel_values"])

    return compare


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
@pytest.mark.slow_after(2)
@pytest.mark.parametrize(("model_type", "options"), CASES, ids=str)
def test_the_prompt_and_the_pixels_are_transformers(tmp_path, model_type, options):
    write_processor(tmp_path, model_type)
    compare = comparison(tmp_path, options)

    @settings(max_examples=25, deadline=None, database=None)
    @given(SIZES)
    @example([(1, 1)])
    @example([(3, 3), (200, 5), (5, 200), (48, 48), (49, 17)])
    def check(sizes):
        compare(sizes)

    check()


@pytest.mark.slow
def test_smolvlm_s_published_files():
    compare = comparison(Path(snapshot_download(SMOLVLM, allow_patterns=["*.json"])), {})
    compare([(640, 161)])
    compare([(100, 399), (1500, 40)])


@pytest.mark.parametrize(
    ("model_type", "options", "cause"),
    [
        ("qwen3_vl", {"patch_size": 8}, "has 'patch_size', but qwen3_vl takes size, min_pixels, max_pixels"),
        ("qwen3_vl", {"max_pixels": "many"}, "with --mm-processor-kwargs.*max_pixels"),
        ("gemma4", {"max_soft_tokens": 71}, "must be one of"),
        ("llava", {"size": 4}, "llava takes none"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(tmp_path, model_type, options, cause):
    write_processor(tmp_path, model_type)
    with pytest.raises(StartupError, match=cause):
        ImageProcessor(tmp_path, json.dumps(options))


def test_a_strip_that_is_scaled_to_nothing_is_refused(tmp_path):
    write_processor(tmp_path, "mistral3")
    with pytest.raises(ImageError, match="scales to nothing"):
        ImageProcessor(tmp_path).layout(200, 1)
