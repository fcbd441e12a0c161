"""Anthropic's messages and content blocks, and the Chat messages that they become."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.errors import bad_field
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    JsonObject,
    by_type,
    json_text,
    text_as_parts,
)
from tercet_scheduler.frontend.http.chat_turns import add_blocks, add_tool_result, call_block, text_blocks
from tercet_scheduler.frontend.http.generation_fields import MESSAGE_SYNONYMS
from tercet_scheduler.frontend.http.image_parts import ImagePart, image_at
from tercet_scheduler.frontend.http.packed_reasoning import check_packed_reasoning, unpack_reasoning
from tercet_scheduler.input_processing.media.data_urls import decode_base64

# Claude Code begins its system prompt with this line, which holds a hash that changes with each request.
# It is meant for Anthropic's servers. In the prompt, it would keep any prefix from being found in the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Block(Body):
    cache_control: Ignored = None  # Every prefix is cached.


class TextBlock(Block):
    type: Literal["text"]
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None  # The anthropic package adds it to a reply, which is then sent back.


class Base64Source(Body):
    type: Literal["base64"]
    data: str
    media_type: str | None = None  # The file's own header decides its format.


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(ImagePart, Block):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, by_type(Base64Source, UrlSource)]

    def read_image(self) -> pb.Image:
        if isinstance(self.source, UrlSource):
            return image_at(self.source.url)
        return pb.Image(data=decode_base64(self.source.data))


class ThinkingBlock(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Annotated[str, AfterValidator(check_packed_reasoning)] | None = None


class RedactedThinkingBlock(Block):
    type: Literal["redacted_thinking"]
    data: Ignored = None  # Only Anthropic can read it.


class ToolUseBlock(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject
    caller: Ignored = None


class ToolReferenceBlock(Block):
    """A tool that a client's own search has found. The model already has its definition."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


_ResultPart = Annotated[
    TextBlock | ImageBlock | ToolReferenceBlock, by_type(TextBlock, ImageBlock, ToolReferenceBlock)
]


class ToolResultBlock(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: (
        Annotated[
            list[_ResultPart],
            FAIL_FAST,
            BeforeValidator(text_as_parts, json_schema_input_type=str | list[_ResultPart]),
        ]
        | None
    ) = None
    is_error: bool | None = None

    def blocks(self) -> list[pb.ContentBlock]:
        """Chat templates have no place for `is_error`, so the text says it."""
        blocks = [
            part.to_block() if isinstance(part, ImageBlock) else pb.ContentBlock(text=part.text)
            for part in self.content or ()
        ]
        if not blocks or (self.is_error and blocks[0].HasField("image")):
            blocks.insert(0, pb.ContentBlock(text=""))
        if self.is_error:
            blocks[0].text = f"Error: {blocks[0].text}"
        return blocks


_Block = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(TextBlock, ImageBlock, ThinkingBlock, RedactedThinkingBlock, ToolUseBlock, ToolResultBlock),
]
SystemPrompt = Annotated[
    list[Annotated[TextBlock, by_type(TextBlock)]],
    FAIL_FAST,
    BeforeValidator(text_as_parts, json_schema_input_type=str | list[TextBlock]),
]


Effort = Literal["low", "medium", "high", "xhigh", "max"]


class TurnConfig(Body):
    effort: Effort | None = None


class InputMessage(Body):
    synonyms = MESSAGE_SYNONYMS

    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[_Block], FAIL_FAST, BeforeValidator(text_as_parts, json_schema_input_type=str | list[_Block])
    ]
    output_config: TurnConfig | None = None
    clear_at: Literal["next_user_message", "never"] | None = None

    def add_to(self, chat: pb.Chat, field: str) -> None:
        """Each tool result becomes a message of its own, ahead of the message for the other blocks."""
        blocks: list[pb.ContentBlock] = []
        has_results = False
        for index, block in enumerate(self.content):
            role = "user" if isinstance(block, ToolResultBlock | ImageBlock) else "assistant"
            if not isinstance(block, TextBlock) and self.role != role:
                problem = f"is a block of the type {block.type}, which only a message of the {role} may hold"
                raise bad_field(f"{field}.content[{index}]", problem)
            if isinstance(block, TextBlock):
                blocks.append(pb.ContentBlock(text=block.text))
            elif isinstance(block, ImageBlock):
                blocks.append(block.to_block())
            elif isinstance(block, ThinkingBlock):
                blocks.append(pb.ContentBlock(reasoning=block.thinking or unpack_reasoning(block.signature)))
            elif isinstance(block, ToolUseBlock):
                blocks.append(call_block(block.id, block.name, json_text(block.input)))
            elif isinstance(block, ToolResultBlock):
                add_tool_result(chat, block.tool_use_id, block.blocks())
                has_results = True
        if blocks or not has_results:
            add_blocks(chat, self._role_in(chat), blocks)

    def _role_in(self, chat: pb.Chat) -> str:
        """A system message within the conversation becomes the user's text, and so stays in its place.

        Many templates would have it moved to the top, where each new one would change the whole prefix.
        """
        is_late = self.role == "system" and bool(chat.messages) and chat.messages[-1].role != "system"
        return "user" if is_late else self.role


def add_messages(chat: pb.Chat, messages: Sequence[InputMessage]) -> None:
    last_user = max((index for index, each in enumerate(messages) if each.role == "user"), default=-1)
    for index, message in enumerate(messages):
        is_cleared = message.clear_at == "next_user_message" and index < last_user
        if message.role != "system" or (message.content and not is_cleared):
            message.add_to(chat, f"messages[{index}]")
    _continue_prefill(chat)


def add_system_prompt(chat: pb.Chat, system: Sequence[TextBlock]) -> None:
    if texts := [text for block in system if (text := _BILLING_LINE.sub("", block.text))]:
        add_blocks(chat, "system", text_blocks(texts))


def _continue_prefill(chat: pb.Chat) -> None:
    """In this API, a last message of the assistant's is the beginning of the reply."""
    if not chat.messages or (last := chat.messages[-1]).role != "assistant":
        return
    if any(block.HasField("tool_call") for block in last.blocks):
        raise bad_field("messages", "ends with a tool_use block, which needs a tool_result after it")
    if any(block.text for block in last.blocks):
        chat.continue_final_message = True
    else:
        del chat.messages[-1]
