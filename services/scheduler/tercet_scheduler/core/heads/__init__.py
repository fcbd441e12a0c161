"""What the scheduler needs to know of a kind of head: when a sequence is finished, and what it yields."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar, Self

if TYPE_CHECKING:
    from tercet_scheduler.core.sequence import Sequence
    from tercet_scheduler.core.step import StepPlan, StepResult


class Head(ABC):
    """One object serves all sequences. A row has an output when it reaches its last known token."""

    not_finite: ClassVar[str] = "the model's output for this request is not finite (NaN or infinity)"
    can_split = True  # Whether a prompt may be computed in several rows.

    @classmethod
    def of(cls, head_info: bytes) -> Self:
        """Make the head that a worker's handshake describes. Raises ValueError."""
        return cls()

    def check_params(self, head_params: bytes, num_prompt_tokens: int) -> None:  # noqa: B027
        """Raise a ValueError for a request that a worker would refuse."""

    @abstractmethod
    def max_computed_tokens(self, sequence: "Sequence") -> int:
        """How many tokens have gone through the model by the sequence's last output, at most."""

    @abstractmethod
    def max_prefix_hit(self, sequence: "Sequence") -> int:
        """How many leading tokens may come from the prefix cache, which holds no hidden states."""

    @abstractmethod
    def is_valid(self, plan: "StepPlan", result: "StepResult") -> bool:
        """Whether each row of a step has the output that it should. Steps with lookahead are not asked."""

    @abstractmethod
    def apply(self, sequence: "Sequence", token_ids: Collection[int], value: bytes | None) -> int:
        """Record a row's output, and set `finished` if it is the last. Return how many tokens were added."""
