"""Finds the width that a model's prompt embeddings must have."""

from pathlib import Path

from tercet_common.model_files import read_json


def read_embedding_width(folder: Path) -> int:
    """config.json may leave it at its class's default, or give it under a family's own name."""
    from transformers import AutoConfig  # Late, so that the scheduler can hide torch first.

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except ValueError:  # Only vLLM has a class for this model_type.
        fields = read_json(folder / "config.json")
        return fields.get("text_config", fields)["hidden_size"]
    text = config.get_text_config()
    return getattr(text, "word_embed_proj_dim", None) or text.hidden_size  # OPT's embeddings are narrower.
