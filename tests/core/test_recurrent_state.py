"""Which recurrent states are saved, held and moved. The fake device checks what every block holds."""

import pytest

from tercet_scheduler.core.inputs import HashedSpan, InputKind, InputSpan
from tercet_scheduler.core.kv_transfers import Offer
from tests.core.harness import DECODE, PREFILL, Harness, output
from tests.support.fake_states import RECURRENT
from tests.support.fake_worker import draft_limits

INTERVAL = 32
TEXT = list(range(1000, 3000))
MODELS = pytest.mark.parametrize("attention", [{None: 1024}, {}], ids=["hybrid", "only recurrent"])


def harness(attention, num_states=16, **options):
    return Harness(groups=attention | {RECURRENT: num_states}, save_interval=INTERVAL, **options)


def hit(core, prompt, max_tokens=1):
    """Runs a prompt alone, and gives how many of its tokens were cached."""
    sequence = core.add(prompt, max_tokens)
    core.settle()
    assert output(sequence) == list(range(prompt[-1] + 1, prompt[-1] + 1 + max_tokens))
    return sequence.num_cached_tokens


def states_in_use(core):
    return core.worker.dp_ranks[0].kv_cache.num_used_blocks[-1]


@MODELS
@pytest.mark.parametrize(
    ("num_prompt", "num_reply"), [(5, 27), (5, 28), (64, 1), (65, 2), (90, 300), (700, 70)]
)
def test_a_second_turn_recomputes_at_most_one_interval(attention, num_prompt, num_reply):
    core, length = harness(attention), num_prompt + num_reply
    hit(core, TEXT[:num_prompt], num_reply)
    assert hit(core, [*TEXT[:length], 7, 8, 9]) == (length - 1) // INTERVAL * INTERVAL >= length - INTERVAL


@MODELS
def test_a_turn_that_rewrites_the_last_tokens_of_a_prompt_or_a_reply_hits_just_before_them(attention):
    core = harness(attention)
    hit(core, TEXT[:130], 130)
    assert hit(core, [*TEXT[:126], *range(50)]) == 96
    assert hit(core, [*TEXT[:254], *range(50)]) == 224


@MODELS
def test_a_prefix_that_ends_between_saved_states_is_recomputed_and_then_saved(attention):
    core, system_prompt = harness(attention), TEXT[:200]
    assert [hit(core, [*system_prompt, *[question] * 100]) for question in range(4)] == [0, 0, 192, 192]


@MODELS
def test_choices_compute_their_prompt_once_and_then_start_together(attention):
    core = harness(attention, max_num_batched_tokens=128)
    for _ in range(4):
        core.add(TEXT[:310], 5)
    plans = []
    for _ in range(4):
        plans.append(core.plan())
        core.answer()
    tails = [(choice, 288, 22) for choice in (1, 2, 3, 4)]
    assert plans == [[(1, 0, 128)], [(1, 128, 128)], [(1, 256, 32)], tails]
    core.settle()


@MODELS
def test_a_long_prompt_and_a_long_reply_mostly_hold_one_state_and_evict_no_others(attention):
    core = harness(attention, num_states=7, max_num_batched_tokens=64)
    hit(core, list(range(90)))
    core.add(TEXT[:1200], 700)
    held = []
    while core.plan():
        held.append(states_in_use(core))
        core.answer()
    assert max(held) == 3  # The two that its prompt saves, and its own.
    assert held.count(1) > 0.85 * len(held)
    assert hit(core, list(range(100))) == 64


def test_a_full_pool_saves_nothing_and_preempts_nothing_and_bounds_the_running_sequences():
    core = harness({None: 1024}, num_states=3)
    sequences = [core.add([first] * 20, 80) for first in range(5)]
    core.plan()
    assert (core.worker.num_running, core.worker.num_waiting) == (3, 2)
    core.settle()
    assert core.cell.totals.preemptions == 0
    assert [len(output(sequence)) for sequence in sequences] == [80] * 5


def test_a_preempted_sequence_goes_on_from_the_state_that_its_reply_saved():
    core = harness({None: 44})
    core.add([1], 95)
    victim = core.add([500], 160)
    starts = []
    while rows := core.plan():
        starts += [start for key, start, _ in rows if key == victim.id and victim.epoch == 2]
        core.answer()
    assert starts[0] == 64


def test_without_prefix_caching_a_prompt_is_not_split_and_keeps_one_block():
    core = harness({}, prefix_caching=False)
    core.add(TEXT[:100], 100)
    assert core.plan() == [(1, 0, 100)]
    while core.answer() and core.plan():
        assert states_in_use(core) == 1


def test_no_state_is_saved_inside_an_input_that_cannot_be_split():
    class Whole(InputKind):
        can_split = False

    core = harness({})
    core.add(TEXT[:120], 1, spans=(HashedSpan(InputSpan("token_ids", 40, 70, b""), b"", Whole()),))
    assert [core.plan(), core.plan()] == [[(1, 0, 32)], [(1, 32, 88)]]


@MODELS
def test_a_state_moves_once_and_only_after_the_last_chunk(attention):
    core = harness(attention, workers={"a": PREFILL, "b": DECODE}, max_num_batched_tokens=64)
    sequence, offered = core.add(TEXT[:300], 40), []
    while commands := core.exchange("a"):
        offered += [len(each.blocks[-1]) for each in commands if isinstance(each, Offer)]
    core.settle()
    assert (sum(offered), offered[-1], len(offered) > 1) == (1, 1, bool(attention))
    assert (core.cell.totals.handovers, output(sequence)) == (1, TEXT[300:340])
    assert core.cell.workers["b"].num_tokens_computed == 39


@MODELS
@pytest.mark.parametrize("num_right", range(5))
def test_a_draining_worker_moves_the_state_of_the_drafts_that_were_kept(attention, num_right):
    def drafter(sequence, most):
        return [sequence.token_ids[-1] + 1 + index if index < num_right else 0 for index in range(most)]

    core = harness(attention, drafter=drafter, draft_limits=draft_limits(doubling_tokens=100))
    sequence = core.add(TEXT[:28], 60)
    core.plan(), core.answer()
    assert core.send("a").rows[0].num_lookahead_tokens > 1
    core.join("b")
    core.cell.drain_worker("a")
    core.settle()
    assert (core.cell.totals.handovers, output(sequence)) == (1, TEXT[28:88])


def test_a_state_that_outweighs_the_staging_is_not_handed_over():
    core = harness({None: 64}, workers={"a": PREFILL, "b": DECODE}, staging_blocks=1)
    hit(core, TEXT[:50], 10)
    assert (core.cell.totals.handovers, core.cell.totals.failed_transfers) == (0, 0)
