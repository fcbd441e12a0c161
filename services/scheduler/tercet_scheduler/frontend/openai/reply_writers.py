"""Writes a generation's choices as a completion or a chat completion, whole or in chunks."""

import abc
import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import orjson

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.frontend.http.reply_writer import ReplyWriter, event
from tercet_scheduler.frontend.openai import logprobs, reply_types
from tercet_scheduler.frontend.openai.errors import error_reply
from tercet_scheduler.frontend.openai.reply_metrics import ReplyMetrics
from tercet_scheduler.frontend.openai.reply_types import Envelope
from tercet_scheduler.frontend.openai.requests import ReplyOptions
from tercet_scheduler.input_processing.resuming import Resumed
from tercet_scheduler.output_processing.delta import ChoiceDelta
from tercet_scheduler.output_processing.generation import Generation
from tercet_scheduler.telemetry.request_record import timing_fields

_FINISH_REASONS: dict[int, reply_types.FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
    pb.FINISH_REASON_ABORT: "abort",
}
_NO_DETAILS: reply_types.PromptDetails = {}
# Past this many choices and logprobs, writing them costs more than handing them to a thread.
_MAX_INLINE_ITEMS = 128
_ALTERNATIVES_IN_ITEM = 32


@dataclass(slots=True)
class _Written:
    """How much of a choice has been written."""

    prompt_tokens: int
    completion_tokens: int = 0
    text_offset: int = 0


class ChoicesWriter(ReplyWriter[pb.Choice]):
    """What completions and chat completions have in common."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, generation: Generation, options: ReplyOptions, *, has_metrics: bool) -> None:
        self._generation = generation
        self._options = options
        kind, now = self.chunk_object if options.stream else self.whole_object, int(time.time())
        self._envelope = Envelope(
            id=self.id_prefix + generation.request_id,
            object=kind,
            created=now,
            model=generation.model,
            system_fingerprint=generation.weight_version,
        )
        self._written: dict[int, _Written] = {}
        self._opened = False
        self._metrics = ReplyMetrics(generation) if has_metrics and generation.num_choices == 1 else None
        usage = options.stream_options
        self._final_usage = bool(usage and usage.include_usage)
        self._running_usage = bool(usage and usage.include_usage and usage.continuous_usage_stats)

    async def prepare(self) -> None:
        if resumed := self._generation.resumed:
            await asyncio.to_thread(self.resume, resumed, self._generation.token_text)

    def is_large(self, deltas: list[pb.Choice]) -> bool:
        return (
            sum(1 + _size(each.logprobs) + _size(each.prompt_logprobs) for each in deltas) > _MAX_INLINE_ITEMS
        )

    def convert(self, delta: ChoiceDelta) -> pb.Choice:
        return self._generation.to_proto(delta)

    def resume(self, choices: Mapping[int, Resumed], token_text: Callable[[int], str]) -> None:
        """Count what an earlier stream delivered as already written."""
        for index, choice in choices.items():
            self._written[index] = _Written(len(choice.prompt_token_ids), len(choice.token_ids))

    def whole(self, choices: list[pb.Choice]) -> bytes:
        # Choices are encoded one by one, so that a large reply never holds the GIL for long.
        opening = self._opening(choices)
        encoded = [orjson.Fragment(orjson.dumps(self._write(choice))) for choice in choices]
        ending = {"usage": _usage(self._generation.usage), **self._times()}
        return orjson.dumps({**self._envelope, **opening, "choices": encoded, **ending})

    def events(self, deltas: list[pb.Choice]) -> bytes:
        """Write one chunk for each delta, since many clients read only a chunk's first choice."""
        return b"".join([event(self._chunk(delta)) for delta in deltas])

    def end(self, deltas: list[pb.Choice]) -> bytes:
        chunks = list(map(self._chunk, deltas))
        if self._final_usage:
            chunks.append({**self._envelope, "choices": [], "usage": _usage(self._generation.usage)})
        if chunks:
            chunks[-1] |= self._times()
        return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> bytes:
        return event(error_reply(error))

    def _chunk(self, delta: pb.Choice) -> dict[str, object]:
        chunk = dict(self._envelope)
        if not self._opened:
            self._opened = True
            chunk |= self._opening([delta])
        chunk["choices"] = [self._write(delta)]
        if self._metrics:
            self._metrics.note_chunk(delta)
        if self._running_usage:
            written = self._written[delta.index]
            written.completion_tokens += len(delta.token_ids)
            chunk["usage"] = _token_counts(written.prompt_tokens, written.completion_tokens)
        return chunk

    def _times(self) -> dict[str, object]:
        times: dict[str, object] = {"timing": timing_fields(self._generation.timing())}
        if self._metrics:
            times["metrics"] = self._metrics.values(with_nulls=not self._options.stream)
        return times

    def _write(self, delta: pb.Choice) -> reply_types.Choice:
        if first := delta.index not in self._written:
            self._written[delta.index] = _Written(len(delta.prompt_token_ids))
        return self._choice(delta, self._written[delta.index], first=first)

    def _opening(self, deltas: Sequence[pb.Choice]) -> dict[str, object]:
        """Return the fields that only a whole reply or a stream's first chunk has."""
        return {"seed": self._generation.seed}

    @abc.abstractmethod
    def _choice(self, delta: pb.Choice, written: _Written, *, first: bool) -> reply_types.Choice: ...

    def _common(self, delta: pb.Choice) -> reply_types.Choice:
        choice: reply_types.Choice = {"index": delta.index, "finish_reason": None, "stop_reason": None}
        if delta.finish_reason:
            choice["finish_reason"] = _FINISH_REASONS[delta.finish_reason]
            if rule := delta.WhichOneof("stop_reason"):
                choice["stop_reason"] = getattr(delta, rule)
        if self._options.return_token_ids:
            choice["token_ids"] = list(delta.token_ids)
        return choice

    def _prompt_details(self, delta: pb.Choice) -> reply_types.PromptDetails:
        details: reply_types.PromptDetails = {}
        if self._options.return_token_ids:
            details["prompt_token_ids"] = list(delta.prompt_token_ids)
        if self._options.has_prompt_logprobs:
            details["prompt_logprobs"] = logprobs.prompt_logprobs(delta.prompt_logprobs)
        elif not self._options.stream:
            details["prompt_logprobs"] = None
        return details


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def resume(self, choices: Mapping[int, Resumed], token_text: Callable[[int], str]) -> None:
        super().resume(choices, token_text)
        options = self._options
        if options.logprobs is None:
            return
        for index, choice in choices.items():
            echoed = choice.prompt_token_ids[int(self._hides_bos(index)) :] if options.echo else ()
            self._written[index].text_offset = logprobs.text_length(
                [*echoed, *choice.token_ids],
                token_text,
                as_ids=options.tokens_as_ids,
            )

    def _choice(self, delta: pb.Choice, written: _Written, *, first: bool) -> reply_types.CompletionChoice:
        options = self._options
        choice: reply_types.CompletionChoice = {
            **self._common(delta),
            **(self._prompt_details(delta) if first else _NO_DETAILS),
            "text": delta.text,
            "logprobs": None,
        }
        if options.logprobs is not None:
            if delta.prompt_logprobs and self._hides_bos(delta.index):
                delta.prompt_logprobs[0].text = ""
            choice["logprobs"] = entries = logprobs.completion_logprobs(
                [*delta.prompt_logprobs, *delta.logprobs] if options.echo else delta.logprobs,
                num_top=None if options.has_listed_ids or options.logprobs == -1 else options.logprobs,
                text_offset=written.text_offset,
                as_ids=options.tokens_as_ids,
            )
            written.text_offset += sum(map(len, entries["tokens"]))
        return choice

    def _hides_bos(self, index: int) -> bool:
        """An added BOS keeps its entry, since clients count tokens, but has no text, so that offsets fit."""
        return self._generation.echo_omits_bos(index) and not self._options.tokens_as_ids


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def is_large(self, deltas: list[pb.Choice]) -> bool:
        return (self._options.has_prompt_text and not self._written) or super().is_large(deltas)

    def _opening(self, deltas: Sequence[pb.Choice]) -> dict[str, object]:
        opening = super()._opening(deltas)
        if self._written:  # A choice is resumed, so the earlier stream has sent the prompt's details.
            return opening
        if self._options.has_prompt_text:
            opening["prompt_text"] = self._generation.decode(list(deltas[0].prompt_token_ids))
        return {**opening, **self._prompt_details(deltas[0])}

    def _choice(
        self, delta: pb.Choice, written: _Written, *, first: bool
    ) -> reply_types.ChatChoice | reply_types.ChatChunkChoice:
        options = self._options
        scores = None
        if options.logprobs is not None:
            scores = logprobs.chat_logprobs(
                delta.logprobs, as_ids=options.tokens_as_ids, has_listed_ids=options.has_listed_ids
            )
        reasoning = delta.reasoning if options.include_reasoning else ""
        common = self._common(delta)
        if options.stream:
            return {**common, "delta": _message_delta(delta, reasoning, first=first), "logprobs": scores}
        return {**common, "message": _message(delta, reasoning, first=first), "logprobs": scores}


