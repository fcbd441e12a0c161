"""The plan that the core makes for one step, and the result that it takes back."""

from collections import abc
from dataclasses import dataclass, field

from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.encoder.view_scheduler import ViewUse
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.lookahead import Lookahead
from tercet_scheduler.core.lora_slots import SlotFill


# One is made for every token, and a class with slots is the cheapest to make and to read.
@dataclass(slots=True)
class Row:
    """One sequence's part in a step."""

    allocation: Allocation
    start: int  # The position of its first token, if the rows in flight keep all that they may.
    num_tokens: int
    new_blocks: abc.Sequence[abc.Sequence[int]]  # For each KV cache group.
    is_new: bool  # The worker has not been told of this allocation yet.
    has_output: bool  # It reaches the last known token, so the head runs.
    num_lookahead_tokens: int = 0  # How many tokens it may keep after its first.

    @property
    def decodes(self) -> bool:
        """Whether it computes a token that this worker sampled."""
        return self.start >= self.allocation.num_prefill_tokens


@dataclass(frozen=True)
class StepPlan:
    """A plan refers to live sequences, so it must be encoded before the core takes another event."""

    step_id: int
    removed_sequence_ids: list[int]
    rows: list[Row]
    sequence_ids: list[int]  # One for each row.
    lookahead: Lookahead | None  # The source of the rows' lookahead tokens, if any row has some.
    lora_fills: list[SlotFill]  # To be sent before the plan.
    views: list[ViewUse]
    timeout_factor: int  # How many whole steps its costliest encoding is worth.


@dataclass(frozen=True)
class StepResult:
    """Each list has an entry for each row of the plan."""

    step_id: int
    sequence_ids: list[int]
    epochs: list[int]
    token_ids: abc.Sequence[abc.Sequence[int]]
    num_drafted: list[int]
    # By row index, for the rows whose logits were not finite: how many of their leading tokens are good.
    failed_rows: abc.Mapping[int, int] = field(default_factory=dict)
    values: abc.Mapping[int, bytes] = field(default_factory=dict)  # By row index, if the head gives values.

    def answers(self, plan: StepPlan, head: Head) -> bool:
        rows = plan.rows
        if self.sequence_ids != plan.sequence_ids or self.epochs != [row.allocation.epoch for row in rows]:
            return False
        for index, num_good in self.failed_rows.items():
            if index >= len(rows) or num_good >= max(len(self.token_ids[index]), 1):
                return False
        if plan.lookahead:
            return plan.lookahead.is_valid(rows, self)
        return not any(self.num_drafted) and head.is_valid(plan, self)


class ProtocolError(Exception):
    """A worker broke the rules of the step stream, so nothing more that it says can be trusted."""
