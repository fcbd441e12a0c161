"""Prints a vector briefly."""

from collections.abc import Sequence

_NUM_SHOWN = 4


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:_NUM_SHOWN]), *["..."] * (len(embeds) > _NUM_SHOWN)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
