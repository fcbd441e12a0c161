"""How `LLM.generate` and `LLM.chat` sample, with vLLM's names and defaults."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from tercet._options import GenerateOptions

# Every option of the client is a parameter, but for those that `LLM` decides.
_OPTIONS = GenerateOptions.__optional_keys__ - {
    "model",
    "return_blocks",
    "resume_token_ids",
    "resume_choices",
}
# vLLM's parameters that tune what Tercet lacks.
_IGNORED = ("output_kind", "stream_interval", "skip_clone", "skip_reading_prefix_cache")
# Those that would change the result. They may only be off.
_UNSUPPORTED = (
    *("watermarking", "flat_logprobs", "extra_args", "logits_processors", "repetition_detection"),
    *("prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids"),
    "routed_experts_prompt_start",
)
_NAMES = {*_OPTIONS, *_IGNORED, *_UNSUPPORTED, "detokenize", "spaces_between_special_tokens"}
_DEFAULTS = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
    "max_tokens": 16,
    "min_tokens": 0,
    "ignore_eos": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "detokenize": True,
}


@dataclass
class StructuredOutputsParams:
    """The format that the output must have. Set one of the first six."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    # These are refused unless they are off.
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class SamplingParams:
    """Takes the keywords of `Client.generate`, and has each as an attribute. The cell checks their ranges.

    The defaults are vLLM's, not the checkpoint's, and so `max_tokens` is 16. None is the whole context.
    """

    def __init__(self, **params: Any) -> None:
        lists: dict[str, Any] = {"stop": [], "stop_token_ids": []}
        for name, value in (_DEFAULTS | lists | params).items():
            setattr(self, name, value)

    @classmethod
    def from_optional(cls, **params: Any) -> Self:
        """Gives each parameter that is None its default, but for `max_tokens`."""
        return cls(
            **{name: each for name, each in params.items() if each is not None or name == "max_tokens"}
        )

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _NAMES:
            raise TypeError(f"SamplingParams has no parameter {name!r}")
        if name in _UNSUPPORTED and value is not None and (hasattr(value, "shape") or value):
            raise ValueError(f"{name} is not supported")
        if name == "spaces_between_special_tokens" and value is False:
            raise ValueError(f"{name}=False is not supported")
        if name in ("logprobs", "prompt_logprobs") and isinstance(value, bool):
            value = int(value)
        super().__setattr__(name, [value] if name == "stop" and isinstance(value, str) else value)

    def __getattr__(self, name: str) -> Any:
        if name not in _NAMES:
            raise AttributeError(f"SamplingParams has no parameter {name!r}")
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingParams) and all(
            getattr(self, name) == getattr(other, name) for name in _NAMES
        )

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_options(self) -> dict[str, Any]:
        """Returns the keywords for `Client.generate`."""
        options = {
            name: value for name, value in vars(self).items() if name in _OPTIONS and value is not None
        }
        if isinstance(formats := self.structured_outputs, StructuredOutputsParams):
            options["structured_outputs"] = {
                name: value for name, value in vars(formats).items() if value is not False
            }
        return options
