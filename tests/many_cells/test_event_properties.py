"""Over seeded random schedules, the events rebuild the scheduler's cache, and no router drops one."""

from collections import Counter

import msgspec
import pytest

from tercet_scheduler.kv_events.ledger import CacheLedger
from tests.core.harness import BOTH
from tests.core.test_properties import LAYOUTS, SHAPES
from tests.core.test_tier_properties import STORMY
from tests.core.tiered_schedule import TieredSchedule
from tests.many_cells.subscriber import Index, held_contents
from tests.support.fake_adapters import lora_limits

EVENTS = STORMY | {"publish": 25, "compare": 4, "subscribe": 1, "reset": 0.5}


class PublishingSchedule(TieredSchedule):
    """Its salts, "" and "salt", stand for two API keys, which events cannot tell apart.

    A reset hides the blocks of one of them, and the next brings them back.
    """

    def __init__(self, *arguments, **options):
        self._ledger, self._index = CacheLedger(self._capacity_of), Index()
        self._ledger.start_snapshot("")
        super().__init__(*arguments, **options)

    def publish(self, _):
        self._apply(self._ledger.take_events())

    def subscribe(self, _):
        self._apply(self._ledger.start_snapshot(self._ledger.salt))

    def reset(self, _):
        self._apply(self._ledger.start_snapshot("" if self._ledger.salt else "salt"))

    def compare(self, _):
        """Blocks in tiers may have come with a worker, after the ledger has forgotten their tokens."""
        while self._ledger.num_waiting:
            self.publish(None)
        reachable = [each for each in self._core.sequences if each.cache_salt.startswith(self._ledger.salt)]
        held = held_contents(self._core.cell, reachable, self._block_size)
        assert self._index.contents <= held
        unknown = held - self._index.contents
        assert not unknown or (self._seen["kept_blocks"] and "GPU" not in {medium for medium, *_ in unknown})
        self._seen.update(medium for medium, *_ in self._index.contents)
        self._seen["exact"] += bool(held) and not unknown

    def _capacity_of(self, worker):
        return self._core.cell.workers[worker].capacity

    def _observer(self):
        return self._ledger

    def _apply(self, events):
        decoded = msgspec.msgpack.decode(msgspec.msgpack.encode(events))
        for event in decoded:
            self._index.apply(event)
            self._seen[event.get("kv_cache_spec_kind", event["type"])] += 1

    def _check_end(self):
        self.compare(None)
        for name in list(self._core.workers):
            self._core.kill(name)
        self.compare(None)
        assert not self._index.contents and not self._ledger.num_blocks, "the ledger has leaked"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("seeds", [range(60), range(60, 600)], ids=["60", "540"])
def test_the_events_rebuild_the_cache_through_evictions_tier_moves_and_deaths(seeds, monkeypatch):
    seen = Counter()
    for seed in seeds:
        monkeypatch.setattr("tercet_scheduler.kv_events.ledger._BATCH_TOKENS", [4, 16, 4096][seed // 2 % 3])
        limits = {"lora_limits": lora_limits(1, 2)} if seed % 5 == 0 else {}
        schedule = PublishingSchedule(
            seed,
            [(BOTH,), (BOTH, BOTH, BOTH), *LAYOUTS][seed % 7],
            speculating=seed % 3 == 0,
            pool_blocks=range(4, 12),
            shapes=[shape | limits for shape in SHAPES],
            num_adapters=2 * bool(limits),
            recurrent=seed % 4 == 1,
        )
        for (name, _), count in schedule.run(EVENTS, 250).items():
            seen[name] += count
    wanted = [
        "exact",
        "GPU",
        "CPU",
        "STORAGE",
        "BlockRemoved",
        "deaths",
        "full_attention",
        "sliding_window",
        "mamba",
    ]
    assert all(seen[name] >= len(seeds) // 4 for name in wanted), seen
