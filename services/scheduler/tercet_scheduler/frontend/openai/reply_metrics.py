"""The `metrics` that --enable-per-request-metrics adds to a reply, as vLLM defines them."""

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.output_processing.generation import Generation

_MS = 1000


class ReplyMetrics:
    """Times a generation that has one choice."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._first_content: float | None = None

    def note_chunk(self, delta: pb.Choice) -> None:
        if self._first_content is None and delta.text and (times := self._generation.token_times(0)):
            self._first_content = times.latest

    def values(self, *, with_nulls: bool) -> dict[str, float | None]:
        generation, content = self._generation, self._first_content
        if (times := generation.token_times(0)) is None:
            return {}
        num_resumed = sum(len(each.token_ids) for each in generation.resumed.values())
        num_tokens, decode = generation.usage.completion_tokens - num_resumed, times.latest - times.first
        values = {
            "time_to_first_token_ms": times.first * _MS,
            "time_to_first_content_token_ms": None if content is None else content * _MS,
            "generation_time_ms": decode * _MS,
            "queue_time_ms": times.queue * _MS,
            "mean_itl_ms": decode * _MS / (num_tokens - 1) if num_tokens > 1 else None,
            "tokens_per_second": num_tokens / times.latest if times.latest else None,
        }
        return {name: value for name, value in values.items() if with_nulls or value is not None}
