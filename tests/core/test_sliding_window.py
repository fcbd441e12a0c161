"""Layers with a window. Blocks hold four tokens, and each token is the last plus one."""

import pytest

from tercet_scheduler.core.kv_transfers import Offer
from tercet_scheduler.core.step import ProtocolError
from tests.core.harness import BOTH, DECODE, PREFILL, Harness, output
from tests.support.fake_worker import draft_limits

WINDOW, CHUNK = 16, 8
WINDOW_BLOCKS, CHUNK_BLOCKS = 4, 2
ONE_STREAM = WINDOW_BLOCKS + CHUNK_BLOCKS + 1  # A chunk may begin inside a block.


def hybrid(window_blocks=64, **options):
    defaults = {"groups": {None: 256, WINDOW: window_blocks}, "max_num_batched_tokens": CHUNK}
    return Harness(**defaults | options)


def used(core, name="a"):
    return core.cell.workers[name].dp_ranks[0].kv_cache.num_used_blocks


def usage_until_the_end(core, sequence):
    """The blocks in use after each plan, with as many steps in flight as the worker allows."""
    usage = []
    while not sequence.finished:
        if core.plan():
            usage.append(used(core))
        else:
            core.answer()
    return usage


def assert_counts_up(*sequences):
    for sequence in sequences:
        first = sequence.token_ids[sequence.num_prompt_tokens - 1] + 1
        assert output(sequence) == list(range(first, first + sequence.max_len - sequence.num_prompt_tokens))


