"""Tiny checkpoints whose towers fit their processors, and what transformers makes of chats with images."""

import functools
import io

import numpy as np
from PIL import Image

from tercet.v1 import inference_pb2 as pb
from tests.support import families
from tests.support.checkpoints import auto_class, tiny_checkpoint
from tests.support.multimodal import rewrite_tensors
from tests.support.tiny_processors import (
    PATCH,
    SIDE,
    VOCAB_SIZE,
    image_file,
    picture,
    transformers_processor,
    write_processor,
)

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": PATCH}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": SIDE}
_QWEN = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN3 = _QWEN | {"num_position_embeddings": 25}
_GEMMA4 = _TOWER | {
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pooling_kernel_size": 2,
    "position_embedding_size": 160,
    "use_clipped_linears": True,
    "standardize": True,
}
_TEXT = families.MULTIMODAL | families.RECURRENT_MULTIMODAL

# By model_type: the token that takes a feature, and the settings besides those for text alone.
VISION = {
    "idefics3": ("<image>", {"vision_config": _SIGLIP, "scale_factor": 2}),
    # Two shards cannot divide this tower.
    "qwen2_5_vl": (
        "<|image_pad|>",
        {"vision_config": _QWEN | {"intermediate_size": 45, "window_size": 16, "fullatt_block_indexes": [1]}},
    ),
    "qwen3_vl": ("<|image_pad|>", {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [0, 1]}}),
    "qwen3_5": ("<|image_pad|>", {"vision_config": _QWEN3}),
    "qwen3_vl_moe": ("<|image_pad|>", {"vision_config": _QWEN3 | {"deepstack_visual_indexes": [1]}}),
    "qwen3_5_moe": ("<|image_pad|>", {"vision_config": _QWEN3}),
    "gemma3": (
        "<image_soft_token>",
        {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "<|image|>",
        {
            "vision_config": _GEMMA4,
            "audio_config": None,
            "text_config": families.GEMMA4_E
            | {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCAB_SIZE},
        },
    ),
    "mistral3": ("[IMG]", {"vision_config": _SIGLIP | {"head_dim": 16, "image_size": 48}}),
    "llava": (
        "<image>",
        {"vision_config": _SIGLIP | {"model_type": "clip_vision_model"}, "vision_feature_layer": -2},
    ),
}
MAX_MODEL_LEN = 320


def vision_checkpoint(folder, model_type, **text_settings):
    token, own = VISION[model_type]
    settings = _TEXT[model_type] | own
    settings["text_config"] = (
        settings["text_config"]
        | text_settings
        | {
            "vocab_size": VOCAB_SIZE,
            "max_position_embeddings": MAX_MODEL_LEN,
        }
    )
    name = "image_token_index" if model_type in ("gemma3", "mistral3", "llava") else "image_token_id"
    family = model_type.removesuffix("_moe")
    tiny_checkpoint(folder, model_type, **settings, **{name: write_processor(folder, family)[token]})
    write_processor(folder, family)  # Saving the model has replaced generation_config.json.
    if model_type == "gemma4":
        rewrite_tensors(folder, _with_limits_that_matter)
    if model_type == "gemma3":  # As on the hub. LLaVA keeps the names that transformers saves today.
        rewrite_tensors(folder, lambda name, tensor: (name.replace("tower.", "tower.vision_model."), tensor))
    return folder


def _with_limits_that_matter(name, tensor):
    """Makes Gemma 4's tower clip, and standardize."""
    values = {"put_min": -1.5, "put_max": 1.25, "std_bias": 0.5, "std_scale": 0.75}
    filled = (tensor.fill_(value) for ending, value in values.items() if name.endswith(ending))
    return name, next(filled, tensor)


def photo(width, height, seed=0):
    return image_file(picture(width, height, seed))


def chat(*parts):
    """A user's message of texts and image files, as a prompt of a GenerateRequest."""
    content = [{"text": each} if isinstance(each, str) else {"image": {"data": each}} for each in parts]
    return pb.Prompt(chat={"messages": [{"role": "user", "parts": content}]})


@functools.lru_cache(maxsize=1)
def _transformers(folder):
    from transformers import AutoConfig

    model_class = auto_class(AutoConfig.from_pretrained(folder))
    return transformers_processor(folder), model_class.from_pretrained(folder, dtype="float32")


def transformers_reply(folder, parts, max_tokens, **processor_options):
    """Returns the prompt's length, and the greedy tokens with their logprobs. No token ends the reply."""
    import torch

    processor, model = _transformers(str(folder))
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts
    ]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    images = [Image.open(io.BytesIO(each)).convert("RGB") for each in parts if not isinstance(each, str)]
    adds_start = not text.startswith(processor.tokenizer.bos_token)
    inputs = processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=adds_start,
        return_tensors="pt",
        **processor_options,
    )
    inputs.pop("num_crops", None)
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=max_tokens,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, token_ids = torch.cat(output.logits).log_softmax(-1).max(-1)
    return inputs["input_ids"].shape[1], token_ids.tolist(), logprobs.numpy()


def assert_is_transformers(reply, folder, parts, **processor_options):
    """Returns the largest difference between two logprobs."""
    (choice,) = reply.choices
    length, token_ids, logprobs = transformers_reply(
        folder, parts, len(choice.token_ids), **processor_options
    )
    assert (reply.usage.prompt_tokens, list(choice.token_ids)) == (length, token_ids)
    own = np.array([entry.logprob for entry in choice.logprobs])
    np.testing.assert_allclose(own, logprobs, atol=1e-3, rtol=0)
    return np.abs(own - logprobs).max()
