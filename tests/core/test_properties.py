"""Seeded random schedules: no wrong token, no stuck sequence and no leaked block."""

from collections import Counter

import pytest

from tests.core.harness import BOTH, DECODE, PREFILL
from tests.core.schedule import Schedule
from tests.support.fake_adapters import lora_limits
from tests.support.fake_worker import bursting, draft_limits

LAYOUTS = [
    (PREFILL, DECODE),
    (PREFILL, DECODE),
    (PREFILL, DECODE, DECODE),
    (PREFILL, PREFILL, BOTH),
    (BOTH, BOTH),
]
SHAPES = [{"data_ranks": 2}, {"pipeline_stages": 2}, {"data_ranks": 3, "pipeline_stages": 3}, {}]

# The weights of events.
CALM = {"arrive": 5, "cancel": 2, "send": 50, "work": 30, "receive": 30, "hurry": 10}
STORMY = {"arrive": 6, "cancel": 1, "send": 10, "work": 6, "receive": 6, "hurry": 50, "end_pull": 8}
STORMY |= {"expire_lease": 2, "toggle_offers": 0.3, "die": 1, "notice": 8, "drain": 0.5, "join": 2.5}


def run_all(schedules, weights, num_events):
    seen = Counter()
    for schedule in schedules:
        seen.update(schedule.run(weights, num_events))
    return seen


def assert_exercised(seen, events, at_least):
    """So often in all, and a fifth as often both with windows and without."""
    for event in events:
        counts = seen[event, False], seen[event, True]
        assert min(sum(counts), 5 * min(counts)) >= at_least, f"the schedules hardly exercise {event}: {seen}"


@pytest.mark.slow
@pytest.mark.parametrize("speculating", [False, True])
def test_arrivals_cancellations_and_preemptions_with_two_steps_in_flight(speculating):
    schedules = (
        Schedule(seed, (BOTH,), speculating=speculating, pool_blocks=range(6, 21)) for seed in range(600)
    )
    seen = run_all(schedules, CALM, 400)
    drafts = ["accepted_draft_tokens", "rejected_draft_tokens"] * speculating
    assert_exercised(seen, ["arrivals", "cancellations", "preemptions", "cached_tokens", *drafts], 1000)


@pytest.mark.slow
def test_10000_schedules_of_hand_overs_deaths_drains_late_messages_and_expired_leases():
    schedules = (
        Schedule(seed, LAYOUTS[seed % len(LAYOUTS)], speculating=seed % 3 == 0, pool_blocks=range(3, 8))
        for seed in range(10_000)
    )
    seen = run_all(schedules, STORMY, 70)
    events = [
        "handovers",
        "failed_transfers",
        "expired_leases",
        "deaths",
        "drains",
        "migrations",
        "cancellations",
    ]
    assert_exercised(seen, [*events, "preemptions", "accepted_draft_tokens"], 500)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seeds", [range(100), range(100, 1000)], ids=["100", "900"])
