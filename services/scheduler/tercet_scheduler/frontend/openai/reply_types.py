"""The JSON of replies. They are plain dicts at run time; these types check them and document them."""

from typing import Literal, NotRequired, TypedDict

type FinishReason = Literal["stop", "length", "tool_calls", "abort"]


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: Error


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: NotRequired[PromptTokensDetails]


class Timing(TypedDict):
    queue_seconds: float
    prefill_seconds: float
    transfer_seconds: float
    decode_seconds: float
    workers: list[str]
    preemptions: int


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


type PromptLogprobs = list[dict[str, RankedLogprob] | None]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[ChatLogprob]


class FunctionReply(TypedDict):
    name: NotRequired[str]
    arguments: str


class ToolCallReply(TypedDict):
    """Streamed or resumed, each delta has `index`, and only a call's first has `id`, `type` and the name."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionReply


class MessageReply(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[ToolCallReply]


class Choice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class PromptDetails(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: PromptLogprobs | None


class CompletionChoice(Choice, PromptDetails):
    text: str
    logprobs: CompletionLogprobs | None


class ChatChoice(Choice):
    message: MessageReply
    logprobs: ChatLogprobs | None


class ChatChunkChoice(Choice):
    delta: MessageReply
    logprobs: ChatLogprobs | None


class Envelope(TypedDict):
    """A stream's first chunk has `seed`, and its last `timing`. `stream_options` decides on `usage`."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str  # The version of the weights.
    seed: NotRequired[int]
    usage: NotRequired[Usage]
    timing: NotRequired[Timing]
    metrics: NotRequired[dict[str, float | None]]


class Completion(Envelope):
    choices: list[CompletionChoice]


class ChatCompletion(Envelope, PromptDetails):
    choices: list[ChatChoice] | list[ChatChunkChoice]
    prompt_text: NotRequired[str]


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    root: str
    parent: str | None
    max_model_len: int | None
    task: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokenized(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(TypedDict):
    prompt: str


class Version(TypedDict):
    version: str


class TokenizerInfo(TypedDict):
    """It also has the other settings of tokenizer_config.json."""

    tokenizer_class: str
    chat_template: NotRequired[str]
