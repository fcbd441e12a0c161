"""Saving blocks to a worker's tiers, and restoring them from there or from another worker."""

import pytest

from tercet.v1 import worker_pb2
from tercet_scheduler.core.kv_transfers import Offer, Pull
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.core.tiers.saves import Save
from tercet_scheduler.engine import step_messages
from tests.core.harness import BOTH, DECODE, PREFILL, Harness, output
from tests.core.test_nonfinite_logits import fail
from tests.support.fake_states import RECURRENT
from tests.support.fake_tiers import BLOCK_BYTES, DISK, HOST, tiered
from tests.support.fake_worker import Chunks, worker_info

PROMPT = list(range(100, 133))  # Eight blocks and a token.
AS_SLOW_AS_COMPUTING = 4 / BLOCK_BYTES  # In seconds for a byte, where a token takes one.


def cell(host=100, disk=0, **info):
    core = Harness(**{"num_blocks": 24, "block_fingerprint": "one"} | tiered(host, disk) | info)
    core.token_seconds = 1
    return core


def run(core, prompt=PROMPT, max_tokens=1, **options):
    sequence = core.add(prompt, max_tokens, **options)
    core.settle()
    assert output(sequence) == list(range(prompt[-1] + 1, prompt[-1] + 1 + max_tokens))
    return sequence


def restart(core, name="a", *, keeps_host=True):
    tiers = core.workers[name].transfers.tiers
    core.kill(name)
    if not keeps_host:
        tiers.restart()
    core.join(name, kept=tiers)
    core.settle()
    return tiers


def evict(core):
    """Fills the device with another prompt."""
    run(core, [1000 + len(core.sequences)] * 95)


def unpublish(core, block_hash):
    """Takes one block off the device."""
    core.worker.dp_ranks[0].kv_cache._managers[0].pool.unpublish(block_hash)


def run_on(core, name, prompt=PROMPT, max_tokens=1):
    """Gives a sequence that is queued on a worker, wherever routing would have put it."""
    others = [each for each in core.cell.workers.values() if each.name != name]
    for each in others:
        each.is_draining = True
    sequence = core.add(prompt, max_tokens)
    for each in others:
        each.is_draining = False
    return sequence


def pair(**info):
    """Worker "a" has the prompt, and "b" does not."""
    core = cell(workers={"a": BOTH, "b": BOTH}, **{"host": 0} | info)
    run(core)
    return core


@pytest.mark.parametrize(
    ("groups", "num_moved"),
    [
        ({None: 24}, 8),
        ({None: 24, 8: 24}, 8 + 2),
        ({8: 24}, 2),
        ({None: 24, Chunks(12): 24}, 8 + 2),
        ({None: 24, RECURRENT: 4}, 8 + 1),
        ({RECURRENT: 4}, 1),
    ],
)
@pytest.mark.parametrize("source", ["host", "disk"])
def test_a_restore_brings_only_the_blocks_that_the_next_token_reads(groups, num_moved, source):
    core = cell(disk=100, groups=groups, save_interval=8)
    run(core)
    restart(core, keeps_host=source == "host")
    assert run(core, max_tokens=3).num_cached_tokens == 32
    assert core.worker.num_tokens_computed == 3
    totals = core.cell.tier_totals
    assert (totals.restored_tokens, totals.restored_bytes) == (
        {source: 32},
        {source: num_moved * BLOCK_BYTES},
    )


def test_a_reply_saves_only_its_last_recurrent_state():
    core = cell(groups={RECURRENT: 30}, save_interval=8)
    first = run(core, [1, 2, 3], 200)
    assert core.cell.tier_totals.saved_bytes <= 3 * BLOCK_BYTES
    restart(core)
    assert run(core, first.token_ids.tolist()).num_cached_tokens == 200


def test_a_preempted_sequence_comes_back_from_the_tier():
    core = cell()
    first, second = core.add([1] * 20, 70), core.add([500] * 20, 70)
    core.settle()
    assert (output(first), output(second)) == (list(range(2, 72)), list(range(501, 571)))
    assert core.cell.totals.preemptions == core.cell.tier_totals.restores["host"] == 1
    assert core.worker.num_tokens_computed <= 2 * 89 + 8
    assert (second.num_cached_tokens, core.cell.tier_totals.restored_tokens.total()) == (0, 0)


def test_a_tier_loses_the_end_of_a_prefix_first():
    core = cell(host=12)
    run(core), run(core, [7] * 25)
    restart(core)
    assert run(core).num_cached_tokens == 24


def test_a_prefix_that_only_the_device_has_kept_is_saved_again():
    core = cell(host=8)
    run(core), run(core, [7] * 33), run(core)
    restart(core)
    assert run(core).num_cached_tokens == 32