def test_long_prompts_in_many_transfers_among_workers_with_any_staging(seeds):
    small = [{"staging_blocks": size, "max_num_batched_tokens": 3} for size in (2, 4, 9, 16, 40)]
    shapes = [*(staging | shape for shape in SHAPES for staging in small), {"staging_blocks": 0}]
    schedules = (
        Schedule(seed, LAYOUTS[seed % 5], speculating=seed % 3 == 0, pool_blocks=range(8, 25), shapes=shapes)
        for seed in seeds
    )
    weights = STORMY | {"arrive": 4, "end_pull": 20, "expire_lease": 0.5, "die": 0.4, "drain": 0.3}
    events = ["early_offers", "later_offers", "handovers", "failed_transfers", "deaths", "cancellations"]
    assert_exercised(run_all(schedules, weights, 150), [*events, "preemptions"], len(seeds) // 10)


@pytest.mark.slow
def test_arrivals_cancellations_and_preemptions_over_ranks_and_stages():
    schedules = (
        Schedule(seed, (BOTH,), speculating=seed % 2, pool_blocks=range(6, 13), shapes=SHAPES[:3])
        for seed in range(150)
    )
    seen = run_all(schedules, CALM | {"arrive": 12}, 300)
    assert_exercised(seen, ["cancellations", "preemptions", "cached_tokens", "accepted_draft_tokens"], 200)


@pytest.mark.slow
def test_hand_overs_deaths_and_drains_among_workers_of_different_ranks_and_stages():
    schedules = (
        Schedule(seed, LAYOUTS[seed % 5], speculating=seed % 3 == 0, pool_blocks=range(3, 8), shapes=SHAPES)
        for seed in range(600)
    )
    seen = run_all(schedules, STORMY | {"arrive": 14}, 90)
    events = [
        "handovers",
        "failed_transfers",
        "expired_leases",
        "deaths",
        "drains",
        "migrations",
        "preemptions",
    ]
    assert_exercised(seen, events, 50)


@pytest.mark.slow
def test_bursts_in_calm_and_in_storm():
    options = {"speculating": False, "pool_blocks": range(5, 21), "shapes": [bursting(), bursting(2, 3)]}
    calm = (Schedule(seed, (BOTH,), **options) for seed in range(200))
    stormy = (Schedule(seed, LAYOUTS[seed % 5], **options) for seed in range(400))
    seen = run_all(calm, CALM | {"arrive": 2}, 300) + run_all(stormy, STORMY | {"arrive": 4}, 120)
    assert_exercised(seen, ["bursts"], 1000)
    assert_exercised(seen, ["cancellations", "preemptions", "handovers", "migrations", "deaths"], 50)


@pytest.mark.slow
def test_bursts_between_drafts():
    drafts_for_one = bursting() | {"draft_limits": draft_limits(doubling_tokens=1)}
    options = {"speculating": True, "pool_blocks": range(9, 21), "shapes": [drafts_for_one]}
    schedules = (Schedule(seed, (BOTH,), **options) for seed in range(200))
    assert_exercised(run_all(schedules, CALM, 300), ["bursts", "accepted_draft_tokens"], 100)


def test_more_adapters_than_slots_in_calm_and_in_storm():
    limits = [lora_limits(1, 1), lora_limits(2, 3), lora_limits(1, 3), lora_limits(3, 3), lora_limits(2, 4)]
    shapes = [shape | {"lora_limits": each} for each in limits for shape in SHAPES]
    options = {"pool_blocks": range(4, 12), "shapes": shapes, "num_adapters": 5}
    calm = (Schedule(seed, (BOTH,), speculating=seed % 3 == 0, **options) for seed in range(40))
    stormy = (Schedule(seed, LAYOUTS[seed % 5], speculating=seed % 3 == 0, **options) for seed in range(120))
    seen = run_all(calm, CALM | {"arrive": 14}, 200) + run_all(stormy, STORMY | {"arrive": 16}, 90)
    events = ["uploads", "fills_from_host", "cached_tokens", "preemptions", "handovers", "migrations"]
    assert_exercised(seen, events, 20)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seeds", [range(100), range(100, 1200)], ids=["100", "1100"])
def test_recurrent_state_in_calm_and_in_storm(seeds):
    shapes = [*SHAPES, bursting(), bursting() | {"draft_limits": draft_limits(doubling_tokens=1)}]
    options = {"pool_blocks": range(5, 17), "shapes": [*shapes, {"staging_blocks": 2}], "recurrent": True}
    calm = (Schedule(seed, (BOTH,), speculating=seed % 2, **options) for seed in seeds[::3])
    stormy = (Schedule(seed, LAYOUTS[seed % 5], speculating=seed % 2, **options) for seed in seeds)
    weights = STORMY | {"end_pull": 20, "expire_lease": 0.5, "die": 0.4, "drain": 1}
    seen = run_all(calm, CALM, 300) + run_all(stormy, weights, 120)
    drafts = ["accepted_draft_tokens", "rejected_draft_tokens", "bursts"]
    moves = ["handovers", "early_offers", "failed_transfers", "migrations", "deaths"]
    assert_exercised(
        seen, [*drafts, *moves, "cached_tokens", "preemptions", "cancellations"], len(seeds) // 10
    )
