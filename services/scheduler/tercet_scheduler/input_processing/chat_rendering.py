"""Validates a chat and renders it with the chat template."""

import itertools
from dataclasses import dataclass

from tercet.v1 import inference_pb2 as pb
from tercet_common.text.chat_template import ChatTemplate, RenderError
from tercet_common.text.content_format import JsonObject
from tercet_common.text.response_template import load_response_template
from tercet_scheduler import limits
from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position
from tercet_scheduler.chat_formats.harmony import CHANNEL, MESSAGE
from tercet_scheduler.content import (
    Block,
    Embeds,
    Image,
    Media,
    Message,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
)
from tercet_scheduler.errors import RequestError, bad_field, invalid, quoted
from tercet_scheduler.input_processing.media.blocks import has_media, read_media
from tercet_scheduler.input_processing.media.prompt_media import PromptMedia
from tercet_scheduler.input_processing.tool_call_history import THINKING_KEYS, fit_history
from tercet_scheduler.input_processing.tool_prompt import with_tools_described
from tercet_scheduler.input_processing.tools import ToolUse, read_functions, read_tool_use
from tercet_scheduler.input_processing.validation import check_size, parse_json_object

_MAX_PARTS = 4 * limits.MAX_MESSAGES  # Over all the messages of a chat.


@dataclass(frozen=True, kw_only=True)
class AssistantTurn:
    """What the parser and the grammar need to know about the reply that a prompt asks for."""

    chat_format: ChatFormat
    position: Position
    tool_use: ToolUse | None
    forbids_calls: bool = False  # The chat has tools, but a grammar must keep the model from calling them.
    # What the prompt has written of the reply. Set only if the checkpoint's response_template can read it.
    begun_reply: str | None = None


def render_chat(
    field: str,
    chat: pb.Chat,
    template: ChatTemplate | None,
    chat_format: ChatFormat,
    media: PromptMedia | None = None,
) -> tuple[str, AssistantTurn]:
    """Any images and embeddings are added to `media`, which must then tokenize the text."""
    if template is None:
        raise invalid(field, "the model has no chat template: start the server with --chat-template")
    if not chat.messages:
        raise bad_field(f"{field}.messages", "is empty, but a chat needs at least 1")
    check_size(f"{field}.messages", len(chat.messages), limits.MAX_MESSAGES, "entries")
    num_parts = sum(len(message.parts) + len(message.blocks) for message in chat.messages)
    check_size(f"{field}.messages", num_parts, _MAX_PARTS, "parts")
    messages = [read_message(f"{field}.messages[{index}]", each) for index, each in enumerate(chat.messages)]
    functions = read_functions(field, chat, chat_format)
    tool_use = read_tool_use(field, chat, functions)
    if not tool_use and (chat_format.response_template or not chat_format.calls):
        functions = ()  # No grammar can forbid this model's calls, so it is not told of the tools.
    support = template.tool_support(with_tools=bool(functions))
    uses_response_template = chat_format.reads_with_response_template(
        support, with_calls=tool_use is not None
    )
    if tool_use and not (chat_format.calls or uses_response_template):
        raise bad_field(
            f"{field}.tools",
            "cannot be used, since Tercet does not know how this model writes tool calls: "
            "start the server with --tool-call-parser",
        )
    history = fit_history([_for_template(each, media) for each in messages], chat_format, support)
    tools = [function.for_template(chat_format) for function in functions]
    if tool_use and chat_format.calls and not support.lists_tools:
        history = with_tools_described(history, tools, chat_format.calls, support)
    try:
        text = template.render(
            media.place_images(history) if media else history,
            tools if support.lists_tools else [],
            read_variables(f"{field}.chat_template_kwargs_json", chat.chat_template_kwargs_json, template),
            add_generation_prompt=_adds_generation_prompt(field, chat),
            continue_final_message=chat.continue_final_message,
            image_text=media.image_text if media else "",
        )
    except RenderError as error:
        raise invalid(field, f"the chat template fails on {field}: {quoted(str(error))}") from error
    position = _position(text, messages[-1] if chat.continue_final_message else None, chat_format)
    begun = (
        load_response_template(chat_format.response_template).begun_reply(text)
        if uses_response_template
        else None
    )
    return text, AssistantTurn(
        chat_format=chat_format,
        position=position,
        tool_use=tool_use,
        forbids_calls=bool(functions) and not tool_use,
        begun_reply=begun,
    )


def read_message(field: str, message: pb.Message) -> Message:
    """Validate a message and list its blocks in the order in which a model writes them."""
    role = message.role
    check_size(f"{field}.role", len(role), limits.MAX_LABEL_CHARS, "characters")
    if not (role.strip() and role.isprintable()):
        raise bad_field(f"{field}.role", f"is {quoted(role)}, but must be a name, such as 'user'")
    if message.blocks:
        return Message(role, _read_blocks(field, message), message.name)
    if message.content and message.parts:
        raise invalid(f"{field}.parts", f"{field} has both content and parts, but may have only one of them")
    parts: list[Text | Media] = [
        read_media(f"{field}.parts[{index}]", part, role) if has_media(part) else Text(part.text)
        for index, part in enumerate(message.parts)
    ]
    is_bare_call = message.tool_calls and not message.content  # It has no text, not an empty one.
    if not parts and not is_bare_call:
        parts = [Text(message.content)]
    blocks: list[Block] = [Reasoning(message.reasoning)] if message.reasoning else []
    blocks += [ToolResult(message.tool_call_id, parts)] if role == "tool" or message.tool_call_id else parts
    blocks += [
        ToolCall(i, call.id, call.name, call.arguments_json) for i, call in enumerate(message.tool_calls)
    ]
    return Message(role, blocks, message.name)