def test_others_run_while_it_waits_and_those_with_its_prefix_bring_nothing_twice():
    core = cell()
    run(core), evict(core)
    choices, other = [core.add(PROMPT, 2) for _ in range(3)], core.add([5, 6], 3)
    for _ in range(4):
        core.exchange("a")
    assert (output(other), list(map(output, choices))) == ([7, 8, 9], [[]] * 3)
    core.settle()
    assert [each.num_cached_tokens for each in choices] == [32] * 3
    assert core.cell.tier_totals.restored_bytes == {"host": 8 * BLOCK_BYTES}


def test_a_restore_begins_while_a_long_prompt_has_the_whole_budget():
    core = cell(num_blocks=64, max_num_batched_tokens=8)
    run(core), restart(core)
    core.add([7] * 100, 1), core.add(PROMPT, 1)
    assert any(isinstance(command, Pull) for command in core.exchange("a"))


def test_a_running_sequence_takes_the_blocks_of_a_later_one_that_is_waiting():
    core = cell()
    run(core), evict(core)
    first, second = core.add([1, 2], 90), core.add(PROMPT, 1)
    for _ in range(100):
        core.exchange("a")
    assert (first.finished, second.finished) == (True, False)
    core.settle()
    assert second.num_cached_tokens == 32


def test_a_missing_block_leaves_the_prefix_before_it():
    core = cell()
    block_hash = run(core).block_hash(5, 4)
    evict(core)
    del core.workers["a"].transfers.tiers.blocks[HOST, 0][0, block_hash]
    assert run(core).num_cached_tokens == 20
    assert core.cell.tier_totals.failed_restores == {"host": 1}


def test_one_timeout_fails_every_restore_from_that_tier_and_it_is_left_alone():
    core = cell(host=0, disk=100, max_num_batched_tokens=16)
    prompts = [PROMPT, [7] * 33]
    for prompt in prompts:
        run(core, prompt)
    evict(core)
    sequences = [core.add(prompt, 1) for prompt in prompts]
    core.exchange("a")
    first, _ = core.workers["a"].transfers.pulls.values()
    core.workers["a"].end_pull(first.transfer_id, "it took too long")
    for _ in range(8):
        core.exchange("a")
    assert [(each.finished, each.num_cached_tokens) for each in sequences] == [(True, 0)] * 2
    assert core.cell.tier_totals.failed_restores == {"disk": 2}


def test_a_tier_that_is_slower_than_computing_is_tried_only_now_and_then_until_it_recovers():
    core = cell(host=0, disk=10_000)
    speeds = core.workers["a"].transfers.tiers.byte_seconds
    speeds[DISK] = 2 * AS_SLOW_AS_COMPUTING
    run(core)

    def hits():
        return [evict(core) or run(core).num_cached_tokens > 0 for _ in range(9)]

    assert hits() == [True, False, False] * 3
    speeds[DISK] /= 4
    assert all(hits())
    assert core.cell.tier_totals.declined_restores == 6


def test_host_memory_is_used_without_the_slow_disk_behind_it():
    core = cell(disk=100)
    first = run(core)
    for index in range(4, 8):
        del core.workers["a"].transfers.tiers.blocks[HOST, 0][0, first.block_hash(index, 4)]
    restart(core).byte_seconds[DISK] = 1.5 * AS_SLOW_AS_COMPUTING
    assert run(core, [*PROMPT, 7]).num_cached_tokens == 32  # Which measures both, and computing.
    for index in range(8):
        unpublish(core, first.block_hash(index, 4))
    assert run(core).num_cached_tokens == 16


def test_the_blocks_of_a_row_that_was_not_finite_are_neither_saved_nor_pulled():
    core = cell(workers={"a": BOTH, "b": BOTH}, staging_blocks=16)
    core.exchange("a"), core.exchange("b")
    core.add(PROMPT, 9)
    assert not any(isinstance(each, Save) for each in list(iter(lambda: core.send("a"), None)))
    other = run_on(core, "b")
    assert core.plan("b") == [(other.id, 0, 33)]
    fail(core)
    core.settle()
    assert not core.workers["a"].transfers.tiers.blocks[HOST, 0]


def test_a_draining_worker_is_kept_until_its_blocks_are_saved():
    core = cell()
    core.add(PROMPT, 1)
    core.exchange("a")
    core.cell.drain_worker("a")
    core.exchange("a")
    assert core.worker.is_empty and not core.cell.has_drained("a")
    core.settle()
    assert core.cell.has_drained("a")


def test_ranks_that_share_tiers_restore_each_others_blocks():
    for shares_tiers, num_cached in ((True, 32), (False, 0)):
        core = cell(data_ranks=2, shares_tiers=shares_tiers, max_num_seqs=1)
        run(core)
        core.add([*PROMPT, 7], 40)
        core.exchange("a")
        assert run(core).num_cached_tokens == num_cached


def test_routing_prefers_a_device_to_a_tier_and_a_tier_to_nothing():
    core = cell(workers={"a": BOTH, "b": BOTH, "c": BOTH}, block_fingerprint="")
    run_on(core, "b"), core.settle(), restart(core, "b")
    run_on(core, "c"), core.settle()
    run(core)
    assert not core.cell.tier_totals.restores
    core.kill("c")
    assert run(core).num_cached_tokens == 32


