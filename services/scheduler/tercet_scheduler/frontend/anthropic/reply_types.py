"""The JSON of replies. They are plain dicts at run time; these types check them and document them."""

from typing import Any, Literal, TypedDict

type StopReason = Literal[
    "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
]


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicError


class TextReply(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingReply(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseReply(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class AnthropicUsage(TypedDict):
    """The three counts of input tokens do not overlap."""

    input_tokens: int
    cache_creation_input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Stop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextReply | ThinkingReply | ToolUseReply]
    usage: AnthropicUsage
    seed: int
    weight_version: str


class TokenCount(TypedDict):
    input_tokens: int
