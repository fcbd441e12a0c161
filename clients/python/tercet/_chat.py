"""Turns OpenAI-style messages and tools into a Chat message."""

from collections.abc import Mapping
from typing import Any

from tercet import _media
from tercet._errors import invalid
from tercet._fields import as_list, as_mapping, build, build_field, json_text, known_items
from tercet.v1 import inference_pb2 as pb

_MESSAGE_KEYS = {
    "role",
    "content",
    "name",
    "tool_calls",
    "tool_call_id",
    "reasoning",
    "reasoning_content",
    "blocks",
}
_TOOL_CHOICES = {
    "none": pb.TOOL_CHOICE_NONE,
    "auto": pb.TOOL_CHOICE_AUTO,
    "required": pb.TOOL_CHOICE_REQUIRED,
}


def build_chat(
    messages: Any,
    tools: Any = (),
    tool_choice: Any = None,
    chat_template_kwargs: Any = None,
    prompt_token_ids: Any = None,
    **switches: Any,
) -> pb.Chat:
    chat = build(
        pb.Chat,
        "",
        chat_template_kwargs_json=json_text(chat_template_kwargs, "chat_template_kwargs"),
        **switches,
    )
    for index, message in enumerate(as_list(messages, "messages")):
        chat.messages.append(_message(message, f"messages[{index}]"))
    for index, tool in enumerate(as_list(tools, "tools")):
        chat.tools.append(_tool(tool, f"tools[{index}]"))
    if prompt_token_ids is not None:
        chat.prompt_token_ids.CopyFrom(build_field(pb.TokenIds, "ids", prompt_token_ids, "prompt_token_ids"))
    if tool_choice is not None:
        chat.MergeFrom(_tool_choice(tool_choice))
    return chat


def _message(message: Any, path: str) -> pb.Message:
    # The `openai` package's own replies carry keys such as `annotations`, empty.
    filled = {key: value for key, value in as_mapping(message, path).items() if value != []}
    fields = known_items(filled, path, _MESSAGE_KEYS)
    fields.setdefault("reasoning", fields.pop("reasoning_content", None))
    if isinstance(parts := fields.get("content"), list | tuple):
        del fields["content"]
        fields["parts"] = [_part(part, f"{path}.content[{index}]") for index, part in enumerate(parts)]
    if "blocks" in fields:
        fields["blocks"] = _blocks(fields["blocks"], f"{path}.blocks")
    calls = as_list(fields.pop("tool_calls", ()), f"{path}.tool_calls")
    fields["tool_calls"] = [
        _tool_call(call, f"{path}.tool_calls[{index}]") for index, call in enumerate(calls)
    ]
    return build(pb.Message, path, **fields)


def _blocks(blocks: Any, path: str) -> list[pb.ContentBlock]:
    items = as_list(blocks, path)
    try:
        return list(pb.Message(blocks=items).blocks)
    except (TypeError, ValueError, OverflowError):
        raise invalid(path, "must be a list of ContentBlock messages, such as a choice's blocks") from None


def _part(part: Any, path: str) -> pb.ContentPart:
    match as_mapping(part, path):
        case {"type": "text", "text": str(text)}:
            return build(pb.ContentPart, path, text=text)
        case {"type": "image", "image": image}:
            return pb.ContentPart(image=_media.image(image, f"{path}.image"))
        case {"type": "image_url", "image_url": url}:
            return pb.ContentPart(image=_media.image_at_url(url, f"{path}.image_url"))
        case {"type": "prompt_embeds", "data": embeds}:
            return pb.ContentPart(prompt_embeds=_media.prompt_embeds(embeds, f"{path}.data"))
        case {"type": str(kind)} if "audio" in kind or "video" in kind:
            raise invalid(path, f"has the type {kind!r}, but audio and video are not supported")
    shapes = (
        '{"type": KIND, KIND: ...} for text, image or image_url, or {"type": "prompt_embeds", "data": ...}'
    )
    raise invalid(path, f"must be {shapes}")


def _function(wrapper: Any, path: str, keys: set[str], wrapper_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Unwraps {"type": "function", "function": {...}}, the shape of tools, calls and named choices."""
    if as_mapping(wrapper, path).get("type", "function") != "function":
        raise invalid(f"{path}.type", 'must be "function"')
    items = known_items(wrapper, path, ("type", "function", *wrapper_keys))
    return known_items(items.get("function"), f"{path}.function", keys)


def _tool_call(call: Any, path: str) -> pb.ToolCall:
    function = _function(call, path, {"name", "arguments"}, ("id", "index"))
    arguments = json_text(function.get("arguments"), f"{path}.function.arguments")
    return build(pb.ToolCall, path, id=call.get("id"), name=function.get("name"), arguments_json=arguments)


def _tool(tool: Any, path: str) -> pb.Tool:
    function = _function(tool, path, {"name", "description", "parameters", "strict"})
    parameters = json_text(function.pop("parameters", None), f"{path}.function.parameters")
    return build(pb.Tool, f"{path}.function", parameters_json=parameters, **function)


def _tool_choice(choice: Any) -> pb.Chat:
    if isinstance(choice, str) and choice in _TOOL_CHOICES:
        return pb.Chat(tool_choice=_TOOL_CHOICES[choice])
    if isinstance(choice, Mapping) and (name := _function(choice, "tool_choice", {"name"}).get("name")):
        return build(pb.Chat, "", tool_choice=pb.TOOL_CHOICE_REQUIRED, tool_name=name)
    raise invalid("tool_choice", 'must be "none", "auto", "required" or {"function": {"name": NAME}}')
