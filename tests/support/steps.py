"""Reads a compiled forward pass."""

import re

_COLLECTIVE = re.compile(r"\[([\d,]*)\]\S* (all-\w+|reduce-scatter|collective-\w+)(?:-start)?\(")


def assert_only_activations_are_reduced(forward, model, tokens):
    """Twice in each layer and once for the embedding. Nothing else crosses devices, so no weight or block."""
    collectives = [(shape.removeprefix("1,"), kind) for shape, kind in _COLLECTIVE.findall(forward.as_text())]
    assert collectives == [(f"{tokens},{model.hidden_size}", "all-reduce")] * (
        2 * len(model.attention_layers) + 1
    )
