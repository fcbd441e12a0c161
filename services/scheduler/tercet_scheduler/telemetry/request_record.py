"""Follows one request from its arrival, and reports on it when it ends. None of its text is reported."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from opentelemetry import trace

from tercet.v1 import inference_pb2 as pb
from tercet_common import tracing
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.limits import MAX_LABEL_CHARS
from tercet_scheduler.telemetry.error_cause import loggable_cause
from tercet_scheduler.telemetry.request_metrics import CANCELLED, FINISHED, RequestMetrics, outcome_of
from tercet_scheduler.telemetry.request_timeline import RequestTimeline

logger = logging.getLogger(__name__)

_MAX_TRACED_CHOICES = 8


@dataclass(frozen=True)
class Telemetry:
    """The metrics, tracer and log to which requests are reported."""

    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    tracer: trace.Tracer | None = None
    logs_requests: bool = True

    def record_refusal(self, error: RequestError, route: str, request_id: str) -> None:
        """Count and log a request that was refused without getting a RequestRecord."""
        if error.reason in (Reason.UNAVAILABLE, Reason.INTERNAL):
            return  # Probes of an idle cell would fill the log, and a fault is logged with its traceback.
        outcome = outcome_of(error)
        self.metrics.outcomes[outcome] += 1
        if self.logs_requests:
            fields = {"request_id": request_id[:MAX_LABEL_CHARS], "outcome": outcome, "route": route}
            logger.info("request", extra={"fields": fields | {"cause": loggable_cause(error)}})


def timing_fields(timing: pb.Timing) -> dict[str, Any]:
    """Convert to JSON's types, for the log and for HTTP replies."""
    fields = {name: getattr(timing, name) for name in timing.DESCRIPTOR.fields_by_name}
    return fields | {"workers": list(timing.workers)}


class TokenTimes(NamedTuple):
    """A choice's seconds in the queue, and from leaving it until its first and its latest token."""

    queue: float
    first: float
    latest: float


class RequestRecord:
    def __init__(self, telemetry: Telemetry, request_id: str, headers: Mapping[str, str]) -> None:
        self.request_id = request_id
        self._telemetry = telemetry
        self._arrival = time.monotonic()
        parent = tracing.read_context(headers)
        self._span = trace.get_current_span(parent)
        if telemetry.tracer:
            self._span = telemetry.tracer.start_span("llm_request", parent, trace.SpanKind.SERVER)
        self.timelines: dict[int, RequestTimeline] = {}  # By the index of the choice.
        self._last_tokens_at: dict[int, float] = {}
        self._last_ended: RequestTimeline | None = None
        self._longest_output = 0

    def traceparent(self, index: int) -> str:
        """Return the trace context for a choice's worker and drafter, or "" if they are to write no span."""
        return tracing.traceparent_of(self._span) if index < _MAX_TRACED_CHOICES else ""

    def begin_choice(self, index: int) -> None:
        self.timelines[index] = RequestTimeline()
        self._last_tokens_at.pop(index, None)  # An input to pool runs again if the weights change.

    def count_tokens(self, index: int) -> None:
        metrics, now = self._telemetry.metrics, time.monotonic()
        if index in self._last_tokens_at:
            metrics.gap.observe(now - self._last_tokens_at[index])
        else:
            self.timelines[index].first_token_at = now
            metrics.first_token.observe(now - self._arrival)
            metrics.queue.observe(self.timelines[index].seconds[Phase.QUEUE])
        self._last_tokens_at[index] = now

    def count_finished(self, index: int, prompt_tokens: int, output_tokens: int, *, is_cut: bool) -> None:
        """Note a choice whose last tokens have just been counted. `is_cut` means that it ran out of room."""
        metrics, timeline = self._telemetry.metrics.sequences, self.timelines[index]
        first, last = timeline.first_token_at, self._last_tokens_at[index]
        scheduled = timeline.scheduled_at or first
        metrics.num_finished["length" if is_cut else "stop"] += 1
        metrics.whole.observe(last - self._arrival)
        metrics.inference.observe(last - scheduled)
        metrics.prefill.observe(first - scheduled)
        metrics.decode.observe(last - first)
        metrics.per_token.observe((last - first) / max(1, output_tokens - 1))
        metrics.prompt_tokens.observe(prompt_tokens)
        metrics.output_tokens.observe(output_tokens)
        metrics.preemptions.observe(timeline.preemptions)
        self._longest_output = max(self._longest_output, output_tokens)

    def end_choice(self, index: int) -> None:
        self._last_ended = self.timelines[index]
        self._last_ended.end()

    def token_times(self, index: int) -> TokenTimes | None:
        """Return None until the choice has a token."""
        if (latest := self._last_tokens_at.get(index)) is None:
            return None
        timeline = self.timelines[index]
        scheduled = timeline.scheduled_at or timeline.first_token_at
        return TokenTimes(
            timeline.seconds[Phase.QUEUE], timeline.first_token_at - scheduled, latest - scheduled
        )

    def timing(self) -> pb.Timing:
        timelines = self.timelines.values()
        timing = pb.Timing(
            workers=dict.fromkeys(worker for timeline in timelines for worker in timeline.workers),
            preemptions=sum(timeline.preemptions for timeline in timelines),
        )
        for phase, seconds in self._last_ended.seconds.items() if self._last_ended else ():
            setattr(timing, f"{phase.value}_seconds", round(seconds, 6))
        return timing

    def close(self, outcome: str, model: str, usage: pb.Usage, error: BaseException | None) -> None:
        seconds, metrics = time.monotonic() - self._arrival, self._telemetry.metrics
        metrics.outcomes[outcome] += 1
        if outcome == FINISHED:
            metrics.whole.observe(seconds)
            metrics.longest_output.observe(self._longest_output)
        fields: dict[str, Any] = {
            "request_id": self.request_id[:MAX_LABEL_CHARS],
            "outcome": outcome,
            "model": model,
            "seconds": round(seconds, 6),
            **{name: getattr(usage, name) for name in usage.DESCRIPTOR.fields_by_name},
            **timing_fields(self.timing()),
        }
        if isinstance(error, RequestError):
            fields["cause"] = loggable_cause(error)
        if self._telemetry.tracer and self._span.is_recording():
            self._end_span(self._telemetry.tracer, fields)
        if (context := self._span.get_span_context()).is_valid:
            fields["trace_id"] = trace.format_trace_id(context.trace_id)
        if self._telemetry.logs_requests:
            logger.info("request", extra={"fields": fields})

    def _end_span(self, tracer: trace.Tracer, fields: dict[str, Any]) -> None:
        parent = trace.set_span_in_context(self._span)
        for index, timeline in self.timelines.items():
            for span in timeline.spans if index < _MAX_TRACED_CHOICES else ():
                attributes = {"tercet.choice": index} | (
                    {"tercet.worker": span.worker} if span.worker else {}
                )
                tracing.write_span(tracer, span.phase.value, parent, span.start, span.end, attributes)
        self._span.set_attributes({f"tercet.{name}": value for name, value in fields.items()})
        self._span.set_attributes(
            {
                "gen_ai.request.model": fields["model"],
                "gen_ai.usage.input_tokens": fields["prompt_tokens"],
                "gen_ai.usage.output_tokens": fields["completion_tokens"],
            }
        )
        if fields["outcome"] not in (FINISHED, CANCELLED):
            self._span.set_status(trace.StatusCode.ERROR, fields["outcome"])
        self._span.end()
