"""The body of /v1/messages and of its count_tokens, and the protos that it becomes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.anthropic.messages import (
    Effort,
    InputMessage,
    SystemPrompt,
    add_messages,
    add_system_prompt,
)
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Int32,
    JsonObject,
    LeftOutTool,
    Strings,
    Unsupported,
    by_type,
    described_as,
    json_text,
)
from tercet_scheduler.frontend.http.field_names import FieldPaths
from tercet_scheduler.frontend.http.generation_fields import SingleReplyFields, template_variables_json

_TOOL_CHOICES = {
    "auto": pb.TOOL_CHOICE_AUTO,
    "any": pb.TOOL_CHOICE_REQUIRED,
    "tool": pb.TOOL_CHOICE_REQUIRED,
    "none": pb.TOOL_CHOICE_NONE,
}


class ClientTool(Body):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: Annotated[list[JsonObject], FAIL_FAST] | None = None
    strict: bool | None = None

    allowed_callers: Ignored = None
    cache_control: Ignored = None
    defer_loading: Ignored = None  # There is no hosted tool search, so the model gets every tool at once.
    eager_input_streaming: Ignored = None  # Arguments are always streamed as they are written.

    def to_proto(self) -> pb.Tool:
        lines = [self.description] if self.description else []
        lines += [f"Example input: {json_text(example)}" for example in self.input_examples or ()]
        schema = json_text(self.input_schema)
        return pb.Tool(
            name=self.name, description="\n".join(lines), parameters_json=schema, strict=self.strict
        )


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: Annotated[str, Field(min_length=1)] | None = None
    disable_parallel_tool_use: bool | None = None

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name must be given with the type tool, and only with it")
        return self


class Thinking(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None
    budget_tokens: Int32 | None = None

    def binding_budget(self, max_tokens: int | None) -> int | None:
        """The largest budget that Anthropic allows, which agents send to any model, stands for none."""
        if self.type == "disabled" or self.budget_tokens is None:
            return None
        return self.budget_tokens if max_tokens is None or self.budget_tokens < max_tokens - 1 else None


class KeepAllThinking(Body):
    """The one edit of the context that removes nothing. Claude Code sends it."""

    type: Literal["clear_thinking_20251015"]
    keep: Annotated[Literal["all"] | dict[Literal["type"], Literal["all"]], described_as('"all"')]


class ContextManagement(Body):
    edits: Annotated[list[Annotated[KeepAllThinking, by_type(KeepAllThinking)]], FAIL_FAST] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Annotated[Any, Unsupported()] = None


@dataclass(frozen=True, kw_only=True)
class MessageOptions:
    """The fields of a body that shape its reply. The body itself may be large, and is not kept."""

    stream: bool
    max_tokens: int | None
    omits_thinking: bool
    renamed: FieldPaths


_Tool = Annotated[ClientTool | LeftOutTool, by_type(ClientTool, default="custom", other=LeftOutTool)]


class MessagesRequest(SingleReplyFields):
    messages: Annotated[list[InputMessage], FAIL_FAST]
    system: SystemPrompt | None = None
    max_tokens: Int32 | None = None
    stop_sequences: Strings | None = None
    tools: Annotated[list[_Tool], FAIL_FAST] | None = None
    tool_choice: AnthropicToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # The earlier place of `output_config.format`.
    context_management: ContextManagement | None = None
    chat_template_kwargs: JsonObject | None = None

    container: Ignored = None
    inference_geo: Ignored = None
    mcp_servers: Ignored = None
    metadata: Ignored = None
    speed: Ignored = None

    # With these, Anthropic supplies part of the conversation, or replies with a summary of it.
    compaction: Annotated[Any, Unsupported()] = None
    resumption: Annotated[Any, Unsupported()] = None
    thread: Annotated[Any, Unsupported()] = None

    def to_proto(self) -> pb.GenerateRequest:
        request = self.generate_request(max_tokens=self.max_tokens, stop=self.stop_sequences)
        if (budget := self._budget) is not None:
            request.thinking_token_budget = budget
        request.prompts.add(chat=self._chat())
        if output_format := self._config_format or self.output_format:
            request.structured_outputs.json = json_text(output_format.schema_)
        return request

    def to_tokenize_proto(self) -> pb.TokenizeRequest:
        return pb.TokenizeRequest(model=self.model or "", prompt=pb.Prompt(chat=self._chat()))

    def reply_options(self) -> MessageOptions:
        return MessageOptions(
            stream=bool(self.stream),
            max_tokens=self.max_tokens,
            omits_thinking=self.thinking is not None and self.thinking.display == "omitted",
            renamed=self.renamed_fields(),
        )

    def renamed_fields(self) -> FieldPaths:
        places = (place for place, tool in enumerate(self.tools or ()) if isinstance(tool, ClientTool))
        return {
            **dict.fromkeys(("prompt", "prompts", "messages"), "messages"),
            "stop": "stop_sequences[]",
            "structured_outputs": "output_config.format" if self._config_format else "output_format",
            "tool_choice": "tool_choice",
            **({} if self._budget is None else {"thinking_token_budget": "thinking.budget_tokens"}),
            **{f"tools[{index}]": f"tools[{place}]" for index, place in enumerate(places)},
        }

    @property
    def _budget(self) -> int | None:
        return self.thinking.binding_budget(self.max_tokens) if self.thinking else None

    @property
    def _config_format(self) -> OutputFormat | None:
        return self.output_config.format if self.output_config else None

    def _chat(self) -> pb.Chat:
        thinks = self.thinking is not None and self.thinking.type != "disabled"
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each and each.effort), None)
        chat = pb.Chat(
            tools=[tool.to_proto() for tool in self.tools or () if isinstance(tool, ClientTool)],
            chat_template_kwargs_json=template_variables_json(
                self.chat_template_kwargs, effort, thinks=thinks
            ),
        )
        if choice := self.tool_choice:
            chat.tool_choice, chat.tool_name = _TOOL_CHOICES[choice.type], choice.name or ""
            chat.parallel_tool_calls = not choice.disable_parallel_tool_use
        if self.messages:  # Otherwise the chat stays empty, which the request handler refuses.
            add_system_prompt(chat, self.system or ())
        add_messages(chat, self.messages)
        return chat
