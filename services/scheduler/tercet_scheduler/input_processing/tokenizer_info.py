"""The reply of /tokenizer_info: the tokenizer's settings, as vLLM gives them."""

import json

from tercet_scheduler.input_processing.text_config import TextConfig

# These say where the server keeps its files, or hold the whole vocabulary.
_PRIVATE = ("name_or_path", "is_local", "local_files_only", "vocab", "merges", "token")


def tokenizer_info(text: TextConfig) -> bytes:
    tokenizer = text.tokenizer.pretrained
    info = {
        name: value
        for name, value in tokenizer.init_kwargs.items()
        if name not in _PRIVATE and not name.endswith("_file")
    }
    info["tokenizer_class"] = type(tokenizer).__name__
    if text.template:
        info["chat_template"] = text.template.source
    # Unlike orjson, json can write the 10^30 that stands for no `model_max_length`. A token becomes its text.
    return json.dumps(info, default=str).encode()
