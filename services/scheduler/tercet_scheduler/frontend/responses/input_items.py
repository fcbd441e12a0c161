"""The input items of the Responses API, and the Chat messages that they become."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Unsupported,
    by_type,
    string_as_list,
    text_as_parts,
)
from tercet_scheduler.frontend.http.chat_turns import add_blocks, add_tool_result, call_block
from tercet_scheduler.frontend.http.generation_fields import MESSAGE_SYNONYMS
from tercet_scheduler.frontend.http.image_parts import ImagePart, image_at
from tercet_scheduler.frontend.http.packed_reasoning import check_packed_reasoning, unpack_reasoning
from tercet_scheduler.frontend.responses.tenant_responses import TenantResponses, item_in, response_in
from tercet_scheduler.frontend.responses.tools import AnyTool, custom_arguments, function_name
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.limits import MAX_REQUEST_BYTES


class InputText(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None  # The openai package adds it to a reply, which is then sent back.
    prompt_cache_breakpoint: Ignored = None


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


class InputImage(ImagePart):
    type: Literal["input_image"]
    image_url: str | None = None

    detail: Ignored = None  # The model's processor decides the size.
    prompt_cache_breakpoint: Ignored = None
    file_id: Annotated[Any, Unsupported()] = None

    def read_image(self) -> pb.Image:
        return image_at(self.image_url or "")


_TextPart = Annotated[InputText | RefusalPart, by_type(InputText, RefusalPart)]
_TextParts = Annotated[
    list[_TextPart], FAIL_FAST, BeforeValidator(text_as_parts, json_schema_input_type=str | list[_TextPart])
]
_Part = Annotated[InputText | RefusalPart | InputImage, by_type(InputText, RefusalPart, InputImage)]
_Parts = Annotated[
    list[_Part], FAIL_FAST, BeforeValidator(text_as_parts, json_schema_input_type=str | list[_Part])
]


class Item(Body):
    id: Ignored = None
    status: Ignored = None


class MessageItem(Item):
    synonyms = MESSAGE_SYNONYMS

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    phase: Ignored = None

    def add_to(self, chat: pb.Chat) -> None:
        add_blocks(chat, self.role, map(_block, self.content))


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: _TextParts | None = None
    encrypted_content: Annotated[str, AfterValidator(check_packed_reasoning)] | None = None
    summary: _TextParts | None = None

    def add_to(self, chat: pb.Chat) -> None:
        if text := _joined(self.content) or unpack_reasoning(self.encrypted_content) or _joined(self.summary):
            add_blocks(chat, "assistant", [pb.ContentBlock(reasoning=text)])


class CallItem(Item):
    call_id: str
    name: str
    namespace: str | None = None
    caller: Ignored = None

    def _add_call(self, chat: pb.Chat, arguments_json: str) -> None:
        name = function_name(self.name, self.namespace)
        add_blocks(chat, "assistant", [call_block(self.call_id, name, arguments_json)])


class FunctionCallItem(CallItem):
    type: Literal["function_call"]
    arguments: str
    parsed_arguments: Ignored = None

    def add_to(self, chat: pb.Chat) -> None:
        self._add_call(chat, self.arguments)


class CustomToolCallItem(CallItem):
    type: Literal["custom_tool_call"]
    input: str

    def add_to(self, chat: pb.Chat) -> None:
        self._add_call(chat, custom_arguments(self.input))


class CallOutputItem(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Parts

    name: Ignored = None
    namespace: Ignored = None

    def add_to(self, chat: pb.Chat) -> None:
        add_tool_result(chat, self.call_id, map(_block, self.output))


class ItemReference(Body):
    """An output item of a stored response."""

    type: Literal["item_reference"]
    id: str


class AdditionalTools(Item):
    """Tools that join the request's own."""

    type: Literal["additional_tools"]
    tools: Annotated[list[AnyTool], FAIL_FAST]
    role: Ignored = None


def _type_bare_id(item: object) -> object:
    """A reference, like a message, may leave out its type."""
    if isinstance(item, dict) and "id" in item and "role" not in item and not item.get("type"):
        return {**item, "type": "item_reference"}
    return item


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | FunctionCallItem
    | CustomToolCallItem
    | CallOutputItem
    | ItemReference
    | AdditionalTools,
    by_type(
        MessageItem,
        ReasoningItem,
        FunctionCallItem,
        CustomToolCallItem,
        CallOutputItem,
        ItemReference,
        AdditionalTools,
        default="message",
    ),
    BeforeValidator(_type_bare_id),
]
Input = Annotated[
    list[InputItem],
    FAIL_FAST,
    BeforeValidator(
        string_as_list(lambda text: {"role": "user", "content": text}),
        json_schema_input_type=str | list[InputItem],
    ),
]


def read_conversation(
    previous_response_id: str | None, items: Sequence[InputItem], stored: TenantResponses
) -> pb.Chat:
    """Return a Chat that has only messages: those of the previous response, and then the items'."""
    chat, stored_bytes = pb.Chat(), 0
    item_ids = (item.id for item in items if isinstance(item, ItemReference))
    context = stored.get_context(previous_response_id, item_ids)
    if previous_response_id is not None:
        previous = response_in(context, previous_response_id, "previous_response_id")
        stored_bytes = len(previous.history) + sum(map(len, previous.output))
        _check_stored_bytes("previous_response_id", stored_bytes)
        chat.MergeFromString(previous.history)
        add_blocks(chat, "assistant", map(pb.ContentBlock.FromString, previous.output))
    for index, item in enumerate(items):
        if isinstance(item, ItemReference):
            block = item_in(context, item.id, f"input[{index}].id")
            stored_bytes += block.ByteSize()
            _check_stored_bytes("input", stored_bytes)
            add_blocks(chat, "assistant", [block])
        elif not isinstance(item, AdditionalTools):
            item.add_to(chat)
    return chat


def _check_stored_bytes(field: str, num_bytes: int) -> None:
    """A small body can name a long chain of responses, or a large item many times."""
    check_size(field, num_bytes, MAX_REQUEST_BYTES, "or more bytes of referenced items")


def _block(part: InputText | RefusalPart | InputImage) -> pb.ContentBlock:
    return part.to_block() if isinstance(part, InputImage) else pb.ContentBlock(text=part.text)


def _joined(parts: Sequence[InputText | RefusalPart] | None) -> str:
    return "\n".join(part.text for part in parts or ())
