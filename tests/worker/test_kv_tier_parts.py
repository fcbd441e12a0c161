"""The tiers' memory, their reports and what their blocks are keyed by."""

import dataclasses
import json
import random
from types import SimpleNamespace

import pytest

from tercet.v1.worker_pb2 import TIER_DISK, TIER_HOST
from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_platform import Memory
from tercet_runtime.platforms import select_platform
from tercet_worker.kv_tiers import sizes
from tercet_worker.kv_tiers.block_format import PAGE_BYTES
from tercet_worker.kv_tiers.fingerprint import fingerprint_build
from tercet_worker.kv_tiers.host_tier import HostTier
from tercet_worker.kv_tiers.journal import BlockKind, Change, Journal, Update
from tercet_worker.kv_tiers.messages import Reports
from tercet_worker.kv_transfer.parts import CacheLayout, Placement
from tests.support.tier_client import hashes_of
from tests.support.toy_model import BLOCK_BYTES, toy_model
from tests.worker.test_capacity import capacity_in

SMALL, LARGE = BlockKind(0, 0), BlockKind(0, 1)


def test_blocks_of_two_sizes_share_one_budget_and_none_is_overwritten_while_it_is_held():
    budget, rng = 64 * PAGE_BYTES, random.Random(0)
    tier = HostTier({SMALL: PAGE_BYTES, LARGE: 5 * PAGE_BYTES}, budget, Journal())
    held = {}
    for number in range(400):
        kind = LARGE if rng.random() < number // 100 % 2 * 0.9 + 0.05 else SMALL
        blocks = tier.allocate(kind, hashes := hashes_of(number, rng.randint(1, 4)))
        assert list(blocks) == hashes
        for block_hash in blocks:
            blocks[block_hash].data[:] = block_hash[0]
        tier.add(kind, blocks)
        held = dict([*held.items(), *blocks.items()][-3:] if number % 40 == 0 else held)
        del blocks
        kept = {key: each for own in tier.contents() for key, each in tier.find(own.kind, own.hashes).items()}
        assert all((block.data == key[0]).all() for key, block in (kept | held).items())
        assert tier._arenas.used_bytes <= budget
        assert number < 50 or sum(len(each.data) for each in (kept | held).values()) > 0.7 * budget
        del kept


def test_a_block_is_reported_once_every_host_of_its_rank_has_it():
    layout = CacheLayout((), tuple(Placement(2, (0,), hosts) for hosts in [(0, 0), (0, 1), (1, 1), (0, 1)]))
    assert layout.tier_ranks == [0, 1, 2, 1]
    reports, (first, second) = Reports(layout), hashes_of("a", 2)

    def reported(host, tier, tier_rank, hashes, removed=False):
        change = Change(tier, BlockKind(tier_rank, 0), hashes, removed)
        (report,) = reports.make([(host, Update([change], epoch=host + 1, is_listing=False))])
        return b"".join(each.hashes for each in report.changes), report.cache_epoch, report.is_listing

    assert reported(0, TIER_HOST, 0, [first]) == (first, 0, True)
    assert reported(0, TIER_HOST, 1, [first, second]) == (b"", 0, True)
    assert reported(1, TIER_DISK, 1, [first]) == (b"", 1, False)
    assert reported(1, TIER_HOST, 1, [second]) == (second, 1, False)
    assert reported(0, TIER_HOST, 1, [first], removed=True) == (first, 1, False)
    assert reported(1, TIER_HOST, 1, [first]) == (b"", 1, False)


def test_a_long_listing_is_sent_in_parts_and_ends_with_the_last():
    reports, hashes = Reports(CacheLayout((), (Placement(1, (0,), (0,)),))), hashes_of("a", 9000)
    parts = list(reports.make([(0, Update([Change(TIER_DISK, SMALL, hashes)], epoch=0, is_listing=False))]))
    assert [part.is_listing for part in parts] == [True, True, False]
    assert b"".join(change.hashes for part in parts for change in part.changes) == b"".join(hashes)


def test_on_a_cpu_the_pool_leaves_room_for_the_host_tier(monkeypatch):
    monkeypatch.setattr(sizes, "host_memory", lambda: Memory(99 * BLOCK_BYTES, 60 * BLOCK_BYTES))
    tier = {"kv_offloading_size": 40 * BLOCK_BYTES / 2**30}
    assert (capacity_in(60).num_blocks, capacity_in(60, **tier).num_blocks) == (30, 10)
    assert capacity_in(60, kv_cache_tokens=80, **tier).num_blocks == 20
    with pytest.raises(StartupError, match="--kv-cache-tokens"):
        capacity_in(60, kv_cache_tokens=84, **tier)


def test_the_size_is_for_each_rank_and_all_hosts_share_it():
    capacity = dataclasses.replace(capacity_in(60), num_dp_ranks=4)
    settings = SimpleNamespace(has_kv_tiers=True, kv_offloading_size=3, nnodes=2)
    assert sizes.host_tier_bytes(capacity, settings) == 6 << 30


def test_blocks_are_keyed_by_all_that_decides_their_bits_and_by_nothing_else(tmp_path, monkeypatch):
    model, plain = toy_model(), select_platform()

    def key(platform=plain, model=model, config=(), **options):
        (tmp_path / "config.json").write_text(json.dumps({"rope_theta": 1e4, **dict(config)}))
        return fingerprint_build(tmp_path, model, platform, {"load_format": "auto", **options})

    def changed(**attributes):
        platform = select_platform()
        vars(platform).update(attributes)
        return platform

    keys = [key(), key(config={"rope_theta": 1e6}), key(load_format="dummy")]
    keys += [key(model=toy_model(max_model_len=32)), key(changed(instruction_set="other"))]
    for options in ({"dtype": "float32"}, {"kv_cache_dtype": "fp8_e4m3"}, {"quantization": "int8"}):
        keys.append(key(select_platform(**options)))
    keys.append(key(select_platform(parallelism=Parallelism(shards=2))))
    same = [key(max_num_batched_tokens=7, hidden_layer_ids=(1,)), key(changed(fingerprint="another model"))]
    assert same == [keys[0]] * 2
    (tmp_path / "vllm-99.dist-info").mkdir()
    (tmp_path / "vllm-99.dist-info/METADATA").write_text("Name: vllm\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert len({*keys, key()}) == len(keys) + 1
