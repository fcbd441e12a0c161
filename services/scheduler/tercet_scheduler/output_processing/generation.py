"""A request in progress: gathers the engine's outputs for its choices until the API reads them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Self

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.engine.interface import EngineOutput, Failure, PhaseChange, TokenOutput
from tercet_scheduler.errors import INTERRUPTED, Reason, RequestError
from tercet_scheduler.input_processing.resuming import Resumed
from tercet_scheduler.output_processing.choice_builder import ChoiceBuilder
from tercet_scheduler.output_processing.delta import ChoiceDelta
from tercet_scheduler.output_processing.output_router import OutputRouter
from tercet_scheduler.output_processing.proto_blocks import block_to_proto
from tercet_scheduler.output_processing.unread_output import UnreadOutput
from tercet_scheduler.sequence_quota import QueueSlots
from tercet_scheduler.structured_output.validator import JsonValue
from tercet_scheduler.telemetry.request_metrics import FINISHED, outcome_of
from tercet_scheduler.telemetry.request_record import RequestRecord
from tercet_scheduler.text.tokenizer import Tokenizer

# Above either, converting deltas would hold up other streams, so a thread does it.
_MAX_INLINE_LOGPROBS = 1024
_MAX_INLINE_PROMPT_TOKENS = 65536


class Generation:
    """Has one reader, which streams it or waits for it, and must close it."""

    def __init__(
        self,
        router: OutputRouter,
        tokenizer: Tokenizer,
        *,
        record: RequestRecord,
        model: str,
        max_model_len: int,
        seed: int,
        n: int,
        return_blocks: bool,
        unread_output: UnreadOutput,
        queue_slots: QueueSlots,
        validate: Callable[[JsonValue], Awaitable[None]],
        on_close: Callable[[], None],
    ) -> None:
        self.request_id = record.request_id
        self.model = model
        self.max_model_len = max_model_len
        self.seed = seed
        self.weight_version = ""  # Set once the engine has the choices.
        self.finished = False  # The last deltas have been handed to the reader.
        self.resumed: dict[int, Resumed] = {}  # By the index of the choice.
        self.token_text, self.decode = tokenizer.token_text, tokenizer.decode
        self.timing, self.token_times = record.timing, record.token_times
        self._record = record
        self._router = router
        self._tokenizer = tokenizer
        self._return_blocks = return_blocks
        self._n = n
        self._unread_output = unread_output
        self._queue_slots = queue_slots
        self._validate = validate
        self._on_close: Callable[[], None] | None = on_close
        self._is_collecting = False  # Its reader wants nothing until the end.
        self._choices: list[ChoiceBuilder] = []
        self._running: dict[int, int] = {}  # Engine request ids, by the index of their choice.
        self._unread: set[int] = set()
        self._failure: RequestError | None = None
        self._changed = asyncio.Event()

    def add_choice(self, choice: ChoiceBuilder, resumed: Resumed | None) -> int:
        """Add the next choice, before reading begins. Returns the id for its engine request."""
        index, request_id = len(self._choices), next(self._router.request_ids)
        self._choices.append(choice)
        if resumed:
            self.resumed[index] = resumed
        if resumed and choice.finished:
            self._queue_slots.release(1)
            if not resumed.finished:
                self._unread.add(index)
            self._changed.set()
        else:
            self._record.begin_choice(index)
            self._router.receivers[request_id] = partial(self._receive, index)
            self._running[index] = request_id
        return request_id

    @property
    def num_choices(self) -> int:
        return len(self._choices)

    @property
    def usage(self) -> pb.Usage:
        first_of_each_prompt = self._choices[:: self._n]
        return pb.Usage(
            prompt_tokens=sum(choice.num_prompt_tokens for choice in first_of_each_prompt),
            completion_tokens=sum(choice.num_output_tokens for choice in self._choices),
            cached_tokens=sum(choice.num_cached_tokens for choice in first_of_each_prompt),
            reasoning_tokens=sum(choice.num_reasoning_tokens for choice in self._choices),
        )

    def echo_omits_bos(self, index: int) -> bool:
        return self._choices[index].echo_omits_bos

    def to_proto(self, delta: ChoiceDelta) -> pb.Choice:
        choice = delta.to_proto(self._tokenizer, has_listed_ids=self._choices[delta.index].has_listed_ids)
        if self._return_blocks:
            choice.blocks.extend(
                block_to_proto(each.index, each.block, "".join(each.parts), opens=each.opens)
                for each in delta.blocks
            )
        return choice

    def __aiter__(self) -> AsyncIterator[list[pb.Choice]]:
        return self.stream(self.to_proto)

    async def stream[T](
        self, convert: Callable[[ChoiceDelta], T], *, keeps_output: bool = False
    ) -> AsyncIterator[list[T]]:
        """Yield all that is new, as one converted delta for each choice. `convert` may run on a thread.

        If the reader `keeps_output` after sending it, that stays charged to the budget.
        """
        while not self.finished:
            await self._changed.wait()
            self._changed.clear()
            # With no delta, it still yields once for a request whose choices had all finished before.
            if self._unread or not (self._running or self._failure):
                yield await self._take(convert)
                if not keeps_output:
                    self._unread_output.mark_sent()
            if self._failure and not self._unread:
                raise self._failure.copy()

    async def wait[T](self, convert: Callable[[ChoiceDelta], T]) -> list[T]:
        """Wait for all choices to finish, and return each whole, as one converted delta."""
        self._is_collecting = True
        while self._running:
            await self._changed.wait()
            self._changed.clear()
        if self._failure:
            raise self._failure.copy()
        return await self._take(convert)

    async def collect(self) -> pb.GenerateResponse:
        choices = await self.wait(self.to_proto)
        return pb.GenerateResponse(
            request_id=self.request_id,
            model=self.model,
            seed=self.seed,
            weight_version=self.weight_version,
            choices=choices,
            usage=self.usage,
            timing=self.timing(),
        )

    def fail(self, error: RequestError) -> None:
        """Abort what still runs, and make `error` the outcome unless an earlier failure is."""
        self._failure = self._failure or error
        while self._running:
            index, request_id = self._running.popitem()
            self._record.end_choice(index)
            self._router.end(request_id, abort=True)
        self._queue_slots.release(self._queue_slots.count)
        self._changed.set()

    def close(self, error: BaseException | None = None) -> None:
        """Abort what still runs and log the request. `error` is what kept it from starting, if anything."""
        failure = self._failure or error
        outcome = FINISHED if self.finished and not failure else outcome_of(failure)
        if self._running:
            self.fail(RequestError(Reason.UNAVAILABLE, "the request was cancelled"))
        self._queue_slots.release(self._queue_slots.count)
        if self._on_close:
            self._on_close()
            self._on_close = None
            self._record.close(outcome, self.model, pb.Usage() if error else self.usage, failure)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _receive(self, index: int, output: EngineOutput) -> None:
        if not isinstance(output, TokenOutput):
            if isinstance(output, Failure) and output.error.code == INTERRUPTED:
                self._interrupt(index)
            elif isinstance(output, Failure):
                self.fail(output.error)
            elif isinstance(output, PhaseChange):
                self._record.timelines[index].enter(output.phase, output.worker, output.at)
            else:
                self._record.timelines[index].preemptions += 1
            return
        choice = self._choices[index]
        choice.advance(output)
        self._record.count_tokens(index)
        if choice.finished:
            self._record.count_finished(
                index, choice.num_prompt_tokens, choice.num_output_tokens, is_cut=choice.is_cut
            )
            self._record.end_choice(index)
            self._queue_slots.release(1)
            self._router.end(self._running.pop(index), abort=not output.finished)
        self._unread.add(index)
        if choice.finished or not self._is_collecting:
            self._changed.set()
        if self._unread_output.add(len(output.token_ids)):
            self._reserve_for_output()

    def _interrupt(self, index: int) -> None:
        """End a choice with what it has so far, which a trainer can still use."""
        self._choices[index].abort()
        self._record.end_choice(index)
        self._queue_slots.release(1)
        self._router.end(self._running.pop(index), abort=False)
        self._unread.add(index)
        self._changed.set()

    def _reserve_for_output(self) -> None:
        for index in self._unread:
            self._choices[index].compact_delta()
        try:
            self._unread_output.reserve_more()
        except RequestError as error:
            self.fail(error.copy())

    async def _take[T](self, convert: Callable[[ChoiceDelta], T]) -> list[T]:
        deltas = [self._choices[index].take_delta() for index in sorted(self._unread)]
        self._unread.clear()
        self._unread_output.mark_taken()
        are_last = not self._running and not self._failure
        for delta in deltas:
            if json_values := self._choices[delta.index].json_values:
                await self._check(json_values.take_ended())
        if _are_large(deltas):
            messages = await asyncio.to_thread(_convert_all, deltas, convert)
        else:
            messages = _convert_all(deltas, convert)
        self.finished = are_last
        return messages

    async def _check(self, values: list[JsonValue]) -> None:
        """Fail the request if a value breaks its schema, before the reader learns that it has ended."""
        try:
            for value in values:
                await self._validate(value)
        except RequestError as error:
            self.fail(error.copy())
            raise


def _are_large(deltas: list[ChoiceDelta]) -> bool:
    num_logprobs = num_prompt_tokens = 0
    for delta in deltas:
        if delta.scores or delta.prompt_scores:
            num_logprobs += delta.num_logprobs
        num_prompt_tokens += len(delta.prompt_token_ids)
    return num_logprobs > _MAX_INLINE_LOGPROBS or num_prompt_tokens > _MAX_INLINE_PROMPT_TOKENS


def _convert_all[T](deltas: list[ChoiceDelta], convert: Callable[[ChoiceDelta], T]) -> list[T]:
    """Convert the deltas and empty the list, so that each is freed as soon as it is converted."""
    deltas.reverse()
    return [convert(deltas.pop()) for _ in range(len(deltas))]
