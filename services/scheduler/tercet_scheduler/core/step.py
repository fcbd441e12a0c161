"""What goes into the core and comes out of it for one step."""

from collections import abc
from dataclasses import dataclass

from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.sequence import Sequence


# These are made for every token, and a class with slots is the cheapest to make and to read.
@dataclass(slots=True)
class Row:
    placement: Placement
    start: int  # The position of its first token, if the drafts in flight are all kept.
    num_tokens: int
    max_drafts: int
    new_blocks: list[int]
    admits: bool  # The worker has yet to be told of this placement.
    samples: bool

    @property
    def decodes(self) -> bool:
        """It computes a token that this worker sampled."""
        return self.start >= self.placement.num_placed_tokens


@dataclass(frozen=True)
class Plan:
    """Refers to live sequences, so it must be encoded before the core takes another event."""

    step_id: int
    removed_sequence_ids: list[int]
    rows: list[Row]

    @property
    def has_drafts(self) -> bool:
        return any(row.max_drafts for row in self.rows)


@dataclass(slots=True)
class RowResult:
    sequence_id: int
    epoch: int
    token_ids: abc.Sequence[int]
    num_drafted: int = 0

    def answers(self, row: Row) -> bool:
        placement = row.placement
        return (
            self.sequence_id == placement.sequence.id
            and self.epoch == placement.epoch
            and self.num_drafted <= row.max_drafts
            and row.samples <= len(self.token_ids) <= row.samples + self.num_drafted
        )


@dataclass(slots=True)
class Advance:
    """A row's result that still counts. A prefill chunk has no tokens."""

    sequence: Sequence
    token_ids: abc.Sequence[int]
    finished: bool


class ProtocolError(Exception):
    """A worker broke the rules of the step stream, so nothing more that it says can be trusted."""