def test_a_prefix_in_a_decode_workers_tier_needs_no_prefill_worker():
    core = cell(workers={"p": PREFILL, "d": DECODE}, min_handover_tokens=4)
    run(core, max_tokens=2), restart(core, "d")
    assert run(core, max_tokens=2).num_cached_tokens == 32
    assert core.cell.totals.handovers == 1


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_worker_pulls_a_prefix_from_any_tier_of_another(tier):
    core = pair(host=100, disk=100)
    if tier != "device":
        restart(core, keeps_host=tier == "host")
    sequence = run_on(core, "b")
    core.settle()
    assert (output(sequence), core.cell.workers["b"].num_tokens_computed) == ([133], 1)
    assert core.cell.tier_totals.restored_tokens == {"p2p": 32}


def test_a_measured_link_lets_routing_leave_a_busy_holder_unless_it_is_slow():
    for byte_seconds, expected in ((0.01, "b"), (2, "a")):
        core = pair(num_blocks=512)
        core.workers["b"].transfers.byte_seconds = byte_seconds * AS_SLOW_AS_COMPUTING
        long_prompt = list(range(1000, 1401))
        run_on(core, "b", [*PROMPT, 7]), core.settle()
        run_on(core, "a", long_prompt), core.settle()
        run_on(core, "a", [7], 50)
        sequence = core.add(long_prompt, 1)
        assert sequence in core.cell.workers[expected].waiting()


@pytest.mark.parametrize(
    ("host", "num_in_flight", "expected"), [(0, 8, "device"), (0, 60, "nothing"), (100, 60, "tier")]
)
def test_a_pull_waits_for_the_sources_prefill_only_if_that_is_quicker_than_computing(
    host, num_in_flight, expected
):
    core = pair(host=host, num_blocks=64)
    run_on(core, "a", [7] * num_in_flight), core.plan("a")
    sequence = run_on(core, "b")
    core.exchange("b")
    offers = [each for each in core.exchange("a") if isinstance(each, Offer)]
    assert ({"tier" if each.hashes else "device" for each in offers} or {"nothing"}) == {expected}
    core.settle()
    assert (output(sequence), sequence.num_cached_tokens) == ([133], 0 if expected == "nothing" else 32)


def test_cancelled_pulls_do_not_pile_up_on_a_source_whose_step_is_slow():
    core = pair()
    for _ in range(1100):  # A worker allows 1,024 open transfers.
        sequence = run_on(core, "b")
        core.exchange("b")
        while core.send("a"):
            pass
        core.cell.cancel(sequence)
    assert 0 < sum(request.HasField("offer") for request in core.workers["a"].inbox) < 1024
    core.settle()


@pytest.mark.parametrize("event", ["evicts", "dies", "drains"])
def test_a_source_that_changes_during_a_pull(event):
    core = pair()
    sequence = run_on(core, "b")
    core.exchange("b")
    if event == "evicts":
        unpublish(core, sequence.block_hash(7, 4))
    elif event == "dies":
        core.kill("a")
    else:
        core.cell.drain_worker("a")
        assert [type(each) for each in core.exchange("a")] == [Offer]
        assert not core.cell.has_drained("a")
    core.settle()
    assert (output(sequence), sequence.num_cached_tokens) == (
        [133],
        {"evicts": 28, "dies": 0, "drains": 32}[event],
    )


def test_blocks_of_another_mesh_are_neither_pulled_nor_saved_nor_passed_on():
    core = cell(workers={"d": DECODE, "e": DECODE})
    core.join("p", PREFILL, block_fingerprint="two")
    tokens = run(core, max_tokens=9).token_ids.tolist()
    run_on(core, "d", [*tokens, *range(20)]), core.settle()
    assert core.sequences[-1].num_cached_tokens == 40
    assert not core.workers["d"].transfers.tiers.blocks[HOST, 0]
    other = run_on(core, "e", tokens)
    core.settle()
    assert other.num_cached_tokens == 0


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tiers": [{"tier": 9}]}, "tier 9"),
        ({"staging_blocks": 0}, "no staging"),
        ({"block_pools": [{"num_blocks": 9, "tier_rank": 1}]}, "tier_rank"),
    ],
)
def test_a_handshake_with_unusable_tiers_is_refused(changes, cause):
    with pytest.raises(ProtocolError, match=cause):
        step_messages.decode_capacity(worker_info(**tiered(1) | changes))


@pytest.mark.parametrize("change", [{"tier": DISK}, {"tier_rank": 1}, {"group": 1}, {"hashes": b"short"}])
def test_a_report_of_what_the_worker_cannot_have_breaks_the_protocol(change):
    report = worker_pb2.TierReport(changes=[{"tier": HOST} | change])
    with pytest.raises(ProtocolError, match="it reported"):
        step_messages.decode_tier_changes(report, cell().worker.capacity)
