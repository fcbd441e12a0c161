"""Races of hand-over, as scripts. Blocks hold four tokens, and each token is the last plus one."""

import pytest

from tercet_scheduler.core.kv_transfers import EndTransfer, Offer, Pull
from tercet_scheduler.core.step import ProtocolError, StepPlan
from tests.core.harness import DECODE, PREFILL, Harness, output


def pair(**options):
    return Harness(workers={"p": PREFILL, "d": DECODE}, **options)


def computed(core):
    return {name: replica.num_tokens_computed for name, replica in core.cell.workers.items()}


def used(core):
    return {name: replica.num_blocks_used for name, replica in core.cell.workers.items()}


def pulling():
    """A pair whose one sequence has its first token, and whose decode worker is in the middle of the pull."""
    core = pair()
    sequence = core.add(range(10), 5)
    core.exchange("p")
    (pull,) = core.exchange("d")
    return core, sequence, pull.transfer_id


@pytest.mark.parametrize(("length", "num_blocks"), [(7, 1), (8, 1), (9, 2)])
def test_a_copy_follows_each_chunk_and_nothing_is_computed_twice(length, num_blocks):
    core = pair(max_num_batched_tokens=5)
    sequence = core.add(range(length), 5)
    commands = core.exchange("p")
    assert list(map(type, commands)) == [StepPlan, Offer, StepPlan, Offer]
    offers = [(len(offer.blocks[0]), offer.sequence_stays) for offer in commands[1::2]]
    assert offers == [(1, True), (num_blocks, False)]
    assert output(sequence) == [length]  # Before any pull.
    core.settle()
    assert output(sequence) == list(range(length, length + 5))
    assert computed(core) == {"p": length, "d": 4}


def test_only_blocks_that_the_target_lacks_move():
    core = pair()
    core.add(range(9), 2)
    core.settle()
    core.add([*range(8), 50, 51, 52, 53, 54], 2)
    assert len(core.exchange("p")[-1].blocks[0]) == 2
    core.settle()


def test_choices_of_one_prompt_move_it_once():
    core = pair()
    for _ in range(4):
        core.add(range(17), 3)
    offers = []
    for _ in range(9):
        offers += [len(command.blocks[0]) for command in core.exchange("p") if isinstance(command, Offer)]
        for command in core.exchange("d"):
            if isinstance(command, Pull):
                core.workers["d"].end_pull(command.transfer_id), core.receive("d")
    assert offers == [5, 1, 1, 1]
    core.settle()


def test_offers_wait_for_staging_memory_in_a_line_for_each_pair():
    core = pair(staging_blocks=8, staging_unit_blocks=2)
    for first in range(3):
        core.add([first] * 3, 3)
    assert [type(command) for command in core.exchange("p")] == [StepPlan, Offer, Offer]
    core.join("other", DECODE)
    core.add([9] * 3, 3)
    assert core.exchange("p")[-1].peer == "other"
    core.settle()
    assert (core.cell.totals.handovers, core.cell.totals.failed_transfers) == (4, 0)


def test_a_target_that_has_every_block_needs_no_transfer():
    core = pair()
    core.add(range(8), 2)
    core.settle()
    sequence = core.add(range(8), 3)
    assert list(map(type, core.exchange("p"))) == [StepPlan]
    core.settle()
    assert (output(sequence), core.cell.totals.handovers) == ([8, 9, 10], 2)


@pytest.mark.parametrize(
    ("workers", "length", "max_tokens", "expected"),
    [
        ({"p": PREFILL, "d": DECODE}, 5, 3, {"p": 0, "d": 7}),  # Too short to be worth it.
        ({"p": PREFILL, "d": DECODE}, 6, 3, {"p": 6, "d": 2}),
        ({"p": PREFILL, "d": DECODE}, 6, 1, {"p": 6, "d": 0}),  # Nothing is left to decode.
        ({"d": DECODE}, 6, 3, {"d": 8}),
        ({"p": PREFILL}, 6, 3, {"p": 8}),
    ],
)
def test_when_the_hand_over_is_skipped(workers, length, max_tokens, expected):
    core = Harness(workers=workers, min_handover_tokens=6)
    core.add(range(length), max_tokens)
    core.settle()
    assert computed(core) == expected


