"""Writes a generation as one of Anthropic's messages, whole or as events."""

import secrets
from typing import Any, cast

import orjson
import pydantic_core

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.content import Reasoning, ReplyBlock, Text, ToolCall
from tercet_scheduler.errors import Reason, RequestError, quoted
from tercet_scheduler.frontend.anthropic import reply_types
from tercet_scheduler.frontend.anthropic.errors import error_reply
from tercet_scheduler.frontend.anthropic.request import MessageOptions
from tercet_scheduler.frontend.http.block_writer import BlockWriter, ClosedBlock, whole_blocks
from tercet_scheduler.frontend.http.call_arguments import parse_arguments
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.http.packed_reasoning import pack_reasoning
from tercet_scheduler.frontend.http.reply_writer import named_event
from tercet_scheduler.output_processing.delta import ChoiceDelta
from tercet_scheduler.output_processing.generation import Generation

type _Content = reply_types.TextReply | reply_types.ThinkingReply | reply_types.ToolUseReply

_DELTA_FIELDS = {
    Text: (b"text_delta", b"text"),
    Reasoning: (b"thinking_delta", b"thinking"),
    ToolCall: (b"input_json_delta", b"partial_json"),
}
# The block's index, and the delta's type and field. The value follows.
_DELTA_START = (
    b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b","%b":'
)
_NOT_STOPPED = reply_types.Stop(stop_reason=None, stop_sequence=None)


class MessageWriter(BlockWriter):
    def __init__(self, generation: Generation, options: MessageOptions) -> None:
        super().__init__()
        self._generation = generation
        self._options = options
        self._has_started = False
        self._index = 0  # Of the open block.
        self._delta_start = b""  # Empty while the open block's deltas are not sent.

    def whole(self, choices: list[ChoiceDelta]) -> bytes:
        (choice,) = choices
        blocks = list(whole_blocks(choice))
        stop = self._stop(choice, blocks[-1] if blocks else None)
        return orjson.dumps(self._message(list(map(self._content, blocks)), stop))

    def events(self, deltas: list[ChoiceDelta]) -> bytes:
        if self._has_started:
            return super().events(deltas)
        # The message starts with its first token, since only then is the cache's share of the prompt known.
        self._has_started = True
        return named_event("message_start", message=self._message([], _NOT_STOPPED)) + super().events(deltas)

    def end(self, deltas: list[ChoiceDelta]) -> bytes:
        (last,) = deltas
        events = self.events(deltas)
        if closed := self._last_block(last):
            events += self._close(closed)
        events += named_event("message_delta", delta=self._stop(last, closed), usage=self._usage())
        return events + named_event("message_stop")

    def failure(self, error: HttpError) -> bytes:
        return named_event("error", error=error_reply(error)["error"])

    def _open(self, index: int, block: ReplyBlock) -> bytes:
        is_omitted = isinstance(block, Reasoning) and self._options.omits_thinking
        self._index = index
        self._delta_start = b"" if is_omitted else _DELTA_START % (index, *_DELTA_FIELDS[type(block)])
        empty = self._content(ClosedBlock(block, "", is_cut_short=True))
        if empty["type"] == "thinking":
            empty["signature"] = ""
        return named_event("content_block_start", index=index, content_block=empty)

    def _extend(self, text: str) -> bytes:
        return self._delta_start and b"%b%b}}\n\n" % (self._delta_start, orjson.dumps(text))

    def _close(self, closed: ClosedBlock) -> bytes:
        content = self._content(closed)  # Checks a call's arguments too.
        stop = named_event("content_block_stop", index=self._index)
        if content["type"] != "thinking":
            return stop
        delta = {"type": "signature_delta", "signature": content["signature"]}
        return named_event("content_block_delta", index=self._index, delta=delta) + stop

    def _content(self, closed: ClosedBlock) -> _Content:
        block, text, is_cut_short = closed
        if isinstance(block, Text):
            return {"type": "text", "text": text}
        if isinstance(block, Reasoning):
            shown, hidden = ("", text) if self._options.omits_thinking else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)}
        arguments = _call_input(block, text, is_cut_short=is_cut_short)
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}

    def _message(self, content: list[_Content], stop: reply_types.Stop) -> reply_types.AnthropicMessage:
        return {
            "id": f"msg_{secrets.token_hex(16)}",  # Clients merge messages that have the same id.
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": content,
            **stop,
            "usage": self._usage(),
            "seed": self._generation.seed,
            "weight_version": self._generation.weight_version,
        }

    def _stop(self, last: ChoiceDelta, last_block: ClosedBlock | None) -> reply_types.Stop:
        if last.finish_reason == pb.FINISH_REASON_TOOL_CALLS and not (last_block and last_block.is_cut_short):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if (rule := last.stop_reason) is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": rule if isinstance(rule, str) else None}
        if last.finish_reason != pb.FINISH_REASON_LENGTH:
            return {"stop_reason": "end_turn", "stop_sequence": None}
        usage = self._generation.usage
        fills_context = usage.prompt_tokens + usage.completion_tokens == self._generation.max_model_len
        if fills_context and usage.completion_tokens != self._options.max_tokens:
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": "max_tokens", "stop_sequence": None}

    def _usage(self) -> reply_types.AnthropicUsage:
        usage = self._generation.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,  # Writing to the cache is no separate step, and costs nothing.
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _call_input(call: ToolCall, text: str, *, is_cut_short: bool) -> dict[str, Any]:
    """This API has no way to hand over malformed arguments, so they fail the request."""
    arguments = parse_arguments(text, is_cut_short=is_cut_short)
    if arguments is None and not is_cut_short:
        raise RequestError(
            Reason.INTERNAL,
            f"the model called {quoted(call.name)} with arguments that are not a JSON object; "
            f"try again, or make the tool strict: {quoted(text)}",
        )
    # Encoding the parsed values would round or refuse a large number, which a stream passes on as written.
    encoded = pydantic_core.to_json(arguments or {}, inf_nan_mode="null") if is_cut_short else text
    return cast(dict[str, Any], orjson.Fragment(encoded))