def _read_blocks(field: str, message: pb.Message) -> list[Block]:
    if message.content or message.parts or message.reasoning or message.tool_calls:
        raise bad_field(
            f"{field}.blocks", "cannot be set together with content, parts, reasoning or tool_calls"
        )
    blocks: list[Block] = []
    call_indices = itertools.count()
    for index, block in enumerate(message.blocks):
        if block.HasField("text"):
            blocks.append(Text(block.text))
        elif block.HasField("reasoning"):
            blocks.append(Reasoning(block.reasoning))
        elif block.HasField("tool_call"):
            call = block.tool_call
            blocks.append(ToolCall(next(call_indices), call.id, call.name, call.arguments_json))
        elif has_media(block):
            blocks.append(read_media(f"{field}.blocks[{index}]", block, message.role))
        else:
            kinds = "text, reasoning, tool_call, image and prompt_embeds"
            raise bad_field(f"{field}.blocks[{index}]", f"is empty, but needs one of {kinds}")
    if all(isinstance(block, Reasoning) for block in blocks):
        blocks.append(Text(""))  # As for a message that has only `reasoning`.
    if message.role != "tool" and not message.tool_call_id:
        return blocks
    return [
        ToolResult(
            message.tool_call_id, [each for each in blocks if isinstance(each, Text | Image | Embeds)]
        ),
        *(block for block in blocks if isinstance(block, Reasoning | ToolCall)),
    ]


def message_text(message: Message) -> str:
    return "\n".join(_texts(message))


def _texts(message: Message, media: PromptMedia | None = None) -> list[str]:
    """With `media`, each image and each set of embeddings is among the texts, as a mark."""
    texts = []
    for outer in message.content:
        for block in outer.content if isinstance(outer, ToolResult) else [outer]:
            if isinstance(block, Text):
                texts.append(block.text)
            elif media and isinstance(block, Image | Embeds):
                texts.append(media.add(block))
    return texts


def _adds_generation_prompt(field: str, chat: pb.Chat) -> bool:
    if chat.add_generation_prompt and chat.continue_final_message:
        raise invalid(
            f"{field}.continue_final_message",
            "continue_final_message and add_generation_prompt cannot both be true",
        )
    if chat.HasField("add_generation_prompt"):
        return chat.add_generation_prompt
    return not chat.continue_final_message


def _position(text: str, continued: Message | None, chat_format: ChatFormat) -> Position:
    """Find where the prompt leaves the model. `continued` is the last message, if it is left open."""
    if not chat_format.is_harmony:
        # A tag further back in the prompt is only text, unless it opens the message being continued.
        opener, closer = chat_format.reasoning.opener.rstrip(), chat_format.reasoning.closer
        last = message_text(continued) if continued else ""
        opened = last.lstrip().startswith(opener) and closer not in last
        return Position.THINKING if opened or text.rstrip().endswith(opener) else Position.ANSWER
    if text.endswith(f"{CHANNEL}analysis{MESSAGE}"):
        return Position.THINKING
    return Position.ANSWER if continued or text.endswith(MESSAGE) else Position.HEADER


def read_variables(field: str, text: str, template: ChatTemplate) -> JsonObject:
    variables = parse_json_object(field, text) if text else {}
    for name in variables:
        if name in template.reserved_variables:
            raise bad_field(field, f"sets {name!r}, which is not a variable that a request may set there")
    # As in vLLM, null and "auto" ask for the server's default.
    defaults = template.default_variables
    return variables | {
        name: each for name, each in defaults.items() if variables.get(name) in (None, "auto")
    }


def _for_template(message: Message, media: PromptMedia | None) -> JsonObject:
    """Convert to OpenAI's shape, which chat templates are written for. It has one field for each type."""
    blocks = message.content
    reasoning = "\n".join(block.text for block in blocks if isinstance(block, Reasoning))
    optional = {
        "name": message.name,
        "tool_call_id": next((block.call_id for block in blocks if isinstance(block, ToolResult)), ""),
        "tool_calls": [_past_call(block) for block in blocks if isinstance(block, ToolCall)],
        **dict.fromkeys(THINKING_KEYS, reasoning),
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": _texts(message, media), **present}


def _past_call(call: ToolCall) -> JsonObject:
    """Convert an earlier call. Templates expect its arguments as an object."""
    try:
        arguments = parse_json_object("arguments_json", call.arguments_json)
    except RequestError:
        # The model may have written bad JSON, or been cut short. An error would fail every later turn.
        arguments = {}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
