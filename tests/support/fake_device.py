"""A worker's half of the step protocol, with a cache of real contents and tokens that can be worked out.

Each cache slot holds a digest of every token up to its own. A row reads its context through its block
table, so a wrong, stale or overwritten block shows up as an assertion or as a wrong token.
A block is named by its cache group and its id.
"""

import zlib
from dataclasses import dataclass
from itertools import accumulate, chain, repeat, zip_longest

from tercet.v1 import worker_pb2
from tests.support.fake_adapters import FakeSlots
from tests.support.fake_pooling import NO_STATE, FakePooler
from tests.support.fake_states import RECURRENT, FakeStates


def count_up(sequence):
    """The default script: each token is the one before it plus one, plus its adapter's number."""
    return sequence.token_ids[-1] + 1 + sequence.adapter


def fake_logprob(position):
    return -(position % 16 + 1) / 16


@dataclass
class FakeSequence:
    epoch: int
    token_ids: list
    num_prompt_tokens: int
    num_computed_tokens: int
    sampling: worker_pb2.SamplingParams
    tables: list  # For each cache group, with None for a block that was skipped.
    digests: list  # Of each computed token, and all before it.
    adapter_slot: int | None = None
    adapter: int = 0  # What that slot held when the sequence was added. Its digests start from this.
    end_token_ids: tuple = ()
    head_params: bytes = b""
    row_start: int = 0  # Of its row in the latest step, or else of its next.
    draft_state: int | None = None  # Its recurrent state, if drafts have left that outside its table.
    is_foreign: bool = False  # It began from blocks that a worker of another `block_fingerprint` computed.

    @property
    def prompt(self):
        return self.token_ids[: self.num_prompt_tokens]

    @property
    def output(self):
        return self.token_ids[self.num_prompt_tokens :]


def _extend_digest(digest, token_id):
    return zlib.crc32(token_id.to_bytes(4), digest)


def pool_sizes(pool):
    return [pool.num_blocks, *pool.later_num_blocks]


