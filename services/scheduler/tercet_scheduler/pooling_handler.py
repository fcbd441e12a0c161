"""Handles a request to a pooling model for any API: tokenizes its inputs, runs them and replies."""

import asyncio
import functools
import uuid
from collections.abc import Callable, Mapping
from functools import partial

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits, memory_estimates
from tercet_scheduler.admission import Admission
from tercet_scheduler.engine.interface import EngineClient, ServedModel
from tercet_scheduler.input_processing.pooling.model_text import ModelText
from tercet_scheduler.input_processing.pooling.reader import InputReader, PoolingInput, tokenize_text
from tercet_scheduler.input_processing.pooling.requests import PoolingRequest, PoolingTask, read_task
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.memory_budget import Reservation, Use
from tercet_scheduler.output_processing.output_router import OutputRouter
from tercet_scheduler.output_processing.pooling_result import PoolingResult
from tercet_scheduler.output_processing.pooling_window import PoolingWindow
from tercet_scheduler.telemetry.request_metrics import FINISHED, outcome_of
from tercet_scheduler.telemetry.request_record import RequestRecord, Telemetry
from tercet_scheduler.thread_pool import FairThreadPool

# A list up to this long waits in a lane apart from longer ones, so that indexing does not delay a search.
_SHORT_LIST_INPUTS = 128
_INLINE_REPLY_BYTES = 1024 * 1024  # As `memory_estimates` counts. A larger reply is written on a thread.


class PoolingHandler:
    def __init__(
        self,
        engine: EngineClient,
        router: OutputRouter,
        admission: Admission,
        text: TextConfig,
        text_threads: FairThreadPool,
        telemetry: Telemetry,
    ) -> None:
        self._engine = engine
        self._router = router
        self._admission = admission
        self._text_threads = text_threads
        self._telemetry = telemetry
        self._model_text = functools.cache(partial(ModelText, text))  # Workers bring the PoolingConfig.

    async def pool[T](
        self,
        request: PoolingRequest,
        write: Callable[[PoolingResult], T],
        reservation: Reservation,
        headers: Mapping[str, str],
    ) -> T:
        """Return what `write` makes of the result. If this raises or is cancelled, nothing still runs.

        The caller has charged `request` to `reservation` as the body. `write` may run on a thread.
        """
        options = request.options
        record = RequestRecord(self._telemetry, options.request_id or uuid.uuid4().hex, headers)
        try:
            model = self._admission.served_model(options.model)
            task = read_task(request, model)
            slots = self._admission.open_list(reservation.tenant)
        except Exception as error:
            record.close(outcome_of(error), "", pb.Usage(), error)
            raise
        window, name = PoolingWindow(self._engine, self._router, record, slots), self._model_name
        try:
            reply_bytes = memory_estimates.of_pooling_reply(task.num_inputs, task.width)
            await self._admission.charge(reservation, Use.REPLY, reply_bytes)
            inputs = await self._read_inputs(request, task, model, reservation)
            standing = self._admission.standing(reservation.tenant, options.priority, options.cache_salt)
            standing = standing._replace(is_urgent=standing.is_urgent or len(inputs) <= _SHORT_LIST_INPUTS)
            values = await window.run(inputs, task.width, standing._asdict())
            slots.release(slots.count)
            summary = pb.PoolingSummary(
                request_id=record.request_id,
                model=name,
                weight_version=window.weight_version,
                usage=window.usage,
                timing=record.timing(),
                truncated_inputs=sum(each.is_truncated for each in inputs),
            )
            result = PoolingResult(task=task, values=values, summary=summary)
            is_large = reply_bytes > _INLINE_REPLY_BYTES
            reply = await asyncio.to_thread(write, result) if is_large else write(result)
        except BaseException as error:
            record.close(outcome_of(error), name, window.usage, error)
            raise
        else:
            record.close(FINISHED, name, window.usage, None)
            return reply
        finally:
            slots.release(slots.count)
            self._admission.close(reservation)

    def tokenize(self, source: pb.Prompt, model: ServedModel) -> list[int]:
        """Return the token ids that a text would be pooled as. It may be called on any thread."""
        return tokenize_text(source, self._model_text(model.pooling))

    @property
    def _model_name(self) -> str:
        return self._admission.served_model_names[0]

    async def _read_inputs(
        self, request: PoolingRequest, task: PoolingTask, model: ServedModel, reservation: Reservation
    ) -> list[PoolingInput]:
        """Tokenize all inputs before any runs, so that a bad one costs the workers nothing."""
        run = partial(self._text_threads.run, tenant=reservation.tenant)
        batches = await run(
            lambda: InputReader(request, task, self._model_text(task.config), model).batches(),
            request.ByteSize(),
        )
        inputs: list[PoolingInput] = []
        num_tokens = 0
        for batch in batches:
            peak = memory_estimates.of_text(batch.num_chars)
            charge = partial(self._admission.charge_tokenizing, reservation, peak)
            try:
                read = await run(batch.read, batch.num_chars, charge)
            finally:
                reservation.release(Use.TOKENIZING)
            inputs += read
            num_tokens += sum(len(each.token_ids) for each in read)
            check_size(task.field, num_tokens, limits.MAX_TOTAL_PROMPT_TOKENS, "tokens or more in all")
            num_bytes = memory_estimates.of_pooling_inputs(len(inputs), num_tokens)
            await self._admission.charge(reservation, Use.PROMPTS, num_bytes)
        return inputs
