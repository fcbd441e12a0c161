"""Seeded random schedules with tiers and pulls: no wrong block, no stuck sequence, and no leak."""

import pytest

from tests.core.harness import BOTH
from tests.core.test_properties import LAYOUTS, SHAPES, assert_exercised, run_all
from tests.core.tiered_schedule import TieredSchedule
from tests.support.fake_adapters import lora_limits
from tests.support.fake_worker import bursting

CALM = {"arrive": 4, "converse": 10, "cancel": 1, "send": 10, "work": 6, "receive": 6, "rush": 60}
CALM |= {"end_pull": 3, "end_save": 3, "delete_files": 0.5}
STORMY = CALM | {"expire_lease": 1, "expire_offers": 2}
STORMY |= {"toggle_offers": 0.2, "die": 0.4, "restart": 0.8, "notice": 6, "drain": 0.3, "join": 5}


def schedules(seeds):
    for seed in seeds:
        num_adapters = 2 * (seed % 7 == 0)
        limits = {"lora_limits": lora_limits(1, 2)} if num_adapters else {}
        yield TieredSchedule(
            seed,
            [(BOTH,), (BOTH, BOTH, BOTH), *LAYOUTS][seed // 7 % 7],
            speculating=seed % 3 == 0,
            pool_blocks=range(4, 12),
            shapes=[shape | limits for shape in (*SHAPES, bursting())],
            num_adapters=num_adapters,
            recurrent=seed % 4 == 1,
            meshes=("one", "two") if seed // 4 % 3 == 0 else ("one",),
        )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seeds", [range(60), range(60, 460)], ids=["60", "400"])
def test_saves_restores_and_pulls_in_calm_and_in_storm(seeds):
    seen = run_all(schedules(seeds[::3]), CALM, 200) + run_all(schedules(seeds), STORMY, 200)
    restores = [f"restores from {source}" for source in ("host", "disk", "p2p")]
    others = [
        "failed_restores",
        "declined",
        "kept_blocks",
        "handovers",
        "preemptions",
        "deaths",
        "cancellations",
    ]
    assert_exercised(seen, [*restores, *others], len(seeds) // 10)
