"""WorkerService: admits one scheduler at a time, and gives each way of ending its status code."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc
from opentelemetry.trace import Tracer

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_common.protocol import MAX_PROFILE_MS, PROTOCOL_VERSION
from tercet_worker.errors import DrainTimeoutError, ProtocolError, StepFailedError
from tercet_worker.profiling import take_trace
from tercet_worker.step_spans import with_spans
from tercet_worker.step_stream import StepStream

if TYPE_CHECKING:
    from tercet_worker.replica import Replica

    type _Context = grpc.aio.ServicerContext[worker_pb2.StepRequest, worker_pb2.StepResponse]

logger = logging.getLogger(__name__)

_STOPPING = "the worker is stopping"
_LOADING = "the worker is loading and compiling its model"
_TRACE_PART_BYTES = 1 << 20


class WorkerServicer(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, tracer: Tracer | None = None) -> None:
        self._tracer = tracer
        # It never has a result: only the exception of a failed step.
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._replica: Replica | None = None
        self._stream: StepStream | None = None
        self._is_stopping = False
        self._tracing: asyncio.Future[bytes] | None = None

    @property
    def is_device_busy(self) -> bool:
        return self._replica is not None and (not self._replica.is_idle or self._replica.is_drafting)

    def open(self, replica: "Replica") -> None:
        self._replica = replica
        logger.info("Ready: %s", replica.description)

    async def close(self, seconds: float) -> None:
        """Refuse new streams, wait up to `seconds` for the open one to be closed, and flush the tiers."""
        self._is_stopping = True
        if self._stream is not None:
            await self._stream.drain(seconds)
        if self._replica is not None:
            await asyncio.to_thread(self._replica.close)

    async def Step(  # type: ignore[override]  # The stubs lack the form that writes through the context.
        self, request_iterator: AsyncIterator[worker_pb2.StepRequest], context: "_Context"
    ) -> None:
        requests = aiter(request_iterator)
        first = await anext(requests, worker_pb2.StepRequest())
        replica = await self._admit(first, context)
        self._stream = replica.new_stream(first.hello)
        try:
            with with_spans(self._tracer, requests, context.write) as ends:
                await self._stream.run(*ends)
        except ProtocolError as error:
            logger.warning("Ending the step stream of %s: %s", context.peer(), error)
            status = (grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except StepFailedError as error:
            self._is_stopping = True
            self.failure.set_exception(error)
            status = (grpc.StatusCode.INTERNAL, f"a step failed: {error}"[:1000])
        except DrainTimeoutError:
            status = (grpc.StatusCode.UNAVAILABLE, _STOPPING)
        else:
            status = (grpc.StatusCode.OK, "")
        finally:
            self._stream = None
            if not self.failure.done():
                replica.watch_leftovers()
        context.set_code(status[0])
        context.set_details(status[1])

    async def Profile(
        self,
        request: worker_pb2.ProfileRequest,
        context: "grpc.aio.ServicerContext[worker_pb2.ProfileRequest, worker_pb2.ProfileResponse]",
    ) -> AsyncIterator[worker_pb2.ProfileResponse]:
        if not 1 <= request.duration_ms <= MAX_PROFILE_MS:
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT, f"duration_ms must be from 1 to {MAX_PROFILE_MS}"
            )
        if self._is_stopping or self._replica is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, _STOPPING if self._is_stopping else _LOADING)
        if self._tracing is not None and not self._tracing.done():
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "another trace is being taken")
        cancelled = threading.Event()
        self._tracing = asyncio.create_task(
            asyncio.to_thread(take_trace, request.duration_ms / 1000, cancelled)
        )
        try:
            trace = await asyncio.shield(self._tracing)  # The profiler is busy until its thread has ended.
        finally:
            cancelled.set()
        for start in range(0, len(trace), _TRACE_PART_BYTES):
            yield worker_pb2.ProfileResponse(xspace=trace[start : start + _TRACE_PART_BYTES])

    async def _admit(self, first: worker_pb2.StepRequest, context: "_Context") -> "Replica":
        """Check a new stream. It succeeds without yielding to the loop, so two cannot both be admitted."""
        if not first.HasField("hello"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "a step stream must begin with Hello")
        if (version := first.hello.protocol_version) != PROTOCOL_VERSION:
            message = f"the worker speaks protocol version {PROTOCOL_VERSION}, and the scheduler {version}"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        if self._is_stopping:
            await context.abort(grpc.StatusCode.UNAVAILABLE, _STOPPING)
        if self._replica is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, _LOADING)
        if self._stream is not None:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, "another scheduler is driving this worker")
        if not self._replica.is_idle:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "a step of an earlier stream is still running")
        return self._replica