def test_a_sequence_leaves_a_prefill_worker_once_a_decode_worker_joins():
    core = Harness(workers={"p": PREFILL})
    sequence = core.add(range(6), 9)
    core.exchange("p")
    core.join("d", DECODE)
    core.settle()
    assert output(sequence) == list(range(6, 15))
    assert computed(core) == {"p": 7, "d": 7}


def test_a_prompt_that_ends_at_its_first_token_is_never_pulled():
    core = pair()
    core.add(range(6), 9, stop_token_ids=frozenset({6}))
    core.exchange("p")
    assert core.exchange("d") == []
    core.settle()


def test_a_lease_waits_for_room_on_the_target():
    core = pair(max_num_seqs=1)
    core.add(range(6), 3)
    core.exchange("p"), core.exchange("d")
    core.workers["d"].end_pull(1), core.receive("d")
    core.add(range(100, 106), 3)
    assert list(map(type, core.exchange("p"))) == [EndTransfer, StepPlan]
    assert used(core)["p"] == 2
    core.settle()
    assert computed(core) == {"p": 12, "d": 4}


def test_a_failed_pull_is_recomputed_on_the_target():
    core, sequence, transfer_id = pulling()
    core.workers["d"].end_pull(transfer_id, "late"), core.receive("d")
    assert core.exchange("p") == [EndTransfer(transfer_id, failed=True)]
    core.settle()
    assert output(sequence) == [10, 11, 12, 13, 14]
    assert (computed(core), core.cell.totals.failed_transfers) == ({"p": 10, "d": 14}, 1)


def test_a_failed_offer_is_recomputed_on_the_target():
    core = pair()
    core.workers["p"].transfers.address = ""
    core.add(range(10), 5)
    core.exchange("p")
    assert Pull not in map(type, core.exchange("d"))
    core.settle()
    assert computed(core) == {"p": 10, "d": 14}


def test_cancelling_frees_the_lease_at_once_and_lets_the_pull_end():
    core, sequence, transfer_id = pulling()
    assert used(core) == {"p": 3, "d": 3}
    core.cell.cancel(sequence)
    assert used(core) == {"p": 0, "d": 3}
    assert core.exchange("p") == core.exchange("d") == []
    core.workers["d"].end_pull(transfer_id), core.receive("d")
    assert core.exchange("p") == [EndTransfer(transfer_id, failed=False)]
    assert used(core) == {"p": 0, "d": 0}


def test_a_pull_that_succeeds_after_its_lease_expired_is_not_believed():
    core, sequence, transfer_id = pulling()
    core.cell.expire_lease(transfer_id)
    core.workers["d"].end_pull(transfer_id)
    assert used(core) == {"p": 0, "d": 3}
    core.settle()
    assert output(sequence) == [10, 11, 12, 13, 14]
    assert computed(core)["d"] == 14


def test_when_the_source_dies_the_target_recomputes():
    core, sequence, _ = pulling()
    assert core.kill("p") == []
    core.settle()
    assert (output(sequence), computed(core)) == ([10, 11, 12, 13, 14], {"d": 14})


def test_when_the_target_dies_the_source_still_has_the_prefix():
    core, sequence, _ = pulling()
    core.join("spare", DECODE)
    assert core.kill("d") == []
    core.settle()
    assert (output(sequence), computed(core)) == ([10, 11, 12, 13, 14], {"p": 13, "spare": 3})


def test_an_answer_that_was_not_due_changes_nothing():
    core, _, transfer_id = pulling()
    with pytest.raises(ProtocolError):
        core.cell.offered("p", transfer_id, "p")
    with pytest.raises(ProtocolError):
        core.cell.pulled("p", transfer_id, succeeded=True)
    core.settle()
    assert computed(core) == {"p": 10, "d": 4}
