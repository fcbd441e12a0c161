"""Layers that attend within chunks. Blocks hold four tokens, and each token is the last plus one."""

import pytest

from tests.core.harness import DECODE, PREFILL, Harness
from tests.core.test_sliding_window import assert_counts_up, blocks_moved, half_right, usage_until_the_end
from tests.support.fake_worker import Chunks, draft_limits


def chunked(**options):
    return Harness(groups={None: 256, Chunks(16): 64}, max_num_batched_tokens=8, **options)


def test_a_chunks_blocks_are_given_back_once_the_next_begins():
    core = chunked()
    sequence = core.add([1], 48)
    assert [held for _, held in usage_until_the_end(core, sequence)] == sorted([1, 2, 3, 4] * 4) * 3
    assert_counts_up(sequence)


def test_a_chunk_waits_for_drafts_that_may_be_rejected():
    core = chunked(drafter=half_right, draft_limits=draft_limits(per_row=2))
    sequence = core.add([1], 100)
    core.settle()
    assert 0 < core.cell.totals.accepted_draft_tokens < core.cell.totals.draft_tokens
    assert_counts_up(sequence)


@pytest.mark.parametrize("shared", [32, 40])
def test_a_prefix_hit_may_end_with_a_chunk_or_inside_one(shared):
    core = chunked()
    core.add(range(46), 2)
    core.settle()
    sequence = core.add([*range(shared), 1000, 1001], 20)
    core.settle()
    assert core.cell.totals.cached_tokens == shared
    assert_counts_up(sequence)


@pytest.mark.parametrize(("length", "moved"), [(134, [34, 2]), (128, [32, 0])])
def test_a_hand_over_moves_only_the_last_chunk(length, moved):
    core = chunked(workers={"p": PREFILL, "d": DECODE})
    sequence = core.add(range(length), 9)
    assert blocks_moved(core) == moved
    core.settle()
    assert core.cell.workers["d"].num_tokens_computed == 8
    assert_counts_up(sequence)