def half_right(sequence, most):
    return [sequence.token_ids[-1] + 1, 0][:most]


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("stages", [1, 3])
def test_at_eight_times_the_window_a_layer_holds_a_window_and_a_chunk(stages, prefix_caching):
    core = hybrid(pipeline_stages=stages, prefix_caching=prefix_caching)
    usage = usage_until_the_end(core, core.add(range(8 * WINDOW), 2 * WINDOW))
    assert max(windowed for _, windowed in usage) == ONE_STREAM
    assert {windowed for _, windowed in usage[8 * WINDOW // CHUNK :]} == {WINDOW_BLOCKS + 1}
    assert usage[-1][0] == 10 * WINDOW // 4


def test_a_window_waits_for_drafts_that_may_be_rejected():
    core = hybrid(drafter=half_right, draft_limits=draft_limits(per_row=2))
    sequence = core.add([1], 8 * WINDOW)
    assert max(windowed for _, windowed in usage_until_the_end(core, sequence)) == WINDOW_BLOCKS + 2
    assert 0 < core.cell.totals.accepted_draft_tokens < core.cell.totals.draft_tokens
    assert_counts_up(sequence)


@pytest.mark.parametrize("groups", [{None: 256, WINDOW: ONE_STREAM}, {WINDOW: ONE_STREAM}], ids=str)
def test_a_pool_of_a_window_and_a_chunk_serves_any_context(groups):
    core = hybrid(groups=groups)
    sequences = [core.add(range(first, first + 301), 300) for first in (0, 1000)]
    core.settle()
    assert_counts_up(*sequences)


def test_a_smaller_pool_limits_the_context():
    assert hybrid(ONE_STREAM - 1).worker.capacity.kv_cache_tokens == 4 * (ONE_STREAM - 1)


def test_what_one_stream_gives_back_serves_the_next():
    core = hybrid(4 * (WINDOW_BLOCKS + 1) + 2 * CHUNK_BLOCKS)
    sequences = [core.add(range(first, first + 8 * WINDOW), 100) for first in range(0, 4000, 1000)]
    while not output(sequences[-1]):
        core.plan() or core.answer()
    assert core.worker.num_running == 4
    core.settle()
    assert core.cell.totals.preemptions == 0
    assert_counts_up(*sequences)


def test_a_short_window_pool_preempts_the_worst_ranked():
    core = hybrid(ONE_STREAM)
    worst, best = core.add([1], 40, priority=1), core.add([100], 40)
    while core.cell.totals.preemptions == 0:
        core.plan() or core.answer()
    assert core.worker.waiting() == [worst]
    core.settle()
    assert_counts_up(worst, best)


@pytest.mark.parametrize(
    ("window_blocks", "shared", "cached"),
    [
        (64, 50, 48),  # Blocks that left the window are still in the index.
        (ONE_STREAM, 50, 0),  # They were reused, and the other layers' blocks are no help.
        (ONE_STREAM, 100, 100),
    ],
)
def test_a_prefix_hit_needs_its_window(window_blocks, shared, cached):
    core = hybrid(window_blocks)
    core.add(range(100), 2)
    core.settle()
    sequence = core.add([*range(shared), 7], 2)
    core.plan()
    assert used(core)[1] <= ONE_STREAM
    core.settle()
    assert sequence.num_cached_tokens == cached


def test_a_hit_falls_back_to_the_last_window_that_is_whole():
    core = hybrid(12)
    # The second uses blocks 1 to 4 again, so the third evicts block 0, and those from 7 on.
    for prompt in (range(41), [*range(20), 7], range(500, 524)):
        core.add(prompt, 1)
        core.settle()
    sequence = core.add(range(41), 1)
    core.settle()
    assert sequence.num_cached_tokens == 28


def test_a_hit_is_one_for_which_every_window_is_whole():
    core = hybrid(groups={WINDOW: ONE_STREAM + 20, 4: 6})
    core.add(range(100), 1)
    core.settle()
    sequence = core.add([*range(60), 7], 1)
    assert core.plan() == [(sequence.id, 0, CHUNK)]
    assert used(core) == [ONE_STREAM, 4]
    core.settle()


def test_choices_of_one_prompt_compute_it_once():
    core = hybrid(ONE_STREAM + 3)
    sequences = [core.add(range(101), 2) for _ in range(3)]
    core.settle()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0, 100, 100]


def pair():
    return hybrid(workers={"p": PREFILL, "d": DECODE})


def next_offer(core, name):
    for _ in range(100):
        for command in core.exchange(name):
            if isinstance(command, Offer):
                return list(map(len, command.blocks))
    return None


def blocks_moved(core, num_sequences=1):
    """For each group, how many the prefill worker offers while the target answers nothing."""
    offers = [command for _ in range(100) for command in core.exchange("p") if isinstance(command, Offer)]
    assert sum(not offer.sequence_stays for offer in offers) == num_sequences
    return [sum(len(offer.blocks[group]) for offer in offers) for group in range(2)]


def test_a_hand_over_leases_and_moves_only_the_window():
    core = pair()
    sequence = core.add(range(130), 9)
    assert blocks_moved(core) == used(core, "p") == used(core, "d") == [33, WINDOW_BLOCKS + 1]
    core.settle()
    assert core.cell.workers["d"].num_tokens_computed == 8
    assert_counts_up(sequence)


@pytest.mark.parametrize(("shared", "moved"), [(128, [1, 1]), (64, [17, WINDOW_BLOCKS + 1])])
def test_each_group_moves_only_what_the_target_lacks(shared, moved):
    core = pair()
    core.add(range(130), 2)
    core.settle()
    core.add([*range(shared), *range(1000, 1130 - shared)], 2)
    assert blocks_moved(core) == moved
    core.settle()


def test_hand_overs_do_not_queue_behind_a_prefix_that_has_arrived_without_its_window():
    core = pair()
    core.add(range(130), 2)
    core.settle()
    for first in (1000, 2000):
        core.add([*range(64), *range(first, first + 40)], 2)
    assert blocks_moved(core, 2) == [2 * 10, 2 * WINDOW_BLOCKS]
    core.settle()


def test_a_failed_hand_over_is_recomputed_from_the_start():
    core = pair()
    core.workers["p"].transfers.address = ""
    sequence = core.add(range(130), 9)
    core.settle()
    assert core.cell.workers["d"].num_tokens_computed == 138
    assert_counts_up(sequence)


def test_a_draining_worker_moves_a_prompt_halfway_with_its_window():
    core = hybrid()
    sequence = core.add(range(130), 9)
    for _ in range(4):
        core.exchange("a")
    core.join("b", BOTH)
    core.cell.drain_worker("a")
    assert next_offer(core, "a") == [16, WINDOW_BLOCKS]
    core.settle()
    assert core.cell.workers["b"].num_tokens_computed == 138 - 64
    assert_counts_up(sequence)


def test_a_target_too_small_for_the_drafts_in_flight_takes_a_stream_once_they_are_answered():
    core = hybrid(
        drafter=lambda sequence, most: [0] * most,
        draft_limits=draft_limits(8, 16, 1000),
        max_num_batched_tokens=64,
    )
    sequence = core.add(range(40), 40)
    core.plan(), core.plan(), core.answer(), core.plan()
    core.join("b", BOTH, groups={None: 256, WINDOW: WINDOW_BLOCKS + 1}, max_num_batched_tokens=1)
    core.cell.drain_worker("a")
    assert (core.send("a"), core.send("b"), used(core, "b")) == (None, None, [0, 0])
    core.cell.take_dirty()
    core.answer(), core.answer()
    core.settle()
    assert core.cell.totals.handovers == 1
    assert_counts_up(sequence)


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        ({"block_pools": [{"num_blocks": 9}]}, "a size for each cache group"),
        ({"cache_groups": [{"block_size_tokens": 4}, {"block_size_tokens": 8}]}, "one block size"),
        ({"window_blocks": 0}, "can run nothing"),
    ],
)
def test_a_worker_whose_groups_do_not_add_up_is_refused(info, cause):
    with pytest.raises(ProtocolError, match=cause):
        hybrid(**info)
