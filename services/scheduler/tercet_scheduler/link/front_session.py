"""The scheduler's end of the link to one front."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from tercet.v1 import front_pb2
from tercet_scheduler.engine.interface import EngineOutput, EngineRequest, Failure, TokenOutput
from tercet_scheduler.engine.output_pacer import round_seconds
from tercet_scheduler.engine.request_state import RequestState
from tercet_scheduler.errors import as_request_error
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.call_answers import CallAnswers
from tercet_scheduler.link.link_end import LAZY_SECONDS, LinkEnd, LinkError, Stream
from tercet_scheduler.link.output_messages import encode_error, encode_output, encode_tokens
from tercet_scheduler.link.request_messages import decode_requests
from tercet_scheduler.memory_budget import Use

_REQUEST_ID_BITS = 48  # In the engine, the bits above them number the front. Its own process's is 0.
_MIN_BACKLOG_BYTES = 256 * 2**20
_TIMER_SLACK_SECONDS = 0.001  # The loop's timers count whole milliseconds, and so may be this early.
_NO_MEMORY = (0,) * len(Use)


class FrontSession(LinkEnd[front_pb2.JoinResponse]):
    """Is the `Outlet` of the front's requests."""

    def __init__(
        self,
        stream: Stream,
        number: int,
        timeout: float,
        answers: CallAnswers,
        accounts: Accounts,
        on_synced: Callable[[], None],
    ) -> None:
        super().__init__(stream, front_pb2.JoinResponse, timeout)
        self.has_new_tokens: set[RequestState] = set()
        self.synced_id = 0  # The last that the front has answered.
        self.is_leaving = False
        self._id_offset = number << _REQUEST_ID_BITS
        self._answers, self._engine = answers, answers.engine
        self._accounts = accounts
        self._on_synced = on_synced
        self._usage = accounts.open_exchange(self.flush_within)
        self._memory_bytes: Sequence[int] = _NO_MEMORY
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._unsent_state: front_pb2.CellState | None = None
        self._unsent_sync_id = 0
        self._tokens_sent_at = 0.0

    @property
    def num_sequences(self) -> int:
        """Those that hold a place in the queue, as the front last reported."""
        return self._usage.num_sequences

    def sync(self, sync_id: int, state: front_pb2.CellState | None = None) -> None:
        """Have the front take on any new state, and then answer with its counts."""
        self._unsent_sync_id = sync_id
        self._unsent_state = self._unsent_state if state is None else state
        self.flush()

    def send(self, output: EngineOutput) -> None:
        self.queue(encode_output(output, self._id_offset))
        self.flush_within(0 if isinstance(output, TokenOutput | Failure) else LAZY_SECONDS)

    def note_new_tokens(self) -> None:
        self.flush_within(self._seconds_until_tokens())

    def close(self) -> None:
        """End the front's calls and requests, and free all that it held."""
        for task in self._calls.values():
            task.cancel()
        self._engine.abort_all_of(self)
        self._accounts.close_exchange(self._usage)
        self._accounts.replace_memory(self._memory_bytes, _NO_MEMORY)
        self._parts.clear()

    def _seconds_until_tokens(self) -> float:
        """Pace batches as OutputPacer does its rounds, since one costs the front a write for each stream."""
        return self._tokens_sent_at + round_seconds(len(self.has_new_tokens)) - time.monotonic()

    def _complete(self, message: front_pb2.JoinResponse, *, is_beat: bool) -> None:
        if self._unsent_state is not None:
            message.state.CopyFrom(self._unsent_state)
        message.sync_id, self._unsent_sync_id, self._unsent_state = self._unsent_sync_id, 0, None
        self._usage.report(message.usage)
        if not self.has_new_tokens:
            return
        if (seconds := self._seconds_until_tokens()) > _TIMER_SLACK_SECONDS:
            self.flush_within(seconds)
        else:
            self._add_tokens(message.tokens)

    def _add_tokens(self, batch: front_pb2.TokenBatch) -> None:
        is_behind = bool(self._parts)  # A sequence's first tokens may be among what is still queued.
        for state in [each for each in self.has_new_tokens if each.scores]:
            self.has_new_tokens.remove(state)
            if output := state.take_output():
                self.send(output)
        if not is_behind:
            encode_tokens(self.has_new_tokens, self._id_offset, batch)
            self.has_new_tokens.clear()
            self._tokens_sent_at = time.monotonic()

    def _check_health(self) -> None:
        if self.num_queued_bytes > max(_MIN_BACKLOG_BYTES, self._accounts.memory.capacity):
            raise LinkError(f"it has fallen {self.num_queued_bytes} bytes behind")

    async def _receive(self, serialized: bytes) -> front_pb2.LinkHeader:
        message = front_pb2.JoinRequest.FromString(serialized)
        if message.HasField("usage"):
            self._usage.receive(message.usage)
        if message.HasField("counts"):
            self._receive_counts(message.counts)
        for call in message.calls:
            self._start(call)
        for call_id in message.cancelled_call_ids:
            if task := self._calls.get(call_id):
                task.cancel()
        for request_id in message.aborted_request_ids:
            self._engine.abort(self._id_offset + request_id)
        if message.is_leaving:
            self.is_leaving = True
            raise LinkError("it has no open request")
        return message.header

    def _receive_counts(self, counts: front_pb2.FrontCounts) -> None:
        self._accounts.add_counts(iter(counts.increments[:]))
        self._accounts.replace_memory(self._memory_bytes, memory_bytes := counts.memory_bytes[:])
        self._memory_bytes = memory_bytes
        if counts.sync_id > self.synced_id:
            self.synced_id = counts.sync_id
            self._on_synced()

    def _start(self, call: front_pb2.SchedulerCall) -> None:
        """Begin a call. One that may wait for long keeps no part of the message that brought it."""
        call_id = call.call_id
        if call.HasField("add_requests"):
            requests = decode_requests(call.add_requests, self._id_offset, self._answers.text.chat_format)
            answer = partial(self._add_requests, requests)
        else:
            answer = partial(
                self._answers.answer, front_pb2.SchedulerCall.FromString(call.SerializeToString())
            )
        self._calls[call_id] = asyncio.create_task(self._reply(call_id, answer))
        self._calls[call_id].add_done_callback(lambda _: self._calls.pop(call_id))

    async def _add_requests(self, requests: list[EngineRequest], reply: front_pb2.SchedulerReply) -> None:
        reply.weight_version = await self._engine.add_requests(requests, self)

    async def _reply(
        self, call_id: int, answer: Callable[[front_pb2.SchedulerReply], Awaitable[None]]
    ) -> None:
        message = front_pb2.JoinResponse()
        reply = message.events.add().reply
        reply.call_id = call_id
        try:
            await answer(reply)
        except Exception as error:
            reply.failure.CopyFrom(encode_error(as_request_error(error)))
        self.queue(message)
        self.flush()