class FakeDevice:
    """`script(sequence)` gives the next token. Under a mask, the next allowed id is taken.

    For a pooling model it gives the numbers instead: see fake_pooling.py.
    """

    def __init__(self, info, script=count_up, drafter=None):
        self.info = info
        self.script = script
        self.drafter = drafter  # (sequence, most drafts) -> drafts
        self.sequences = {}
        self.slots = FakeSlots(info.lora_limits)
        self._block_size = info.cache_groups[0].block_size_tokens
        self._windows = [
            group.window_tokens
            for group in info.cache_groups
            if group.state_kind not in (RECURRENT, NO_STATE)
        ]
        self._pool_sizes = pool_sizes(info.block_pools[0])
        self._cache = {}  # Each block's slots.
        has_states = info.cache_groups[-1].state_kind == RECURRENT
        self._states = FakeStates(self._cache, self._block_size) if has_states else None
        self._pooler = FakePooler(info) if info.head_kind == "pool" else None
        self._last_step_id = 0

    def begin(self, plan):
        """Takes a plan, and gives each row's drafts."""
        assert plan.step_id == self._last_step_id + 1
        # Protobuf copies a slice several times as fast as it iterates.
        sequence_ids, max_drafts, limits = plan.sequence_ids[:], plan.max_drafts[:], self.info.draft_limits
        assert 0 < sum(plan.num_tokens[:]) + sum(max_drafts) <= self.info.max_num_batched_tokens
        assert sum(max_drafts) <= limits.max_drafts_per_step
        assert max(max_drafts, default=0) <= limits.max_drafts_per_row
        assert len(set(sequence_ids)) == len(sequence_ids)
        self._last_step_id = plan.step_id
        self._update_sequences(plan)
        for sequence in self.sequences.values():
            sequence.row_start = sequence.num_computed_tokens
        if self.slots.numbers:
            for sequence in map(self.sequences.get, sequence_ids):
                assert self.slots.numbers.get(sequence.adapter_slot, 0) == sequence.adapter, (
                    "it lost its slot"
                )
        if self._states:
            self._states.begin_step()
        # Prefixes are read before any row writes, since a kernel need not order one step's rows.
        for added in plan.added[:]:
            self._check_context(self.sequences[added.sequence_id])
        return [
            self.drafter(self.sequences[sequence_id], most) if most else []
            for sequence_id, most in zip_longest(sequence_ids, max_drafts)
        ]

    def finish(self, plan, drafts, masks=None):
        assert plan.awaits_masks == (masks is not None)
        result = worker_pb2.Result(
            step_id=plan.step_id,
            sequence_ids=plan.sequence_ids[:],
            num_drafted=map(len, drafts) if plan.max_drafts else [],
            compilations=self.info.compilations,
        )
        if plan.burst_tokens:
            return self._burst(plan, result)
        for sequence_id, num_tokens, own_drafts in zip(
            plan.sequence_ids[:], plan.num_tokens[:], drafts, strict=True
        ):
            sequence = self.sequences[sequence_id]
            result.epochs.append(sequence.epoch)
            if self._states:
                self._states.read(sequence)
            self._compute(sequence_id, sequence, num_tokens, result)
            first = len(sequence.token_ids)
            if self._pooler:
                self._pooler.end_row(sequence, self.script, result)
            elif sequence.num_computed_tokens == first:
                self._verify(sequence_id, sequence, own_drafts, self._masks_of(sequence_id, masks), result)
            sampled = range(first, len(sequence.token_ids))
            if self._states:
                self._states.write(sequence, sequence.row_start + num_tokens, len(own_drafts))
            result.num_sampled.append(len(sampled))
            result.token_ids.extend(sequence.token_ids[first:])
            if sampled and sequence.sampling.HasField("logprobs"):
                entry = self._logprobs(sequence_id, sequence, sampled, sequence.sampling.logprobs)
                if listed := sequence.sampling.logprob_token_ids[:]:
                    entry.top_token_ids[:] = listed * len(sampled)
                result.logprobs.append(entry)
        return result

    def check_all_contexts(self):
        """Right after a step, whose plan removed every sequence that had given up its blocks.

        What its rows read must have outlasted what they wrote.
        """
        for sequence in self.sequences.values():
            self._check_context(sequence)

    def read_blocks(self, blocks, sequence=None):
        """A recurrent block stands for the sequence's latest state, if there is a sequence."""
        return [
            (
                group,
                self._slots((group, block)).copy()
                if group < len(self._windows) or sequence is None
                else [self._states.of(sequence)],
            )
            for group, block in blocks
        ]

    def write_blocks(self, blocks, copies):
        for block, (group, slots) in zip(blocks, copies, strict=True):
            assert block[0] == group
            self._cache[block] = slots.copy()

    def _burst(self, plan, result):
        rows = {sequence_id: self.sequences[sequence_id] for sequence_id in plan.sequence_ids[:]}
        assert 1 < plan.burst_tokens <= self.info.burst_limits.max_tokens
        assert len(rows) <= self.info.burst_limits.max_rows
        assert len(rows) * plan.burst_tokens <= self.info.max_num_batched_tokens
        assert (plan.num_tokens[:], plan.awaits_masks, plan.max_drafts[:]) == ([1] * len(rows), False, [])
        assert not any(sequence.sampling.HasField("logprobs") for sequence in rows.values())
        count, has_ended = 0, False
        while count < plan.burst_tokens and not has_ended:
            count += 1
            for sequence_id, sequence in rows.items():
                if self._states:
                    self._states.read(sequence)
                self._compute(sequence_id, sequence, 1, result)
                if self._states:
                    self._states.write(sequence, sequence.num_computed_tokens, 0)
                assert sequence.num_computed_tokens == len(sequence.token_ids) < self.info.max_model_len
                self._sample(sequence, None)
                has_ended |= sequence.token_ids[-1] in sequence.end_token_ids
        for sequence in rows.values():
            result.epochs.append(sequence.epoch)
            result.num_sampled.append(count)
            result.token_ids.extend(sequence.token_ids[-count:])
        return result

    def _update_sequences(self, plan):
        for sequence_id in plan.removed_sequence_ids[:]:
            del self.sequences[sequence_id]
        for added in plan.added[:]:
            assert added.sequence_id not in self.sequences
            assert added.num_computed_tokens < len(added.token_ids) <= self.info.max_model_len
            slot = added.adapter_slot if added.HasField("adapter_slot") else None
            adapter = 0 if slot is None else self.slots.numbers[slot]
            computed = added.token_ids[: added.num_computed_tokens]
            self.sequences[added.sequence_id] = FakeSequence(
                added.epoch,
                added.token_ids[:],
                added.num_prompt_tokens,
                added.num_computed_tokens,
                added.sampling,
                [[None] * count for count in added.skipped_blocks[:]],
                list(accumulate(computed, _extend_digest, initial=adapter))[1:],
                slot,
                adapter,
                tuple(added.end_token_ids),
                added.head_params,
            )
        assert len(self.sequences) <= self.info.max_num_seqs
        for group, (new_blocks, size) in enumerate(zip(plan.new_blocks[:], self._pool_sizes, strict=True)):
            counts, block_ids = new_blocks.counts[:], new_blocks.block_ids[:]
            assert len(counts) == len(plan.sequence_ids)
            owners = chain.from_iterable(map(repeat, plan.sequence_ids[:], counts))
            for sequence_id, block in zip(owners, block_ids, strict=True):
                assert block < size
                self.sequences[sequence_id].tables[group].append((group, block))

    def _slots(self, block):
        return self._cache.setdefault(block, [None] * self._block_size)

    def _write(self, sequence, position, contents):
        index, at = divmod(position, self._block_size)
        for table in sequence.tables[: len(self._windows)]:
            self._slots(table[index])[at] = contents

    def _check_context(self, sequence):
        size, end = self._block_size, sequence.num_computed_tokens
        if self._states and end:
            assert self._states.of(sequence) == sequence.digests[-1], "a state was lost"
        for table, window, group in zip(sequence.tables, self._windows, self.info.cache_groups, strict=False):
            start = max(0, sequence.row_start - window + 1) if window else 0
            if group.state_kind == "chunked_attention":
                start = sequence.row_start - sequence.row_start % window
            slots = [slot for block in table[start // size : -(-end // size)] for slot in self._cache[block]]
            assert slots[start % size :][: end - start] == sequence.digests[start:], (
                "a block lost its contents"
            )

    def _compute(self, sequence_id, sequence, num_tokens, result):
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
        assert start < end <= len(sequence.token_ids)
        for position in range(start, end):
            before = sequence.digests[-1] if position else sequence.adapter
            sequence.digests.append(_extend_digest(before, sequence.token_ids[position]))
            self._write(sequence, position, sequence.digests[-1])
        sequence.num_computed_tokens = end
        scored = range(start + 1, min(end + 1, sequence.num_prompt_tokens))
        if scored and sequence.sampling.HasField("prompt_logprobs"):
            width = sequence.sampling.prompt_logprobs
            result.prompt_logprobs.append(self._logprobs(sequence_id, sequence, scored, width))

    def _masks_of(self, sequence_id, masks):
        """Each as an integer with a bit for each allowed token."""
        size = -(-self.info.vocab_size // 32) * 4
        return [
            int.from_bytes(masks.bitmasks[index * size : (index + 1) * size], "little")
            for index, listed in enumerate(masks.sequence_ids if masks else [])
            if listed == sequence_id
        ]

    def _verify(self, sequence_id, sequence, drafts, masks, result):
        start = len(sequence.token_ids)
        assert start + len(drafts) < self.info.max_model_len
        for position in range(start, start + len(drafts)):
            self._write(sequence, position, "a rejected draft")
        allowed = iter(masks)
        self._sample(sequence, next(allowed, None))
        for draft in drafts[: len(masks) - 1] if masks else drafts:
            if draft != sequence.token_ids[-1]:
                break
            self._compute(sequence_id, sequence, 1, result)
            self._sample(sequence, next(allowed, None))

    def _sample(self, sequence, allowed):
        token_id = self.script(sequence) % self.info.vocab_size
        if allowed is not None:
            assert allowed, "a mask allows nothing"
            candidates = allowed >> token_id << token_id or allowed
            token_id = (candidates & -candidates).bit_length() - 1
        sequence.token_ids.append(token_id)

    def _logprobs(self, sequence_id, sequence, positions, width):
        """Each token is the likeliest at its position, and the ids after it follow, one nat apart."""
        places = [(position, place) for position in positions for place in range(width)]
        return worker_pb2.Logprobs(
            sequence_id=sequence_id,
            first_position=positions[0],
            logprobs=[fake_logprob(position) for position in positions],
            ranks=[1] * len(positions),
            top_token_ids=[(sequence.token_ids[at] + place) % self.info.vocab_size for at, place in places],
            top_logprobs=[fake_logprob(at) - place for at, place in places],
        )
