"""The one list of patches, and the decorator that adds to it."""

from collections.abc import Callable
from typing import Any

# For each patch, what it relies on: `module:name`, or `module:function(its, leading, parameters)`.
# `module:Class.attribute` may also be an attribute that the class assigns to `self`.
PATCHES: dict[str, tuple[str, ...]] = {}

LAYERS, MODELS = "vllm.model_executor.layers", "vllm.model_executor.models"


def patch[F: Callable[..., Any]](*relies_on: str) -> Callable[[F], F]:
    def declare(function: F) -> F:
        PATCHES[function.__name__] = relies_on
        return function

    return declare
