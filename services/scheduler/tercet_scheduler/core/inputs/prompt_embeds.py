"""Prompt embeddings: a span whose data has one row for each of its positions."""

from tercet_common.inputs.span_data import EmbedsData
from tercet_scheduler.core.inputs import InputKind, InputSpan


class PromptEmbeds(InputKind):
    def for_worker(self, span: InputSpan, num_computed_tokens: int) -> InputSpan | None:
        """Leave out the rows that are computed, which after a prefix hit or a hand-over is most of them."""
        if (skipped := num_computed_tokens - span.start) <= 0:
            return span
        if skipped >= span.length:
            return None
        rest = EmbedsData.decode(span.data).last_rows(span.length - skipped)
        return InputSpan(span.kind, num_computed_tokens, rest.num_rows, rest.encode())
