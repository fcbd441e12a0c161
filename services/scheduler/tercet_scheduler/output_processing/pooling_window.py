"""Feeds a list of inputs to the engine through a sliding window, and gathers their values."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_common.pooling.params import VALUE_BYTES, VALUE_DTYPE
from tercet_scheduler.engine.interface import (
    EngineClient,
    EngineOutput,
    EngineRequest,
    Failure,
    PhaseChange,
    TokenOutput,
)
from tercet_scheduler.errors import RequestError
from tercet_scheduler.input_processing.pooling.reader import PoolingInput
from tercet_scheduler.output_processing.output_router import OutputRouter
from tercet_scheduler.sequence_quota import QueueSlots
from tercet_scheduler.telemetry.request_record import RequestRecord

type _Fields = dict[str, Any]

_INPUTS_BETWEEN_PAUSES = 128
_NO_SAMPLING = worker_pb2.SamplingParams()


class PoolingWindow:
    """Runs one request's inputs. Only those in the window are in the engine, and take places in its queue."""

    def __init__(
        self, engine: EngineClient, router: OutputRouter, record: RequestRecord, slots: QueueSlots
    ) -> None:
        self.weight_version = ""  # That of every value so far.
        self._num_prompt_tokens = self._num_cached_tokens = 0
        self._engine, self._router, self._record, self._slots = engine, router, record, slots
        self._running: dict[int, int] = {}  # Engine request ids, by the index of their input.
        self._failure: RequestError | None = None
        self._changed = asyncio.Event()

    @property
    def usage(self) -> pb.Usage:
        """The tokens of the inputs that have finished."""
        return pb.Usage(prompt_tokens=self._num_prompt_tokens, cached_tokens=self._num_cached_tokens)

    async def run(self, inputs: Sequence[PoolingInput], width: int, standing: _Fields) -> np.ndarray:
        """Return the values, [inputs, width]. If this raises or is cancelled, nothing is left running.

        `standing` has the fields that the inputs' EngineRequests have in common.
        """
        values = memoryview(bytearray(len(inputs) * width * VALUE_BYTES))
        try:
            await self._feed(inputs, values, standing)
        finally:
            for index in list(self._running):
                self._end(index, abort=True)
        return np.frombuffer(values, VALUE_DTYPE).reshape(len(inputs), width)

    async def _feed(self, inputs: Sequence[PoolingInput], values: memoryview, standing: _Fields) -> None:
        # Inputs are taken in a circle, so that those which ran on earlier weights can come round again.
        size, start, stop = len(values) // len(inputs), 0, len(inputs)
        while not self._failure and (num_left := stop - start + len(self._running)):
            self._slots.fit_window(num_left, len(self._running))
            end = start + min(self._slots.count - len(self._running), _INPUTS_BETWEEN_PAUSES)
            if end == start:
                self._changed.clear()
                await self._changed.wait()
                continue
            requests = [
                self._begin(index, inputs[index], values[index * size : (index + 1) * size], standing)
                for index in (turn % len(inputs) for turn in range(start, end))
            ]
            if (version := await self._engine.add_requests(requests)) != self.weight_version:
                self.weight_version, stop = version, start + len(inputs)
                self._num_prompt_tokens = self._num_cached_tokens = 0
            start = end
            await asyncio.sleep(0)  # Lets other requests and the workers' steps go on.
        if self._failure:
            raise self._failure.copy()

    def _begin(self, index: int, source: PoolingInput, value: memoryview, standing: _Fields) -> EngineRequest:
        request_id = self._running[index] = next(self._router.request_ids)
        self._record.begin_choice(index)
        self._router.receivers[request_id] = partial(self._receive, index, len(source.token_ids), value)
        return EngineRequest(
            request_id=request_id,
            prompt_token_ids=source.token_ids,
            max_tokens=0,
            sampling=_NO_SAMPLING,
            head_kind="pool",
            head_params=source.head_params,
            traceparent=self._record.traceparent(index),
            **standing,
        )

    def _receive(self, index: int, num_tokens: int, value: memoryview, output: EngineOutput) -> None:
        if isinstance(output, PhaseChange):
            self._record.timelines[index].enter(output.phase, output.worker, output.at)
        elif isinstance(output, TokenOutput):
            value[:] = output.value or b""  # It raises unless the size is right.
            self._num_prompt_tokens += num_tokens
            self._num_cached_tokens += output.num_cached_tokens
            self._record.count_tokens(index)
            self._record.count_finished(index, num_tokens, 0, is_cut=False)
            self._end(index, abort=False)
        elif isinstance(output, Failure):
            self._failure = self._failure or output.error
            self._end(index, abort=False)
        else:
            self._record.timelines[index].preemptions += 1

    def _end(self, index: int, *, abort: bool) -> None:
        self._record.end_choice(index)
        self._router.end(self._running.pop(index), abort=abort)
        self._changed.set()
