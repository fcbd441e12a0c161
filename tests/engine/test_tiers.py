"""Tiers that outlive the scheduler, and a disk that freezes: fake workers, over real gRPC."""

from contextlib import contextmanager

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_cli.client_commands.status import _describe
from tercet_scheduler.engine.cache_epoch import CacheEpoch
from tests.engine.requests import open_stream, request, tokens
from tests.support.endpoints import wait_until
from tests.support.fake_cell import cell_of, fake_cell
from tests.support.fake_tiers import BLOCK_BYTES, DISK, tiered

PROMPT = {"length": 100, "max_tokens": 5}


def bearer(key):
    return [("authorization", f"Bearer {key}")] if key else []


def cached_tokens(cell, key=None, **options):
    reply = cell.stub.Generate(request(**PROMPT | options), metadata=bearer(key), timeout=30)
    assert tokens([reply]) == list(range(200, 205))
    return reply.usage.cached_tokens


def wait_for_disk(cell, num_blocks):
    wait_until(lambda: cell.status().workers[0].tiers[-1].blocks == num_blocks)


@contextmanager
def restarted(workers, **settings):
    workers[0].tiers.restart()
    with cell_of(workers, **settings) as cell:
        wait_until(lambda: not cell.status().workers[0].listing_tiers)
        yield cell


def test_after_a_restart_a_key_finds_its_own_blocks_and_none_from_before_a_reset():
    with fake_cell(workers=[tiered(50, 500)], api_key=("ann", "bob"), admin_key="admin") as cell:
        assert cached_tokens(cell, "bob", cache_salt="old") == 0
        wait_for_disk(cell, 6)
        cell.stub.ResetPrefixCache(pb.ResetPrefixCacheRequest(), metadata=bearer("admin"))
        assert cell.status().workers[0].tiers[-1].blocks == 0
        assert cached_tokens(cell, "ann") == 0
        wait_for_disk(cell, 6)
    with restarted(cell.workers, api_key=("bob", "ann")) as cell:
        assert [cached_tokens(cell, key) for key in ("bob", "ann", "ann")] == [0, 96, 96]
        assert cached_tokens(cell, "bob", cache_salt="old") == 0
        wait_for_disk(cell, 18)
        assert "    disk tier: 18 KV blocks in 0.00 of 0.00 GiB" in _describe(cell.status())
        for name, labels, value in (
            ("tercet_cached_tokens_by_source_total", {"source": "device"}, 96),
            ("vllm:prompt_tokens_cached_by_source_total", {"source": "disk"}, 96),
            ("vllm:prompt_tokens_by_source_total", {"source": "local_compute"}, 208),
            ("vllm:external_prefix_cache_queries_total", {}, 304),
            ("vllm:external_prefix_cache_hits_total", {}, 96),
            ("vllm:kv_offload_load_bytes_total", {}, 6 * BLOCK_BYTES),
            ("vllm:kv_offload_store_bytes_total", {}, 12 * BLOCK_BYTES),
            ("tercet_kv_tier_used_bytes", {"tier": "disk"}, 18 * BLOCK_BYTES),
            ("tercet_kv_transfer_bytes_total", {}, 0),
        ):
            assert cell.sample(name, **labels) == value, name
    with restarted(cell.workers, api_key=("eve",)) as cell:
        assert cached_tokens(cell, "eve") == 0


def test_a_frozen_disk_hangs_neither_a_request_nor_a_reset(caplog):
    settings = {"transfer_timeout": 0.05, "admin_key": "admin"}
    with fake_cell(workers=[tiered(disk=500) | {"num_blocks": 8}], **settings) as cell:
        cached_tokens(cell)
        cell.stub.Generate(request(first=1000, length=127, max_tokens=1))
        wait_for_disk(cell, 13)
        cell.worker.tiers.is_frozen = True
        assert cached_tokens(cell) == 0
        assert cell.sample("tercet_kv_restore_failures_total", source="disk") == 1
        cell.stub.ResetPrefixCache(pb.ResetPrefixCacheRequest(), metadata=bearer("admin"), timeout=30)
        assert "has not yet written the reset" in caplog.text
        assert cached_tokens(cell) == 0
        cell.wait_idle()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("hangs", "num_cached"), [(True, 0), (False, 96)])
def test_a_prefix_is_pulled_from_a_busy_worker_unless_its_step_hangs(hangs, num_cached):
    workers = [{"block_fingerprint": "one"}] * 2
    with fake_cell(workers=workers, transfer_timeout=0.05 if hangs else 30) as cell:
        cached_tokens(cell)
        holder = next(worker for worker in cell.workers if worker.plans)
        holder.step_seconds = 0.005
        # They share the prefix, so they go to the holder, and make it the dearer worker.
        streams = [open_stream(cell, length=100, max_tokens=8000)[0] for _ in range(2)]
        holder.paused = hangs
        assert cached_tokens(cell) == num_cached
        assert cell.sample("tercet_cached_tokens_by_source_total", source="p2p") == num_cached
        assert cell.sample("tercet_kv_restore_failures_total", source="p2p") == hangs
        for stream in streams:
            stream.cancel()
        holder.paused = False
        cell.wait_idle()


def test_tiers_that_go_unused_without_the_prefix_cache_are_warned_of(caplog):
    with fake_cell(workers=[tiered(50)], enable_prefix_caching=False):
        assert "has KV tiers, which stay empty" in caplog.text


def test_the_cell_takes_the_highest_epoch_and_its_own_reset_is_above_any():
    def join(name, kept):
        epoch.join(name, worker_pb2.WorkerInfo(tiers=[{"tier": DISK}], cache_epoch=kept))

    epoch = CacheEpoch()
    join("missed the reset", 0), join("a", 5), join("b", 3)
    assert (epoch.value, epoch.lagging_workers) == (5, ["missed the reset", "b"])
    assert epoch.take_message("b").open_tiers.cache_epoch == 5
    assert epoch.take_message("b") is None
    epoch.reset()
    join("from a fast clock", 2**63)
    assert epoch.take_message("b").open_tiers.cache_epoch > 2**63
