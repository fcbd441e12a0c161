"""Hand-overs of long prompts, which move during their prefill. Blocks hold four tokens, and chunks eight."""

import pytest

from tercet_scheduler.core.kv_transfers import Offer
from tests.core.harness import BOTH, DECODE, PREFILL, Harness, output
from tests.core.test_handovers import computed, pair, used

SIZES = {"max_num_batched_tokens": 8, "num_blocks": 256, "staging_blocks": 16}
LENGTH = 10 * 16 * 4  # Ten times the staging area.


def finish_pulls(core, name="d"):
    """Runs the target until it has pulled all that is on offer. Gives the number of blocks."""
    core.exchange(name)
    pulls = list(core.workers[name].transfers.pulls.values())
    for pull in pulls:
        core.workers[name].end_pull(pull.transfer_id), core.receive(name)
    return sum(len(pull.block_ids) for pull in pulls)


def midway(length=LENGTH, **options):
    """A pair in the middle of a prefill, with blocks that have arrived and others that are being pulled."""
    core = pair(**SIZES | options)
    sequence = core.add(range(length), 5)
    core.exchange("p"), finish_pulls(core), core.exchange("p"), core.exchange("d")
    assert core.workers["d"].transfers.pulls
    return core, sequence


def assert_ends_right(core, sequence, expected):
    core.settle()
    length = sequence.num_prompt_tokens
    assert output(sequence) == list(range(length, length + 5))
    assert computed(core) == expected


@pytest.mark.parametrize("groups", [None, {None: 256, 40: 64}], ids=["full", "window"])
def test_only_the_last_chunk_is_left_to_move_after_the_prefill(groups):
    core = pair(**SIZES, groups=groups)
    sequence, moved = core.add(range(LENGTH), 5), 0
    source = core.workers["p"]
    while not output(sequence):
        while core.send("p"):
            pass
        moved += finish_pulls(core)
        source.work()
        while source.outbox:
            core.receive("p")
    left = 0
    while not core.cell.totals.handovers:
        left += finish_pulls(core)
        core.exchange("p")
    num_groups = len(groups or [None])
    assert moved + left == LENGTH // 4 + 10 * (num_groups - 1)
    assert left == 2 * num_groups
    assert_ends_right(core, sequence, {"p": LENGTH, "d": 4})


def test_a_prompt_that_found_no_room_during_its_prefill_moves_afterwards():
    core = pair(**SIZES, max_num_seqs=1)
    core.add(range(1000, 1004), 3)
    core.exchange("p")
    sequence = core.add(range(LENGTH), 5)
    finish_pulls(core), core.plan("d")  # The first now decodes there, and stays until it is answered.
    while not output(sequence):
        assert Offer not in map(type, core.exchange("p"))
    assert_ends_right(core, sequence, {"p": 4 + LENGTH, "d": 2 + 4})


def test_it_counts_as_running_once_and_as_a_stream_of_its_target():
    core, _ = midway()
    (target,) = core.cell.workers["d"].dp_ranks
    assert (core.cell.workers["p"].num_running, target.num_running, target.num_streams) == (1, 0, 1)


def test_a_prompt_with_nothing_to_decode_does_not_move():
    core = pair(**SIZES)
    core.add(range(40), 1)
    assert Offer not in map(type, core.exchange("p"))


