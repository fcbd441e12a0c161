"""Messages and tools as OpenAI spells them, and the Chat proto that they become."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    JsonObject,
    Unsupported,
    by_type,
    described_as,
    json_text,
    text_as_parts,
)
from tercet_scheduler.frontend.http.generation_fields import (
    MESSAGE_SYNONYMS,
    TOOL_SYNONYMS,
    template_variables_json,
)
from tercet_scheduler.frontend.http.image_parts import ImagePart, image_at
from tercet_scheduler.frontend.openai.torch_file import read_torch_file
from tercet_scheduler.input_processing.media.data_urls import decode_base64

TOOL_CHOICES = {
    None: pb.TOOL_CHOICE_UNSPECIFIED,
    "none": pb.TOOL_CHOICE_NONE,
    "auto": pb.TOOL_CHOICE_AUTO,
    "required": pb.TOOL_CHOICE_REQUIRED,
}


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(text=self.text)


class ImageUrl(Body):
    url: str
    detail: Ignored = None  # The model's processor decides the size.


class ImageUrlPart(ImagePart):
    type: Literal["image_url"]
    image_url: Annotated[
        ImageUrl,
        BeforeValidator(
            lambda value: {"url": value} if isinstance(value, str) else value,
            json_schema_input_type=str | ImageUrl,
        ),
    ]
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None
    uuid: Ignored = None  # vLLM's key for its cache. Here an image is known by its bytes.

    def read_image(self) -> pb.Image:
        return image_at(self.image_url.url)


class PromptEmbedsPart(Body):
    type: Literal["prompt_embeds"]
    data: str
    _embeds: pb.PromptEmbeds = PrivateAttr()

    def to_part(self) -> pb.ContentPart:
        return pb.ContentPart(prompt_embeds=self._embeds)

    @model_validator(mode="after")
    def _keep_embeds(self) -> Self:
        self._embeds = read_torch_file(decode_base64(self.data))
        return self


_Part = Annotated[
    TextPart | ImageUrlPart | PromptEmbedsPart, by_type(TextPart, ImageUrlPart, PromptEmbedsPart)
]
Content = Annotated[
    list[_Part], FAIL_FAST, BeforeValidator(text_as_parts, json_schema_input_type=str | list[_Part])
]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class CalledFunction(Body):
    name: str
    arguments: str
    parsed_arguments: Ignored = None  # The openai package adds it to a reply, which is then sent back.


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction
    index: Ignored = None


class Message(Body):
    synonyms = MESSAGE_SYNONYMS

    role: str
    content: Content | None = None
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    # Clients add these to a message. They say nothing that `content` and `reasoning` do not.
    annotations: Ignored = None
    cache_control: Ignored = None
    parsed: Ignored = None
    provider_specific_fields: Ignored = None
    thinking_blocks: Ignored = None
    type: Ignored = None

    audio: Annotated[Any, Unsupported()] = None
    function_call: Annotated[Any, Unsupported()] = None
    refusal: Annotated[Any, Unsupported()] = None

    def to_proto(self) -> pb.Message:
        parts = self.content or []
        # To the proto, empty content is no content, so an empty text travels as a part.
        text = parts[0].text if len(parts) == 1 and isinstance(parts[0], TextPart) else ""
        return pb.Message(
            role=self.role,
            content=text,
            parts=[] if text else [part.to_part() for part in parts],
            name=self.name or "",
            tool_calls=[
                pb.ToolCall(id=call.id or "", name=call.function.name, arguments_json=call.function.arguments)
                for call in self.tool_calls or ()
            ],
            tool_call_id=self.tool_call_id or "",
            reasoning=self.reasoning or self.reasoning_content or "",
        )


class Function(Body):
    synonyms = TOOL_SYNONYMS

    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    defer_loading: Annotated[Any, Unsupported(False)] = None


class Tool(Body):
    synonyms = TOOL_SYNONYMS  # They belong in `function`.

    type: Literal["function"] | None = None
    function: Function
    cache_control: Ignored = None
    defer_loading: Annotated[Any, Unsupported(False)] = None

    def to_proto(self) -> pb.Tool:
        function = self.function
        return pb.Tool(
            name=function.name,
            description=function.description or "",
            parameters_json="" if function.parameters is None else json_text(function.parameters),
            strict=function.strict,
        )


class FunctionName(Body):
    name: Annotated[str, Field(min_length=1)]  # To the proto, an empty name means any tool.


class NamedToolChoice(Body):
    type: Literal["function"] | None = None
    function: FunctionName


class Conversation(Body):
    """What the chat template is given, but for the messages, which /tokenize does not require."""

    tools: Annotated[list[Tool], FAIL_FAST] | None = None
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | NamedToolChoice | None,
        described_as('"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'),
    ] = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None
    reasoning_effort: ReasoningEffort | None = None

    chat_template: Annotated[Any, Unsupported()] = None
    documents: Annotated[Any, Unsupported([])] = None
    media_io_kwargs: Annotated[Any, Unsupported({})] = None
    mm_processor_kwargs: Annotated[Any, Unsupported({})] = None

    def chat(self, messages: list[Message]) -> pb.Chat:
        chat = pb.Chat(
            messages=[message.to_proto() for message in messages],
            tools=[tool.to_proto() for tool in self.tools or ()],
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs_json=template_variables_json(
                self.chat_template_kwargs, self.reasoning_effort
            ),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
        )
        if isinstance(self.tool_choice, NamedToolChoice):
            chat.tool_choice = pb.TOOL_CHOICE_REQUIRED
            chat.tool_name = self.tool_choice.function.name
        else:
            chat.tool_choice = TOOL_CHOICES[self.tool_choice]
        return chat
