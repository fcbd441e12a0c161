"""Random schedules of arrivals, cancellations, preemptions and deaths, with two steps in flight."""

import random
import zlib
from collections import Counter

import pytest

from tests.core.harness import Harness, output
from tests.support.fake_worker import draft_limits

VOCAB_SIZE = 5  # Small, so that prefixes collide and stop tokens come up.


def next_token(token_ids):
    return zlib.crc32(bytes(token_ids)) % VOCAB_SIZE


def undisturbed_output(prompt, max_tokens, stop_token_ids):
    token_ids = list(prompt)
    for _ in range(max_tokens):
        token_ids.append(next_token(token_ids))
        if token_ids[-1] in stop_token_ids:
            break
    return token_ids[len(prompt) :]


def fallible_drafter(rng):
    accuracy = rng.choice([0.3, 0.7, 1])

    def draft(sequence, most):
        token_ids = list(sequence.token_ids)
        for _ in range(rng.randint(0, most)):
            token_ids.append(next_token(token_ids) if rng.random() < accuracy else rng.randrange(VOCAB_SIZE))
        return token_ids[len(sequence.token_ids) :]

    return draft


def check_blocks(core, worker):
    """Of the rows in flight, one placement writes a block, and others name it only in later steps."""
    size = core.info.cache_groups[0].block_size_tokens
    writes = {}  # Block: its writer, and the last step in flight that writes it.
    for plan, _ in core.in_flight[worker]:
        for row in plan.rows:
            end = row.start + row.num_tokens + row.max_drafts
            for block in row.placement.blocks[row.start // size : -(-end // size)]:
                assert writes.get(block, (row.placement,))[0] is row.placement, "a block has two writers"
                writes[block] = row.placement, plan.step_id
    named = set()
    for plan, _ in core.in_flight[worker]:
        for row in plan.rows:
            named.update(row.placement.blocks)
            for block in row.placement.blocks:
                writer, step_id = writes.get(block, (row.placement, None))
                assert writer is row.placement or step_id < plan.step_id, "a block was reused too early"
    assert core.cell.replicas[worker].num_blocks_used >= len(named)


def run_schedule(seed, speculating):
    rng = random.Random(seed)
    block_size, num_blocks = rng.choice([1, 2, 4]), rng.randint(6, 20)
    core = Harness(
        script=lambda sequence: next_token(sequence.token_ids),
        drafter=fallible_drafter(rng) if speculating else None,
        draft_limits=draft_limits(per_step=6),
        prefix_caching=rng.random() < 0.85,
        block_size=block_size,
        num_blocks=num_blocks,
        max_num_seqs=rng.randint(1, 8),
        max_num_batched_tokens=rng.choice([1, 3, 8, 64]),
    )
    pool_tokens = block_size * num_blocks
    stems = [rng.choices(range(VOCAB_SIZE), k=pool_tokens) for _ in range(3)]
    expected, cancelled = {}, set()

    def arrive():
        prompt = [*rng.choice(stems)[: rng.randint(0, pool_tokens // 2)], rng.randrange(VOCAB_SIZE)]
        max_tokens = rng.randint(1, pool_tokens - len(prompt))
        stop_token_ids = frozenset({0} if rng.random() < 0.3 else ())
        sequence = core.add(
            prompt,
            max_tokens,
            stop_token_ids=stop_token_ids,
            priority=rng.choice([0, 0, 0, -1, 1]),
            cache_salt=rng.choice(["", "", "salt"]),
            scores_prompt=rng.random() < 0.1,
        )
        expected[sequence.id] = undisturbed_output(prompt, max_tokens, stop_token_ids)

    for event in range(600):
        worker, draw = rng.choice(list(core.devices)), rng.random()
        if draw < 0.05:
            arrive()
        elif draw < 0.07 and core.sequences:
            sequence = rng.choice(core.sequences[-10:])
            if core.cell.cancel(sequence):
                cancelled.add(sequence.id)
        elif draw < 0.073:
            core.join(f"worker {event}")
            if rng.random() < 0.7:
                cancelled.update(sequence.id for sequence in core.kill(worker))
        elif draw < 0.6:
            core.plan(worker)
            check_blocks(core, worker)
        elif core.in_flight[worker]:
            core.answer(worker)
    core.settle()

    assert core.finished == expected.keys() - cancelled
    for sequence in core.sequences:
        tokens = output(sequence)
        assert tokens == expected[sequence.id][: len(tokens) if sequence.id in cancelled else None]
    totals = core.cell.totals
    return Counter(
        arrivals=len(expected),
        cancellations=len(cancelled),
        preemptions=totals.preemptions,
        cached_tokens=totals.cached_tokens,
        migrations=totals.migrations,
        accepted_drafts=totals.accepted_draft_tokens,
        rejected_drafts=totals.draft_tokens - totals.accepted_draft_tokens,
    )


@pytest.mark.parametrize("speculating", [False, True])
def test_every_sequence_ends_with_its_own_tokens_and_every_block_returns(speculating):
    seen = sum((run_schedule(seed, speculating) for seed in range(500)), Counter())
    events = ["arrivals", "cancellations", "preemptions", "cached_tokens", "migrations"]
    for event in events + ["accepted_drafts", "rejected_drafts"] * speculating:
        assert seen[event] > 1000, f"the schedules hardly exercise {event}: {seen}"
