"""The forms of a prompt that `LLM` takes, which are vLLM's."""

from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, NotRequired, TypedDict

_CONTENT_KEYS = ("prompt_embeds", "prompt_token_ids", "prompt")  # The first that a prompt has is what runs.


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # Only for the result to repeat.
    cache_salt: NotRequired[str]


type PromptType = str | Sequence[int] | TextPrompt | TokensPrompt | Mapping[str, Any]


def list_prompts(prompts: Any) -> list[dict[str, Any]]:
    """Returns one prompt or several as a list of mappings."""
    items = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if items and isinstance(items[0], Number):
        items = [items]
    return [_as_mapping(item, index) for index, item in enumerate(items)]


def content_of(prompt: Mapping[str, Any]) -> Any:
    """Returns what the client sends for one of those mappings."""
    key = next(key for key in _CONTENT_KEYS if key in prompt)
    return {key: prompt[key]} if key == "prompt_embeds" else prompt[key]


def _as_mapping(prompt: Any, index: int) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    fields = {key: value for key, value in prompt.items() if value is not None}
    for key in fields:
        if key not in (*_CONTENT_KEYS, "cache_salt"):
            advice = "; send images in the messages of `chat`" if key == "multi_modal_data" else ""
            raise ValueError(f"prompts[{index}].{key} is not supported{advice}")
    if fields.keys().isdisjoint(_CONTENT_KEYS):
        raise ValueError(f"prompts[{index}] needs one of {', '.join(_CONTENT_KEYS)}")
    return fields
