"""What a sequence holds on one worker, from its admission until its last step there has ended."""

from dataclasses import dataclass

from tercet_scheduler.core.sequence import Sequence


@dataclass(slots=True)
class BlockTable:
    """A sequence's blocks in one KV cache group. The group's `StateManager` decides what an index means."""

    blocks: list[int]
    first: int = 0  # The index of blocks[0]. Earlier entries were skipped or have been freed.
    num_cached_tokens: int = 0  # How far the prefix cache supplied the table's contents.
    sent_until: int = 0  # The worker has been told of the entries before this index.

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def take_unsent(self) -> list[int]:
        unsent = self.blocks[max(0, self.sent_until - self.first) :]
        self.sent_until = self.end
        return unsent


@dataclass(eq=False, slots=True)
class Allocation:
    """The token counts run ahead of the worker: they assume that every planned row keeps all that it may."""

    sequence: Sequence
    epoch: int
    dp_rank: int
    tables: list[BlockTable]  # One for each KV cache group.
    num_allocated_tokens: int  # How many tokens every table has room for.
    num_prefill_tokens: int  # The length of the sequence when it was admitted.
    num_known_tokens: int  # As the worker will count them, with those that steps in flight sample.
    num_computed_tokens: int
    num_published_blocks: int  # Leading blocks that have been offered to the prefix cache.
    chunk_ends: tuple[int, ...] = ()  # Where its prefill saves a state. No row may cross one.
    lora_slot: int | None = None
    num_sent_tokens: int = 0  # `num_allocated_tokens`, as of the last blocks that the worker was sent.
    # A decode before this position takes the fast path: it is not the last, and needs and fills no block.
    fast_path_until: int = 0
    num_rows_in_flight: int = 0  # A pull into its blocks counts as one.
    is_early: bool = False  # Reserved for a sequence that another worker is still prefilling.
    may_move_early: bool = True  # Cleared if a hand-over that began during its prefill was dropped.
    retired: bool = False  # Finished, cancelled, preempted or handed over. Later results are dropped.
    # Its blocks came from a worker that computes other bits, or follow some that did.
    is_foreign: bool = False
    is_discarded: bool = False  # Its blocks may be wrong, and have been removed from the prefix cache.

    @property
    def is_known_to_worker(self) -> bool:
        return self.num_sent_tokens > 0

    @property
    def is_prefilled(self) -> bool:
        return self.num_computed_tokens >= self.num_prefill_tokens

    @property
    def is_worth_moving(self) -> bool:
        """Whether it has run here, and the steps in flight will not finish it."""
        return self.is_known_to_worker and self.num_tokens_left > 0

    @property
    def awaits_sample(self) -> bool:
        return self.num_known_tokens > len(self.sequence.token_ids)

    @property
    def num_uncomputed_tokens(self) -> int:
        return min(self.num_known_tokens, self.sequence.max_computed_tokens) - self.num_computed_tokens

    @property
    def num_tokens_left(self) -> int:
        """How many more outputs the sequence may produce, after those of the steps in flight."""
        return self.sequence.max_computed_tokens + 1 - self.num_known_tokens

    @property
    def num_confirmed_tokens(self) -> int:
        """How many leading tokens a later step will find in the blocks, with ids that the scheduler knows."""
        return min(self.num_computed_tokens, len(self.sequence.token_ids))

    def shift(self, num_tokens: int) -> None:
        """Count a row's lookahead tokens or, with a negative number, take back those that it did not keep."""
        self.num_computed_tokens += num_tokens
        self.num_known_tokens += num_tokens
