"""The body of /v1/responses, and the proto that it becomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.errors import bad_field, quoted
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Int32,
    JsonObject,
    LeftOutTool,
    StopStrings,
    Strings,
    Unsupported,
    by_type,
    json_text,
)
from tercet_scheduler.frontend.http.field_names import FieldPaths
from tercet_scheduler.frontend.http.generation_fields import SingleReplyFields, template_variables_json
from tercet_scheduler.frontend.openai.chat_messages import TOOL_CHOICES, ReasoningEffort
from tercet_scheduler.frontend.responses.input_items import (
    AdditionalTools,
    Input,
    ItemReference,
    read_conversation,
)
from tercet_scheduler.frontend.responses.reply_types import RepeatedFields
from tercet_scheduler.frontend.responses.tenant_responses import TenantResponses
from tercet_scheduler.frontend.responses.tools import (
    AnyTool,
    OfferedTool,
    ToolName,
    flatten_tools,
    function_name,
)
from tercet_scheduler.input_processing.validation import check_size

_LOGPROBS = "message.output_text.logprobs"
_ENCRYPTED_REASONING = "reasoning.encrypted_content"


class ChosenTool(Body):
    type: Literal["function", "custom"]
    name: Annotated[str, Field(min_length=1)]
    namespace: str | None = None

    @property
    def function_name(self) -> str:
        return function_name(self.name, self.namespace)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        list[Annotated[ChosenTool | LeftOutTool, by_type(ChosenTool, other=LeftOutTool)]], FAIL_FAST
    ]


class ToolMode(Body):
    """The object that a bare string in `tool_choice` is read as."""

    type: Literal["none", "auto", "required"]


_ToolChoice = Annotated[
    ToolMode | ChosenTool | AllowedTools,
    by_type(ToolMode, ChosenTool, AllowedTools),
    BeforeValidator(
        lambda choice: {"type": choice} if isinstance(choice, str) else choice,
        json_schema_input_type=Literal["none", "auto", "required"] | ChosenTool | AllowedTools,
    ),
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    schema_: JsonObject | None = Field(None, alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("schema must be given with the type json_schema, and only with it")
        return self

    def to_proto(self) -> pb.StructuredOutputs | None:
        if self.schema_ is not None:
            return pb.StructuredOutputs(json=json_text(self.schema_))
        return pb.StructuredOutputs(json_object=True) if self.type == "json_object" else None


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Ignored = None


class ReasoningOptions(Body):
    effort: ReasoningEffort | None = None

    # The reply has the reasoning itself, and the chat template decides how much of it later turns see.
    context: Ignored = None
    generate_summary: Ignored = None
    summary: Ignored = None


class ResponsesStreamOptions(Body):
    include_obfuscation: Annotated[Any, Unsupported(False)] = None


@dataclass(frozen=True, kw_only=True)
class ResponseOptions:
    """What the reply needs of a body. The body itself takes far more memory, and is not kept."""

    stream: bool
    packs_reasoning: bool
    tool_names: Mapping[str, ToolName]  # By the name that the model knows.
    repeated_json: bytes  # RepeatedFields, encoded once.
    history: bytes | None  # As in StoredResponse. None if the response is not to be stored.
    renamed: FieldPaths

    @property
    def num_bytes(self) -> int:
        """The memory that these take, with the copy of the repeated fields in an event or in the reply."""
        return 2 * len(self.repeated_json) + len(self.history or b"")


class ResponsesRequest(SingleReplyFields):
    input: Input | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Int32 | None = None
    stop: StopStrings = None
    tools: Annotated[list[AnyTool], FAIL_FAST] | None = None
    tool_choice: _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: Strings | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None
    stream_options: ResponsesStreamOptions | None = None

    client_metadata: Ignored = None
    max_tool_calls: Ignored = None  # It counts only the calls of hosted tools.

    background: Annotated[Any, Unsupported(False)] = None
    context_management: Annotated[Any, Unsupported([])] = None
    conversation: Annotated[Any, Unsupported()] = None
    moderation: Annotated[Any, Unsupported()] = None
    prompt: Annotated[Any, Unsupported()] = None
    truncation: Annotated[Any, Unsupported("disabled")] = None

    @property
    def is_self_contained(self) -> bool:
        has_references = any(isinstance(item, ItemReference) for item in self.input or ())
        return self.previous_response_id is None and not has_references

    def convert(self, stored: TenantResponses) -> tuple[pb.GenerateRequest, ResponseOptions]:
        if _LOGPROBS in (self.include or ()):
            raise bad_field("include", f"has {_LOGPROBS}, which is not supported here; use chat completions")
        conversation = read_conversation(self.previous_response_id, self.input or (), stored)
        tools = self._offered_tools()
        request = self.generate_request(
            max_tokens=self.max_output_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            structured_outputs=self._format.to_proto(),
        )
        self._fill_chat(request.prompts.add().chat, conversation, tools)
        stores = self.store is not False and stored.is_enabled
        return request, ResponseOptions(
            stream=bool(self.stream),
            packs_reasoning=_ENCRYPTED_REASONING in (self.include or ()),
            tool_names={tool.function.name: tool.name for tool in tools},
            repeated_json=self._repeated_json(stores=stores),
            history=conversation.SerializeToString() if stores else None,
            renamed={
                **dict.fromkeys(("prompts", "messages"), "input"),
                "max_tokens": "max_output_tokens",
                "structured_outputs": "text.format",
                "tool_choice": "tool_choice",
                **{f"tools[{index}]": tool.field for index, tool in enumerate(tools)},
            },
        )

    @property
    def _format(self) -> TextFormat:
        return (self.text.format if self.text else None) or TextFormat.model_validate({"type": "text"})

    @property
    def _effort(self) -> str | None:
        return self.reasoning.effort if self.reasoning else None

    def _offered_tools(self) -> list[OfferedTool]:
        tools = list(flatten_tools("tools", self.tools or ()))
        for index, item in enumerate(self.input or ()):
            if isinstance(item, AdditionalTools):
                tools += flatten_tools(f"input[{index}].tools", item.tools)
        if isinstance(self.tool_choice, AllowedTools):
            allowed = {each.function_name for each in self.tool_choice.tools if isinstance(each, ChosenTool)}
            if missing := allowed - {tool.function.name for tool in tools}:
                raise bad_field("tool_choice", f"allows {quoted(min(missing))}, but no tool has that name")
            tools = [tool for tool in tools if tool.function.name in allowed]
        check_size("tools", len(tools), limits.MAX_TOOLS, "entries")
        return tools

    def _fill_chat(self, chat: pb.Chat, conversation: pb.Chat, tools: list[OfferedTool]) -> None:
        if self.instructions:
            chat.messages.add(role="system", content=self.instructions)
        chat.MergeFrom(conversation)
        chat.tools.extend(tool.function for tool in tools)
        chat.parallel_tool_calls = self.parallel_tool_calls is not False
        chat.chat_template_kwargs_json = template_variables_json(self.chat_template_kwargs, self._effort)
        if isinstance(choice := self.tool_choice, ChosenTool):
            chat.tool_choice, chat.tool_name = pb.TOOL_CHOICE_REQUIRED, choice.function_name
        elif choice:
            chat.tool_choice = TOOL_CHOICES[choice.mode if isinstance(choice, AllowedTools) else choice.type]

    def _repeated_json(self, *, stores: bool) -> bytes:
        choice = self.tool_choice or ToolMode(type="auto")
        fields = RepeatedFields(
            instructions=self.instructions,
            max_output_tokens=self.max_output_tokens,
            metadata=self.metadata or {},
            parallel_tool_calls=self.parallel_tool_calls is not False,
            previous_response_id=self.previous_response_id,
            reasoning={"effort": self._effort, "summary": None},
            store=stores,
            temperature=self.temperature,
            text={"format": _as_sent(self._format)},
            tool_choice=choice.type if isinstance(choice, ToolMode) else _as_sent(choice),
            tools=[_as_sent(tool) for tool in self.tools or () if not isinstance(tool, LeftOutTool)],
            top_p=self.top_p,
            truncation="disabled",
        )
        return orjson.dumps(fields)


def _as_sent(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(by_alias=True, exclude_none=True)
