"""The JSON of replies. They are plain dicts at run time; these types check them and document them."""

from typing import Any, Literal, NotRequired, TypedDict

type ItemStatus = Literal["in_progress", "completed", "incomplete"]
type ResponseStatus = Literal["in_progress", "completed", "incomplete", "failed"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[Any]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class OutputItemFields(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(OutputItemFields):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(OutputItemFields):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]
    encrypted_content: NotRequired[str]


class OutputCallFields(OutputItemFields):
    call_id: str
    name: str
    namespace: NotRequired[str]


class OutputFunctionCall(OutputCallFields):
    type: Literal["function_call"]
    arguments: str


class OutputCustomToolCall(OutputCallFields):
    type: Literal["custom_tool_call"]
    input: str


type OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomToolCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(TypedDict):
    code: Literal["server_error", "rate_limit_exceeded", "invalid_prompt"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"] | None


class RepeatedFields(TypedDict):
    """What a response repeats of its request. `tools` has only those that the model was told of."""

    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, Any]
    parallel_tool_calls: bool
    previous_response_id: str | None
    reasoning: dict[str, Any]
    store: bool
    temperature: float | None
    text: dict[str, Any]
    tool_choice: str | dict[str, Any]
    tools: list[dict[str, Any]]
    top_p: float | None
    truncation: Literal["disabled"]


class ResponseState(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    seed: int
    weight_version: str
    status: ResponseStatus
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None


class Response(ResponseState, RepeatedFields):
    pass


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response"]
    deleted: bool
