"""The fields that every route that generates has in common."""

import itertools
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Strict, WithJsonSchema

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Int32,
    Int64,
    Strings,
    TokenIds,
    Unsupported,
    json_text,
    synonym_groups,
)

_MAX_KEYS_NAMED = 8
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # DeepSeek's and Granite's templates read the second.
_INTEGER = re.compile(r"\s*[-+]?\d+(\.0*)?\s*")
_TOKEN_ID_KEYS = {"type": "object", "propertyNames": {"pattern": "^[0-9]+$"}}


def _check_token_id_keys(value: object) -> object:
    keys = (key for key in (value if isinstance(value, dict) else ()) if not _INTEGER.fullmatch(str(key)))
    if named := [repr(key[:32]) for key in itertools.islice(keys, _MAX_KEYS_NAMED)]:
        raise ValueError(f"must have token ids as its keys, and not these: {', '.join(named)}")
    return value


_LogitBias = Annotated[
    dict[Int32, float],
    FAIL_FAST,
    BeforeValidator(_check_token_id_keys),
    WithJsonSchema({**_TOKEN_ID_KEYS, "additionalProperties": {"type": "number"}}),
]
# What other APIs and servers call the same option. Dropping one of these would change the output unnoticed.
_SYNONYMS = synonym_groups(
    "max_tokens max_completion_tokens max_output_tokens max_new_tokens max_tokens_to_sample n_predict",
    "stop stop_sequences",
    "repetition_penalty repeat_penalty",
    "response_format text output_config output_format structured_outputs format json_schema grammar "
    "guided_json guided_regex guided_choice guided_grammar",
    "reasoning reasoning_effort thinking enable_thinking",
    "instructions system",
    "input messages prompt",
    # Options that only some routes have.
    "add_generation_prompt",
    "add_special_tokens",
    "chat_template_kwargs",
    "continue_final_message",
    "conversation previous_response_id",
    "documents",
    "function_call tool_choice",
    "functions tools",
    "include_reasoning",
    "logprobs top_logprobs",
    "parallel_tool_calls",
    "prompt_embeds",
    "return_prompt_text",
    "return_tokens_as_token_ids",
    "suffix",
)


# What one API's message or tool may hold, and another's lacks.
MESSAGE_SYNONYMS = synonym_groups(
    "content parts blocks", "images", "tool_calls", "tool_call_id", "reasoning reasoning_content"
)
TOOL_SYNONYMS = synonym_groups("parameters input_schema inputSchema", "strict")


class PromptCacheOptions(Body):
    prewarm: Annotated[Any, Unsupported(False)] = None  # It asks for no output.

    comparison_response_id: Ignored = None
    mode: Ignored = None
    ttl: Ignored = None


class SamplingFields(Body):
    """The fields that GenerateRequest has under the same name and type."""

    model: str | None = None
    request_id: str | None = None
    priority: Int32 | None = None
    cache_salt: str | None = None
    weight_version: str | None = None
    truncate_prompt_tokens: Int32 | None = None
    seed: Int64 | None = None
    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _LogitBias | None = None
    bad_words: Strings | None = None
    thinking_token_budget: Annotated[Int32, Strict()] | None = None
    min_tokens: Int32 | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None


class GenerationFields(SamplingFields):
    synonyms = _SYNONYMS

    allowed_token_ids: TokenIds | None = None
    truncation_side: Literal["left", "right"] | None = None
    stream: bool | None = None
    prompt_cache_options: PromptCacheOptions | None = None

    # Labels, and hints for billing, routing, caching or pacing. No reply depends on them.
    cache_control: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    session_id: Ignored = None
    stream_interval: Ignored = None
    user: Ignored = None

    best_of: Annotated[Any, Unsupported(1)] = None
    ec_transfer_params: Annotated[Any, Unsupported({})] = None
    kv_transfer_params: Annotated[Any, Unsupported({})] = None
    length_penalty: Annotated[Any, Unsupported(1)] = None
    mm_payload: Annotated[Any, Unsupported("tensors")] = None
    repetition_detection: Annotated[Any, Unsupported()] = None
    return_mm_kwargs: Annotated[Any, Unsupported(False)] = None
    return_token_offsets: Annotated[Any, Unsupported(False)] = None
    return_weight_versions: Annotated[Any, Unsupported(False)] = None
    routed_experts_prompt_start: Annotated[Any, Unsupported(0)] = None
    spaces_between_special_tokens: Annotated[Any, Unsupported(True)] = None
    use_beam_search: Annotated[Any, Unsupported(False)] = None
    vllm_xargs: Annotated[Any, Unsupported({})] = None
    watermarking: Annotated[Any, Unsupported(False)] = None

    def generate_request(self, **fields: Any) -> pb.GenerateRequest:
        return pb.GenerateRequest(
            **{name: getattr(self, name) for name in SamplingFields.model_fields},
            allowed_token_ids=None
            if self.allowed_token_ids is None
            else pb.TokenIds(ids=self.allowed_token_ids),
            truncation_side=pb.TRUNCATION_SIDE_RIGHT
            if self.truncation_side == "right"
            else pb.TRUNCATION_SIDE_LEFT,
            **fields,
        )


class SingleReplyFields(GenerationFields):
    """The base of the APIs whose reply is one message, with no place for choices, logprobs or token ids."""

    n: Annotated[Any, Unsupported(1)] = None
    chat_template: Annotated[Any, Unsupported()] = None
    echo: Annotated[Any, Unsupported(False)] = None
    logprob_token_ids: Annotated[Any, Unsupported([])] = None
    logprobs: Annotated[Any, Unsupported(False)] = None
    prompt_logprobs: Annotated[Any, Unsupported()] = None
    resume_choices: Annotated[Any, Unsupported([])] = None
    resume_token_ids: Annotated[Any, Unsupported([])] = None
    return_token_ids: Annotated[Any, Unsupported(False)] = None
    top_logprobs: Annotated[Any, Unsupported(0)] = None


def template_variables_json(
    given: Mapping[str, Any] | None, effort: str | None, *, thinks: bool | None = None
) -> str:
    """Add the request's reasoning options to its `chat_template_kwargs`, as templates name them."""
    variables = dict(given or {})
    if thinks is None and effort:
        thinks = effort != "none"
    if thinks is not None:
        chosen = next((variables[name] for name in _THINKING_SWITCHES if name in variables), thinks)
        variables = dict.fromkeys(_THINKING_SWITCHES, chosen) | variables
    if effort:
        variables["reasoning_effort"] = effort
    return json_text(variables) if variables else ""
