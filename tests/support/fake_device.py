"""A worker's half of the step protocol, with a cache of real contents and tokens that can be worked out.

Each cache slot holds a digest of every token up to its own. A row reads its context through its block
table, so a wrong, stale or overwritten block shows up as an assertion or as a wrong token.
"""

import zlib
from dataclasses import dataclass, field

from tercet.v1 import worker_pb2


def count_up(sequence):
    """The default script: each token is the one before it plus one."""
    return sequence.token_ids[-1] + 1


def fake_logprob(position):
    return -(position % 16 + 1) / 16


@dataclass
class FakeSequence:
    epoch: int
    token_ids: list
    num_prompt_tokens: int
    num_computed_tokens: int
    sampling: worker_pb2.SamplingParams
    blocks: list = field(default_factory=list)
    digest: int = 0  # Of the computed tokens.

    @property
    def prompt(self):
        return self.token_ids[: self.num_prompt_tokens]

    @property
    def output(self):
        return self.token_ids[self.num_prompt_tokens :]


def _extend_digest(digest, token_id):
    return zlib.crc32(token_id.to_bytes(4), digest)


class FakeDevice:
    """`script(sequence)` gives the next token. Under a mask, the next allowed id is taken."""

    def __init__(self, info, script=count_up):
        self.info = info
        self.script = script
        self.sequences = {}
        self.num_computed_tokens = 0
        self._block_size = info.cache_groups[0].block_size_tokens
        self._cache = {}
        self._last_step_id = 0

    def run(self, plan, masks=None):
        assert plan.step_id == self._last_step_id + 1
        assert 0 < sum(plan.num_tokens) <= self.info.max_num_batched_tokens
        assert len(set(plan.sequence_ids)) == len(plan.sequence_ids)
        assert plan.awaits_masks == (masks is not None)
        self._last_step_id = plan.step_id
        self._update_sequences(plan)
        rows = [self.sequences[sequence_id] for sequence_id in plan.sequence_ids]
        # Prefixes are read before any row writes, since a kernel need not order one step's rows.
        for added in plan.added:
            self._check_context(self.sequences[added.sequence_id])
        result = worker_pb2.Result(
            step_id=plan.step_id,
            sequence_ids=plan.sequence_ids,
            epochs=[sequence.epoch for sequence in rows],
            compilations=self.info.compilations,
        )
        for sequence_id, sequence, num_tokens in zip(plan.sequence_ids, rows, plan.num_tokens, strict=True):
            self._compute(sequence_id, sequence, num_tokens, result)
            samples = sequence.num_computed_tokens == len(sequence.token_ids)
            result.num_sampled.append(int(samples))
            if samples:
                self._sample(sequence_id, sequence, masks, result)
        return result

    def check_all_contexts(self):
        for sequence in self.sequences.values():
            self._check_context(sequence)

    def _update_sequences(self, plan):
        for sequence_id in plan.removed_sequence_ids:
            del self.sequences[sequence_id]
        for added in plan.added:
            assert added.sequence_id not in self.sequences
            assert added.num_computed_tokens < len(added.token_ids) <= self.info.max_model_len
            self.sequences[added.sequence_id] = FakeSequence(
                added.epoch,
                list(added.token_ids),
                added.num_prompt_tokens,
                added.num_computed_tokens,
                added.sampling,
            )
        assert len(self.sequences) <= self.info.max_num_seqs
        (new_blocks,) = plan.new_blocks
        assert all(block < self.info.block_pools[0].num_blocks for block in new_blocks.block_ids)
        block_ids = iter(new_blocks.block_ids)
        for sequence_id, count in zip(plan.sequence_ids, new_blocks.counts, strict=True):
            self.sequences[sequence_id].blocks += [next(block_ids) for _ in range(count)]

    def _slot(self, sequence, position):
        return sequence.blocks[position // self._block_size], position % self._block_size

    def _check_context(self, sequence):
        digest = 0
        for position in range(sequence.num_computed_tokens):
            digest = _extend_digest(digest, sequence.token_ids[position])
            assert self._cache.get(self._slot(sequence, position)) == digest, "a block lost its contents"
        sequence.digest = digest

    def _compute(self, sequence_id, sequence, num_tokens, result):
        start, end = sequence.num_computed_tokens, sequence.num_computed_tokens + num_tokens
        assert start < end <= len(sequence.token_ids)
        for position in range(start, end):
            sequence.digest = _extend_digest(sequence.digest, sequence.token_ids[position])
            self._cache[self._slot(sequence, position)] = sequence.digest
        sequence.num_computed_tokens = end
        self.num_computed_tokens += num_tokens
        scored = range(start + 1, min(end + 1, sequence.num_prompt_tokens))
        if scored and sequence.sampling.HasField("prompt_logprobs"):
            width = sequence.sampling.prompt_logprobs
            result.prompt_logprobs.append(self._logprobs(sequence_id, sequence, scored, width))

    def _sample(self, sequence_id, sequence, masks, result):
        vocab_size = self.info.vocab_size
        token_id = self.script(sequence) % vocab_size
        if masks is not None and sequence_id in masks.sequence_ids:
            row_bytes = -(-vocab_size // 32) * 4
            start = list(masks.sequence_ids).index(sequence_id) * row_bytes
            allowed = int.from_bytes(masks.bitmasks[start : start + row_bytes], "little")
            assert allowed, "a mask allows nothing"
            candidates = allowed >> token_id << token_id or allowed
            token_id = (candidates & -candidates).bit_length() - 1
        position = len(sequence.token_ids)
        sequence.token_ids.append(token_id)
        result.token_ids.append(token_id)
        if sequence.sampling.HasField("logprobs"):
            scored = range(position, position + 1)
            result.logprobs.append(self._logprobs(sequence_id, sequence, scored, sequence.sampling.logprobs))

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
