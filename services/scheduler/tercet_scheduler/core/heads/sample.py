"""The head that samples tokens, until a stop token or `max_tokens`."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from tercet_scheduler.core.heads import Head

if TYPE_CHECKING:
    from tercet_scheduler.core.sequence import Sequence
    from tercet_scheduler.core.step import StepPlan, StepResult


class SampleHead(Head):
    not_finite = (
        "the model's logits for this request are not finite (NaN or infinity), so no token can be sampled"
    )

    def max_computed_tokens(self, sequence: "Sequence") -> int:
        return sequence.max_len - 1

    def max_prefix_hit(self, sequence: "Sequence") -> int:
        needs_prompt_logits = sequence.scores_prompt and sequence.num_output_tokens == 0
        return 0 if needs_prompt_logits else len(sequence.token_ids) - 1

    def is_valid(self, plan: "StepPlan", result: "StepResult") -> bool:
        return list(map(len, result.token_ids)) == [row.has_output for row in plan.rows]

    def apply(self, sequence: "Sequence", token_ids: Collection[int], value: bytes | None) -> int:
        known = sequence.token_ids
        if len(known) == sequence.num_prompt_tokens and token_ids:
            known = sequence.token_ids = known[:]  # The prompt's array is shared with other choices.
        count = 0
        for token_id in token_ids:
            count += 1
            known.append(token_id)
            sequence.crashes.without_progress = 0
            if token_id in sequence.stop_token_ids or len(known) == sequence.max_len:
                sequence.finished = True
                break
        return count


SAMPLE = SampleHead()
