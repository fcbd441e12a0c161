"""The head that pools a prompt into one value: a vector, or scores."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Self

from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.params import VALUE_BYTES, PoolingParams
from tercet_scheduler.core.heads import Head

if TYPE_CHECKING:
    from tercet_scheduler.core.sequence import Sequence
    from tercet_scheduler.core.step import StepPlan, StepResult


class PoolHead(Head):
    def __init__(self, config: PoolingConfig) -> None:
        self.config = config
        self.can_split = config.can_split

    @classmethod
    def of(cls, head_info: bytes) -> Self:
        return cls(PoolingConfig.decode(head_info))

    def check_params(self, head_params: bytes, num_prompt_tokens: int) -> None:
        PoolingParams.decode(head_params, self.config, num_prompt_tokens)

    def max_computed_tokens(self, sequence: "Sequence") -> int:
        return sequence.num_prompt_tokens

    def max_prefix_hit(self, sequence: "Sequence") -> int:
        return sequence.num_prompt_tokens - 1 if self.can_split else 0

    def is_valid(self, plan: "StepPlan", result: "StepResult") -> bool:
        due = {index for index, row in enumerate(plan.rows) if row.has_output} - result.failed_rows.keys()
        sizes = range(VALUE_BYTES, VALUE_BYTES * self.config.size + 1, VALUE_BYTES)
        has_values = result.values.keys() == due and all(
            len(each) in sizes for each in result.values.values()
        )
        return has_values and not any(result.token_ids)

    def apply(self, sequence: "Sequence", token_ids: Collection[int], value: bytes | None) -> int:
        sequence.value, sequence.finished = value, value is not None
        return 0