def _size(tokens: Sequence[pb.TokenLogprob]) -> int:
    return len(tokens) * (1 + len(tokens[-1].top) // _ALTERNATIVES_IN_ITEM) if tokens else 0


def _message(choice: pb.Choice, reasoning: str, *, first: bool) -> reply_types.MessageReply:
    message: reply_types.MessageReply = {
        "role": "assistant",
        "content": choice.text or (None if choice.tool_calls else ""),
        "reasoning": reasoning or None,
        "reasoning_content": reasoning or None,
    }
    if choice.tool_calls:
        message["tool_calls"] = list(map(_tool_call if first else _call_delta, choice.tool_calls))
    return message


def _message_delta(delta: pb.Choice, reasoning: str, *, first: bool) -> reply_types.MessageReply:
    message: reply_types.MessageReply = {"role": "assistant", "content": ""} if first else {}
    if text := delta.text:
        message["content"] = text
    if reasoning:
        message["reasoning"] = message["reasoning_content"] = reasoning
    if delta.tool_calls:
        message["tool_calls"] = list(map(_call_delta, delta.tool_calls))
    return message


def _call_delta(call: pb.ToolCall) -> reply_types.ToolCallReply:
    return {**_tool_call(call), "index": call.index}


def _tool_call(call: pb.ToolCall) -> reply_types.ToolCallReply:
    if not call.id:
        return {"function": {"arguments": call.arguments_json}}
    function: reply_types.FunctionReply = {"name": call.name, "arguments": call.arguments_json}
    return {"id": call.id, "type": "function", "function": function}


def _usage(usage: pb.Usage) -> reply_types.Usage:
    counts = _token_counts(usage.prompt_tokens, usage.completion_tokens)
    return {**counts, "prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}


def _token_counts(prompt: int, completion: int) -> reply_types.Usage:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
