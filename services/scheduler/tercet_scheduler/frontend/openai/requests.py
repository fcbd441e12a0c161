"""The bodies of completions, chat and vLLM's own routes, and the protos that they become."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, cast

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, ValidationInfo, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.errors import bad_field, invalid
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Int32,
    StopStrings,
    Strings,
    TokenIds,
    Unsupported,
    described_as,
)
from tercet_scheduler.frontend.http.generation_fields import GenerationFields
from tercet_scheduler.frontend.openai.chat_messages import Conversation, Message
from tercet_scheduler.frontend.openai.response_format import ResponseFormat, StructuredOutputs
from tercet_scheduler.frontend.openai.torch_file import read_torch_file
from tercet_scheduler.input_processing.media.data_urls import decode_base64
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.limits import MAX_PROMPTS

DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Annotated[Any, Unsupported(False)] = None


class ResumedChoice(Body):
    index: Annotated[int, Field(ge=0, le=2**32 - 1)]
    token_ids: TokenIds | None = None
    finished: bool | None = None


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """The fields of a body that shape its reply. The body itself may be large, and is not kept."""

    stream: bool
    stream_options: StreamOptions | None
    return_token_ids: bool
    tokens_as_ids: bool
    echo: bool
    has_prompt_logprobs: bool
    has_listed_ids: bool  # The request has logprob_token_ids.
    logprobs: int | None = None  # The number of alternatives, if logprobs are wanted.
    is_chat: bool = False
    include_reasoning: bool = True
    has_prompt_text: bool = False


class GenerationBody(GenerationFields):
    """What completions and chat have in common."""

    n: Int32 | None = None
    max_tokens: Int32 | None = None
    prompt_logprobs: Int32 | None = None
    logprob_token_ids: TokenIds | None = None
    echo: bool | None = None
    resume_token_ids: TokenIds | None = None
    stop: StopStrings = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None
    resume_choices: Annotated[list[ResumedChoice], FAIL_FAST] | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    metadata: Ignored = None
    store: Ignored = None

    def to_proto(self) -> pb.GenerateRequest:
        if self.stream_options and self.stream_options.model_fields_set and not self.stream:
            raise bad_field("stream_options", "needs stream to be true")
        if self.logprob_token_ids and self.reply_options().logprobs is None:
            raise bad_field("logprob_token_ids", "needs logprobs to be set")
        return self.generate_request(
            n=self.n,
            max_tokens=self.max_tokens,
            prompt_logprobs=self.prompt_logprobs,
            logprob_token_ids=self.logprob_token_ids,
            echo=self.echo,
            resume_token_ids=self.resume_token_ids,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            structured_outputs=self._format(),
            resume_choices=[pb.ResumedChoice(**dict(choice)) for choice in self.resume_choices or ()],
        )

    def reply_options(self) -> ReplyOptions:
        return ReplyOptions(
            stream=bool(self.stream),
            stream_options=self.stream_options,
            return_token_ids=bool(self.return_token_ids),
            tokens_as_ids=bool(self.return_tokens_as_token_ids),
            echo=bool(self.echo),
            has_prompt_logprobs=self.prompt_logprobs is not None,
            has_listed_ids=bool(self.logprob_token_ids),
        )

    def renamed_fields(self) -> dict[str, str]:
        return {} if self.structured_outputs else {"structured_outputs": "response_format"}

    def _format(self) -> pb.StructuredOutputs | None:
        response_format = self.response_format.to_proto() if self.response_format else None
        if self.structured_outputs is None:
            return response_format
        if response_format is not None:
            raise bad_field("response_format", "and structured_outputs cannot both set a format")
        return self.structured_outputs.to_proto()


class CompletionRequest(GenerationBody):
    prompt: Annotated[
        str | TokenIds | Strings | Annotated[list[TokenIds], FAIL_FAST] | None,
        described_as("a string, a list of 32-bit token ids, or a list of either"),
    ] = None
    prompt_embeds: Annotated[str | Strings | None, described_as("a base64 string, or a list of them")] = None
    logprobs: Int32 | None = None

    suffix: Annotated[Any, Unsupported("")] = None

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        prompts, all_embeds = self._prompts(), self._embeds_by_field()
        # Before paying to convert them all.
        check_size("prompt", len(prompts) + len(all_embeds), MAX_PROMPTS, "entries")
        for field, encoded in all_embeds.items():  # They come first, as in vLLM.
            try:
                request.prompts.add(prompt_embeds=read_torch_file(decode_base64(encoded)))
            except ValueError as error:
                raise invalid(field, f"{field}: {error}") from None
        for given in prompts:
            prompt = request.prompts.add(add_special_tokens=self.add_special_tokens)
            if isinstance(given, str):
                prompt.text = given
            else:
                prompt.token_ids.ids.extend(given)
        if self.max_tokens is None:
            request.max_tokens = DEFAULT_COMPLETION_TOKENS
        if self.logprobs is not None:
            request.logprobs = self.logprobs
            if self.echo and self.prompt_logprobs is None:
                request.prompt_logprobs = self.logprobs
        return request

    def reply_options(self) -> ReplyOptions:
        return replace(super().reply_options(), logprobs=self.logprobs)

    def renamed_fields(self) -> dict[str, str]:
        names = super().renamed_fields() | {"prompts": "prompt[]" if self._is_batch() else "prompt"}
        if self.prompt_logprobs is None:
            names["prompt_logprobs"] = "logprobs"
        if fields := list(self._embeds_by_field()):
            fields += [f"prompt[{i}]" if self._is_batch() else "prompt" for i in range(len(self._prompts()))]
            names |= {"prompts": "prompt_embeds", **{f"prompts[{i}]": name for i, name in enumerate(fields)}}
        return names

    def _prompts(self) -> list[str | list[int]]:
        if self.prompt_embeds and not self.prompt:  # The openai package demands a prompt, so clients send "".
            return []
        if self.prompt is None:
            raise invalid(
                "prompt", "prompt is missing. Either prompt or prompt_embeds must be provided and non-empty."
            )
        return cast(list[str | list[int]], self.prompt if self._is_batch() else [self.prompt])

    def _embeds_by_field(self) -> dict[str, str]:
        if isinstance(self.prompt_embeds, str):
            return {"prompt_embeds": self.prompt_embeds}
        return {f"prompt_embeds[{index}]": each for index, each in enumerate(self.prompt_embeds or ())}

    def _is_batch(self) -> bool:
        return isinstance(self.prompt, list) and not (self.prompt and isinstance(self.prompt[0], int))


class KvTransferParams(Body):
    prompt_token_ids: TokenIds | None = None


def _refuse_connector_keys(value: object) -> object:
    """Any other key is for one of vLLM's KV connectors, whose proxy would wait for an answer to it."""
    if isinstance(value, dict) and value.keys() - {"prompt_token_ids"}:
        raise ValueError("may have only prompt_token_ids, since a cell hands KV blocks over by itself")
    return value


