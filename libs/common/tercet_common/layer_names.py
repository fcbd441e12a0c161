"""The names of a language model's layers, which a multimodal checkpoint nests in one of several ways."""

import re

# transformers has changed its own nesting, and vLLM's differs from both.
_ROOTS = (
    "model.language_model.model.",
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
)
_NESTED = re.compile("|".join(map(re.escape, _ROOTS)))
_ROUTER = re.compile(r"\.(gate|router|shared_expert_gate|in_proj_ba)(\.\w+)?$")


def is_router(name: str) -> bool:
    """Whether a layer routes to experts. A delta net's decays count: they are as small, and errors last."""
    return bool(_ROUTER.search(name))


def unnested(name: str) -> str:
    """Return the name that the layer would have in a text model."""
    match = _NESTED.match(name)
    return f"model.{name[match.end() :]}" if match else name.removeprefix("language_model.")


def spellings(name: str) -> list[str]:
    """Return every name that a checkpoint may have for the layer."""
    if (plain := unnested(name)) == name:
        return [name]
    if not plain.startswith("model."):
        return [name, plain]
    return [plain, *(root + plain.removeprefix("model.") for root in _ROOTS)]
