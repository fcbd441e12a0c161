"""Builds a Chat's messages from an API whose items or blocks do not map to messages one to one."""

from collections.abc import Iterable

from tercet.v1 import inference_pb2 as pb

_MERGED_ROLES = ("user", "assistant")


def add_blocks(chat: pb.Chat, role: str, blocks: Iterable[pb.ContentBlock]) -> None:
    """Append to the turn of `role`, opening it if need be. Many templates demand that turns alternate."""
    if not (role in _MERGED_ROLES and chat.messages and chat.messages[-1].role == role):
        chat.messages.add(role=role)
    chat.messages[-1].blocks.extend(blocks)


def add_tool_result(chat: pb.Chat, call_id: str, blocks: Iterable[pb.ContentBlock]) -> None:
    chat.messages.add(role="tool", tool_call_id=call_id, blocks=blocks)


def text_blocks(texts: Iterable[str]) -> list[pb.ContentBlock]:
    return [pb.ContentBlock(text=text) for text in texts]


def call_block(call_id: str, name: str, arguments_json: str) -> pb.ContentBlock:
    return pb.ContentBlock(tool_call=pb.ToolCall(id=call_id, name=name, arguments_json=arguments_json))