class ChatRequest(GenerationBody, Conversation):
    messages: Annotated[list[Message], FAIL_FAST]
    max_completion_tokens: Int32 | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None
    kv_transfer_params: Annotated[KvTransferParams | None, BeforeValidator(_refuse_connector_keys)] = None

    prediction: Ignored = None
    verbosity: Ignored = None

    audio: Annotated[Any, Unsupported()] = None
    function_call: Annotated[Any, Unsupported("none")] = None
    functions: Annotated[Any, Unsupported([])] = None
    modalities: Annotated[Any, Unsupported(["text"])] = None
    moderation: Annotated[Any, Unsupported()] = None
    web_search_options: Annotated[Any, Unsupported()] = None

    def to_proto(self) -> pb.GenerateRequest:
        request = super().to_proto()
        prompt = request.prompts.add(
            chat=self.chat(self.messages), add_special_tokens=self.add_special_tokens
        )
        if self.kv_transfer_params and (ids := self.kv_transfer_params.prompt_token_ids) is not None:
            prompt.chat.prompt_token_ids.CopyFrom(pb.TokenIds(ids=ids))
        if self.max_completion_tokens is not None:
            request.max_tokens = self.max_completion_tokens
        if self.logprobs:
            request.logprobs = self.top_logprobs or 0
        elif self.top_logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        return request

    def reply_options(self) -> ReplyOptions:
        return replace(
            super().reply_options(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            is_chat=True,
            include_reasoning=self.include_reasoning is not False,
            has_prompt_text=bool(self.return_prompt_text),
        )

    def renamed_fields(self) -> dict[str, str]:
        names = super().renamed_fields() | {"prompts": "messages", "logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names


class InvocationRequest(Body):
    """The body of chat if it has `messages`, and otherwise that of completions."""

    @model_validator(mode="wrap")
    @classmethod
    def _choose(cls, data: object, handler: ModelWrapValidatorHandler[Any], info: ValidationInfo) -> Any:
        model = ChatRequest if isinstance(data, dict) and "messages" in data else CompletionRequest
        return model.model_validate(data, context=info.context)


class TokenizeRequest(Conversation):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[Message], FAIL_FAST] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None

    response_format: Annotated[Any, Unsupported()] = None

    def to_proto(self) -> pb.TokenizeRequest:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "set exactly one of prompt and messages")
        request = pb.TokenizeRequest(
            model=self.model or "",
            prompt=pb.Prompt(add_special_tokens=self.add_special_tokens),
            return_token_strs=bool(self.return_token_strs),
        )
        if self.prompt is None:
            request.prompt.chat.CopyFrom(self.chat(self.messages or []))
        elif stray := [name for name in Conversation.model_fields if getattr(self, name)]:
            raise invalid(stray[0], f"{', '.join(stray)} can be used with messages, but not with prompt")
        else:
            request.prompt.text = self.prompt
        return request

    def renamed_fields(self) -> dict[str, str]:
        return {"prompt": "messages" if self.prompt is None else "prompt"}


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds

    def to_proto(self) -> pb.DetokenizeRequest:
        return pb.DetokenizeRequest(model=self.model or "", token_ids=self.tokens)

    def renamed_fields(self) -> dict[str, str]:
        return {"token_ids": "tokens"}


class LoadLoraAdapterRequest(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None
    is_3d_lora_weight: Annotated[None, Unsupported(False)] = None

    def to_proto(self) -> pb.LoadLoraAdapterRequest:
        return pb.LoadLoraAdapterRequest(
            lora_name=self.lora_name, lora_path=self.lora_path, load_inplace=bool(self.load_inplace)
        )


class UnloadLoraAdapterRequest(Body):
    lora_name: str
    lora_int_id: Annotated[None, Unsupported()] = None

    def to_proto(self) -> pb.UnloadLoraAdapterRequest:
        return pb.UnloadLoraAdapterRequest(lora_name=self.lora_name)
