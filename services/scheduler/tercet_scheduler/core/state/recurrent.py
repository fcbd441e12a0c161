"""Recurrent state: a sequence updates one block in place, and moves on to another where it saves its state.

A table has an entry for every `block_size` tokens, as in full attention: the block that takes the state after
them. Most entries repeat the one before. Where the next differs, the block is never written again, and can
enter the prefix cache. Saving copies nothing, and is skipped if no block is free, so it never preempts.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from tercet_common.kv_cache.block_counts import cdiv
from tercet_scheduler.core.allocation import BlockTable
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.worker_capacity import KVCacheGroup, WorkerCapacity

# A chat template may rewrite a prompt's or a reply's last tokens in the next turn, as when it drops <think>.
_UNSTABLE_TOKENS = 16
_MAX_SEEN_PREFIXES = 1 << 15


@dataclass(slots=True)
class StateTable(BlockTable):
    prompt_saves: tuple[int, ...] = ()  # The positions at which its prefill saves.
    reply_start: int | None = None  # From here on it saves at every interval. None if it saves nothing.
    # The position and hash of each state that its reply has in the prefix cache, oldest first.
    reply_states: list[tuple[int, bytes]] = field(default_factory=list)


class RecurrentManager(StateManager):
    """States are saved only at multiples of the group's interval, and only at those likely to be wanted."""

    can_reject_drafts = True  # The worker keeps the state after each draft, in blocks of its own.
    replaces_reply_blocks = True

    def __init__(self, group: KVCacheGroup, capacity: WorkerCapacity) -> None:
        super().__init__(group, capacity)
        self.hit_interval = group.save_interval or capacity.block_size
        self._max_model_len = capacity.max_model_len
        # The hashes of the prefixes that were computed last, saved or not, of whole intervals.
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    @classmethod
    def max_sequence_tokens(cls, group: KVCacheGroup, capacity: WorkerCapacity) -> int:
        return capacity.max_model_len if group.num_blocks else 0

    def num_allocated_tokens(self, table: BlockTable) -> int:
        """A table runs one token ahead, so that a row that reaches a saved state also settles its block."""
        covered = table.end * self.block_size
        return covered if covered >= self._max_model_len else covered - 1

    def num_missing_blocks(self, table: BlockTable, num_tokens: int) -> int:
        return 0

    def num_blocks_to_admit(self, hit: BlockTable, num_arriving_tokens: int, num_tokens: int) -> int:
        """One to write to. A hit's block is shared, and is only read."""
        return 1

    def extend(self, table: BlockTable, num_tokens: int, num_new_blocks: int) -> None:
        assert isinstance(table, StateTable)
        for index in range(table.end, cdiv(min(num_tokens + 1, self._max_model_len), self.block_size)):
            moves_on = self._saves_at(table, index * self.block_size) and self.pool.num_free
            table.blocks += self.pool.take(1) if moves_on else self.pool.take(0, table.blocks[-1:])

    def plan_saves(self, table: BlockTable, sequence: Sequence, start: int) -> tuple[int, ...]:
        """Save at the end of the prompt, for other choices and turns, and where it leaves earlier prompts."""
        assert isinstance(table, StateTable)
        length = table.reply_start = len(sequence.token_ids)
        ends = length - 1, length - 1 - _UNSTABLE_TOKENS, self._end_of_seen(sequence, start, length - 1)
        positions = {self._last_save_point(sequence, end) for end in ends}
        table.prompt_saves = tuple(sorted(position for position in positions if position > start))
        return table.prompt_saves

    def blocks_to_move(self, table: BlockTable, num_cached_tokens: int, num_tokens: int) -> list[int]:
        return [table.blocks[self._entry_of_state(num_tokens) - table.first]]

    def find_prefix(self, sequence: Sequence, max_tokens: int) -> BlockTable:
        for end in range(max_tokens - max_tokens % self.hit_interval, 0, -self.hit_interval):
            if blocks := self.pool.find_prefix([self._hash_at(sequence, end)]):
                return StateTable(blocks, self._entry_of_state(end), end)
        return StateTable([])

    def find_for_transfer(self, sequence: Sequence, num_tokens: int) -> BlockTable:
        return StateTable([], self._entry_of_state(num_tokens))

    def publish(self, table: BlockTable, index: int, block_hash: bytes) -> bool:
        assert isinstance(table, StateTable)
        position, place = (index + 1) * self.block_size, index - table.first
        if position % self.hit_interval == 0:
            self._note_seen(block_hash)
        is_saved = 0 <= place < len(table.blocks) - 1 and table.blocks[place] != table.blocks[place + 1]
        is_new = is_saved and self.pool.publish(table.blocks[place], block_hash)
        if is_new and table.reply_start is not None and position > table.reply_start:
            table.reply_states.append((position, block_hash))
        # A reply keeps only its latest state, or a long one would evict those of other conversations.
        while len(table.reply_states) > 1 and table.reply_states[1][0] + _UNSTABLE_TOKENS <= position:
            self.pool.unpublish(table.reply_states.pop(0)[1])
        return is_new

    def free_unneeded(self, table: BlockTable, num_tokens: int, num_prefill_tokens: int) -> None:
        if (count := self._entry_of_state(num_tokens) - table.first) > 0:
            self.pool.release(table.blocks[:count])
            del table.blocks[:count]
            table.first += count

    def frees_soon(self, table: BlockTable) -> bool:
        return table.blocks[0] != table.blocks[-1]

    def _saves_at(self, table: StateTable, position: int) -> bool:
        in_reply = table.reply_start is not None and position >= table.reply_start
        return position % self.hit_interval == 0 if in_reply else position in table.prompt_saves

    def _last_save_point(self, sequence: Sequence, position: int) -> int:
        """The last multiple of the interval, up to `position`, at which a chunk may end."""
        position -= position % self.hit_interval
        while (split := sequence.last_split_point(position)) != position:
            position = split - split % self.hit_interval
        return position

    def _end_of_seen(self, sequence: Sequence, start: int, most: int) -> int:
        """How far past `start` an earlier sequence had the same tokens, as with a shared system prompt."""
        step = self.hit_interval
        end = start - start % step
        while end + step <= most and self._hash_at(sequence, end + step) in self._seen:
            end += step
        return end

    def _note_seen(self, block_hash: bytes) -> None:
        self._seen[block_hash] = None
        self._seen.move_to_end(block_hash)
        if len(self._seen) > _MAX_SEEN_PREFIXES:
            self._seen.popitem(last=False)

    def _hash_at(self, sequence: Sequence, num_tokens: int) -> bytes:
        return sequence.block_hash(self._entry_of_state(num_tokens), self.block_size)

    def _entry_of_state(self, num_tokens: int) -> int:
        """The index of the entry that has the state after that many tokens."""
        return max(0, num_tokens - 1) // self.block_size