def test_cancelling_frees_both_ends_once_the_pulls_have_ended():
    core, sequence = midway()
    core.cell.cancel(sequence)
    assert used(core) == {"p": 0, "d": LENGTH // 4 + 1}
    finish_pulls(core)
    assert used(core) == {"p": 0, "d": 0}
    core.settle()
    assert core.cell.workers["d"].dp_ranks[0].kv_cache.num_cached_tokens(sequence) == 0


@pytest.mark.parametrize("fault", ["error", "expiry"])
def test_after_a_failed_transfer_it_is_handed_over_afresh(fault):
    core, sequence = midway()
    transfer_id, *_ = core.workers["d"].transfers.pulls
    if fault == "error":
        core.workers["d"].end_pull(transfer_id, "broken"), core.receive("d")
    else:
        core.cell.expire_lease(transfer_id)
    assert_ends_right(core, sequence, {"p": LENGTH, "d": 4})
    assert (core.cell.totals.failed_transfers, core.cell.totals.handovers) == (1, 1)


def test_a_failure_after_the_prefill_is_recomputed_in_blocks_that_no_pull_can_reach():
    core = pair(**SIZES | {"max_num_batched_tokens": 64})
    sequence = core.add(range(64), 5)
    core.exchange("p"), core.exchange("d")
    failing, late, *_ = core.workers["d"].transfers.pulls.values()
    core.workers["d"].end_pull(failing.transfer_id, "broken"), core.receive("d")
    (row,) = core.send("d").rows
    assert (row.start, row.num_tokens) == (0, 64)
    assert not set(row.new_blocks[0]) & set(late.block_ids)
    assert_ends_right(core, sequence, {"p": 64, "d": 68})
    assert core.cell.totals.failed_transfers == 1


def test_the_prefill_outlives_its_target():
    core, sequence = midway()
    core.join("spare", DECODE)
    assert core.kill("d") == []
    assert_ends_right(core, sequence, {"p": LENGTH, "spare": 4})
    assert (sequence.crashes.total, core.cell.totals.migrations) == (0, 0)


def test_the_target_recomputes_if_the_source_dies():
    core, sequence = midway()
    assert core.kill("p") == []
    assert_ends_right(core, sequence, {"d": LENGTH + 4})


def test_a_draining_target_does_not_wait_for_the_prefill():
    core, sequence = midway()
    core.cell.drain_worker("d")
    finish_pulls(core)
    assert core.cell.workers["d"].is_empty
    assert_ends_right(core, sequence, {"p": LENGTH + 4, "d": 0})


def test_a_draining_source_hands_over_what_it_has_computed():
    core, sequence = midway(200)
    core.cell.drain_worker("p")
    assert_ends_right(core, sequence, {"p": 32, "d": 200 - 32 + 4})


def test_a_target_that_is_short_of_blocks_takes_them_back_before_it_preempts():
    core = pair(**SIZES | {"num_blocks": 14, "min_handover_tokens": 5})
    stream = core.add(range(1000, 1004), 20)
    core.exchange("d")
    sequence = core.add(range(44), 5)
    core.exchange("p"), finish_pulls(core)
    assert used(core)["d"] == 14
    for _ in range(20):
        core.exchange("d")
    assert (stream.finished, output(sequence), core.cell.totals.preemptions) == (True, [], 0)
    assert_ends_right(core, sequence, {"p": 44, "d": 23 + 4})


def test_a_short_prompt_does_not_wait_for_a_long_one_with_the_same_prefix():
    core, long = midway()
    short = core.add([*range(8), 1000], 2)
    for _ in range(6):
        core.exchange("p"), finish_pulls(core)
    assert (short.finished, output(long)) == (True, [])
    core.settle()


def test_a_frozen_target_leaves_staging_for_the_others():
    core, _ = midway()
    for _ in range(10):
        core.exchange("p")
    core.join("other", DECODE)
    short = core.add(range(1000, 1002), 3)
    for _ in range(6):
        core.exchange("p"), finish_pulls(core, "other")
    assert short.finished
    core.settle()


@pytest.mark.parametrize("without", ["a", "b"])
def test_with_no_staging_at_either_end_a_draining_workers_stream_is_recomputed(without):
    core = Harness(workers={})
    core.join("a", BOTH, staging_blocks=0 if without == "a" else 16)
    sequence = core.add(range(10), 5)
    core.exchange("a")
    core.join("b", BOTH, staging_blocks=0 if without == "b" else 16)
    core.cell.drain_worker("a")
    assert_ends_right(core, sequence, {"a": 11, "b": 14})
    assert (core.cell.totals.migrations, core.cell.totals.failed_transfers) == (1, 0)


def test_a_prefill_worker_keeps_a_sequence_whose_blocks_no_other_can_take():
    core = Harness(workers={"p": PREFILL})
    core.join("b", BOTH, staging_blocks=0)
    assert_ends_right(core, core.add(range(10), 5), {"p": 14, "b": 0})
