"""When a step may be a burst, in which the worker decodes several tokens for each row by itself."""

from collections.abc import Sequence
from dataclasses import dataclass

from tercet_scheduler.core.step import Row


@dataclass(frozen=True, kw_only=True)
class BurstLimits:
    max_rows: int
    max_tokens: int


def extra_tokens(rows: Sequence[Row], limits: BurstLimits, spare_tokens: int) -> int:
    """How many each row may sample after its first.

    Bursts grow with the youngest reply. So they hold up neither requests that arrive together, nor the
    finding of an early stop string.
    """
    if not 0 < len(rows) <= limits.max_rows:
        return 0
    if not all(row.decodes and not row.max_drafts and row.placement.sequence.may_burst for row in rows):
        return 0
    return min(
        limits.max_tokens - 1,
        spare_tokens // len(rows),
        *(row.placement.num_tokens_left for row in rows),
        *(row.placement.sequence.num_output_tokens for row in rows),
    )
