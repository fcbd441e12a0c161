"""Writes a generation as a response, whole or as events, and stores it."""

import itertools
import time

import orjson

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.content import ReplyBlock
from tercet_scheduler.frontend.http.block_writer import BlockWriter, ClosedBlock, whole_blocks
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.http.reply_writer import named_event
from tercet_scheduler.frontend.openai.errors import error_reply
from tercet_scheduler.frontend.responses import reply_types
from tercet_scheduler.frontend.responses.output_items import OutputItems
from tercet_scheduler.frontend.responses.reply_types import OutputItem, ResponseStatus
from tercet_scheduler.frontend.responses.request import ResponseOptions
from tercet_scheduler.frontend.responses.store import new_response_id
from tercet_scheduler.frontend.responses.tenant_responses import TenantResponses
from tercet_scheduler.output_processing.delta import TEXT, ChoiceDelta
from tercet_scheduler.output_processing.generation import Generation
from tercet_scheduler.output_processing.proto_blocks import block_to_proto

# By an item's type: the name of the events that carry its text, without ".delta" or ".done".
_TEXT_EVENTS = {
    "message": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
_EVENT_END = b"}\n\n"
# Stands for an empty reply. Agents ask again and again for as long as a response has no item.
_EMPTY_MESSAGE = ClosedBlock(TEXT, "")


class ResponsesWriter(BlockWriter):
    def __init__(self, generation: Generation, options: ResponseOptions, stored: TenantResponses) -> None:
        super().__init__()
        self._generation = generation
        self._options = options
        self._stored = stored
        self._id = new_response_id()
        self._created_at = int(time.time())
        self._items = OutputItems(self._id, options)
        self._output: list[OutputItem] = []  # The items that have closed.
        self._blocks: list[bytes] = []  # The same, as the store keeps them.
        self._sequence_numbers = itertools.count()
        self._delta_start = b""  # The open item's delta event, up to the fields that change.
        self._streams_text = True
        self._to_store: front_pb2.StoreEntry | None = None

    async def commit(self) -> None:
        """Store the response before the client hears of its end, since it may continue from it at once."""
        if (entry := self._to_store) is not None:
            self._to_store = None
            await self._stored.add(self._id, entry)

    def whole(self, choices: list[ChoiceDelta]) -> bytes:
        (choice,) = choices
        for closed in list(whole_blocks(choice)) or [_EMPTY_MESSAGE]:
            self._add_item(closed)
        return self._finish(choice)[1]

    def opening(self) -> bytes:
        response = orjson.Fragment(self._response("in_progress"))
        created = self._event("response.created", response=response)
        return created + self._event("response.in_progress", response=response)

    def end(self, deltas: list[ChoiceDelta]) -> bytes:
        (last,) = deltas
        events = self.events(deltas)
        if closed := self._last_block(last):
            events += self._close(closed)
        else:
            events += self._open(0, TEXT) + self._close(_EMPTY_MESSAGE)
        status, body = self._finish(last)
        return events + self._event(f"response.{status}", response=orjson.Fragment(body))

    def failure(self, error: HttpError) -> bytes:
        """Leave the open item unfinished: an agent runs a call as soon as its item is done."""
        details = error_reply(error)["error"]
        # The documented event has the fields at its top level. The openai package raises only for `error`.
        event = self._event(
            "error", code=details["code"], message=details["message"], param=details["param"], error=details
        )
        cause = reply_types.ResponseError(code="server_error", message=details["message"])
        if error.status < 500:
            cause["code"] = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        return event + self._event(
            "response.failed", response=orjson.Fragment(self._response("failed", error=cause))
        )

    def _open(self, index: int, block: ReplyBlock) -> bytes:
        item = self._items.build(index, block, "", "in_progress")
        place = _place(item, index)
        name = f"{_TEXT_EVENTS[item['type']]}.delta"
        self._delta_start = named_event(name, **place, **_no_logprobs(item)).removesuffix(_EVENT_END)
        # A custom tool's input has to be unwrapped from the arguments, so it is sent when they are whole.
        self._streams_text = item["type"] != "custom_tool_call"
        if item["type"] == "message" or item["type"] == "reasoning":
            added = self._event(
                "response.output_item.added", output_index=index, item={**item, "content": []}
            )
            return added + self._event("response.content_part.added", **place, part=item["content"][0])
        return self._event("response.output_item.added", output_index=index, item=item)

    def _extend(self, text: str) -> bytes:
        if not self._streams_text:
            return b""
        number = next(self._sequence_numbers)
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % (self._delta_start, number, orjson.dumps(text))

    def _close(self, closed: ClosedBlock) -> bytes:
        index, text = len(self._output), closed.text
        item = self._add_item(closed)
        place, done = _place(item, index), f"{_TEXT_EVENTS[item['type']]}.done"
        if item["type"] == "function_call":
            events = self._event(done, **place, name=item["name"], arguments=text)
        elif item["type"] == "custom_tool_call":
            self._streams_text = True
            events = self._extend(item["input"]) + self._event(done, **place, input=item["input"])
        else:
            events = self._event(done, **place, text=text, **_no_logprobs(item))
            events += self._event("response.content_part.done", **place, part=item["content"][0])
        return events + self._event("response.output_item.done", output_index=index, item=item)

    def _add_item(self, closed: ClosedBlock) -> OutputItem:
        block, text, is_cut_short = closed
        index = len(self._output)
        self._output.append(
            self._items.build(index, block, text, "incomplete" if is_cut_short else "completed")
        )
        if self._options.history is not None:
            self._blocks.append(block_to_proto(index, block, text).SerializeToString())
        return self._output[index]

    def _finish(self, last: ChoiceDelta) -> tuple[ResponseStatus, bytes]:
        status: ResponseStatus = "completed"
        details: reply_types.IncompleteDetails | None = None
        if last.finish_reason == pb.FINISH_REASON_LENGTH:
            status, details = "incomplete", {"reason": "max_output_tokens"}
        elif self._output[-1]["status"] == "incomplete":  # OpenAI has no reason that names a stop string.
            status, details = "incomplete", {"reason": None}
        body = self._response(status, incomplete_details=details)
        if (history := self._options.history) is not None:
            self._to_store = front_pb2.StoreEntry(body=body, history=history, output=self._blocks)
        return status, body

    def _response(
        self,
        status: ResponseStatus,
        *,
        error: reply_types.ResponseError | None = None,
        incomplete_details: reply_types.IncompleteDetails | None = None,
    ) -> bytes:
        state = reply_types.ResponseState(
            id=self._id,
            object="response",
            created_at=self._created_at,
            model=self._generation.model,
            seed=self._generation.seed,
            weight_version=self._generation.weight_version,
            status=status,
            error=error,
            incomplete_details=incomplete_details,
            output=self._output,
            usage=None if status == "in_progress" else _usage(self._generation.usage),
        )
        return b"%b,%b" % (orjson.dumps(state)[:-1], self._options.repeated_json[1:])  # Joins two objects.

    def _event(self, name: str, /, **fields: object) -> bytes:
        return named_event(name, sequence_number=next(self._sequence_numbers), **fields)


def _place(item: OutputItem, index: int) -> dict[str, object]:
    """The fields by which an event says which item, and which part of it, it is about."""
    place: dict[str, object] = {"item_id": item["id"], "output_index": index}
    return place | {"content_index": 0} if "content" in item else place


def _no_logprobs(item: OutputItem) -> dict[str, object]:
    return {"logprobs": []} if item["type"] == "message" else {}


def _usage(usage: pb.Usage) -> reply_types.ResponseUsage:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
