"""Finds the width that a model's prompt embeddings must have."""

from pathlib import Path


def read_embedding_width(folder: Path) -> int:
    """config.json may leave it at its class's default, or give it under a family's own name."""
    from transformers import AutoConfig  # Late, so that the scheduler can hide torch first.

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    text = config.get_text_config()
    return getattr(text, "word_embed_proj_dim", None) or text.hidden_size  # OPT's embeddings are narrower.
