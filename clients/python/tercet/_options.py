"""The keywords of each call. They have the names and meanings of inference.proto; None leaves one unset."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

type JsonObject = Mapping[str, Any]
type Prompt = str | Sequence[int] | Mapping[Literal["prompt_embeds"], Any]
type Prompts = Prompt | Sequence[Prompt]
type Input = str | Sequence[int] | JsonObject  # The last has `messages`.
type Inputs = Input | Sequence[Input]
type Texts = str | Sequence[str]


class StructuredOutputs(TypedDict, total=False):
    """The format that the output must have. Give exactly one key."""

    json: JsonObject | str
    json_object: bool
    regex: str
    choice: Sequence[str]
    grammar: str
    structural_tag: JsonObject | str


class ResumedChoice(TypedDict, total=False):
    """What an earlier stream delivered of one choice."""

    index: int
    token_ids: Sequence[int]
    finished: bool


class PromptOptions(TypedDict, total=False):
    model: str | None
    add_special_tokens: bool | None


class TemplateOptions(TypedDict, total=False):
    tools: Sequence[JsonObject] | None
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: JsonObject | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    prompt_token_ids: Sequence[int] | None


class GenerateOptions(PromptOptions, total=False):
    """The keywords of `generate` and `stream_generate`."""

    request_id: str | None
    n: int | None
    priority: int | None
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None

    seed: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    structured_outputs: StructuredOutputs | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    thinking_token_budget: int | None

    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None

    logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    prompt_logprobs: int | None
    echo: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    return_blocks: bool | None

    resume_token_ids: Sequence[int] | None
    resume_choices: Sequence[ResumedChoice] | None
    weight_version: str | None


class ChatOptions(GenerateOptions, TemplateOptions, total=False):
    """The keywords of `chat` and `stream_chat`."""


class TokenizeOptions(PromptOptions, TemplateOptions, total=False):
    """The keywords of `tokenize`. Those of the chat template apply only to messages."""

    return_token_strs: bool | None


class PoolingOptions(TypedDict, total=False):
    model: str | None
    request_id: str | None
    priority: int | None
    cache_salt: str | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    use_activation: bool | None
    prompt_name: str | None
    instruction: str | None
    chat_template_kwargs: JsonObject | None


class ClassifyOptions(PoolingOptions, total=False):
    """The keywords of `classify`."""

    add_special_tokens: bool | None


class EmbedOptions(ClassifyOptions, total=False):
    """The keywords of `embed`."""

    dimensions: int | None


class ScoreOptions(PoolingOptions, total=False):
    """The keywords of `score`."""

    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


class RerankOptions(ScoreOptions, total=False):
    """The keywords of `rerank`."""

    top_n: int | None
