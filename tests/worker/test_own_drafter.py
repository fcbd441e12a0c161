"""A drafter inside the worker: what it is told and lent, and how little a bad one costs."""

import asyncio
import dataclasses
import threading

import jax
import pytest

from tercet.v1 import drafter_pb2
from tercet_common.parallelism import Parallelism
from tercet_drafter.stream_validation import StreamRules
from tercet_platform import Platform
from tercet_worker.sizing import choose_capacity
from tercet_worker.spec_decode import own_drafter
from tercet_worker.spec_decode.hosting import drafter_host
from tests.support.fake_drafter import FakeDrafter
from tests.support.step_client import StepClient
from tests.support.toy_model import (
    BLOCK_BYTES,
    BLOCK_SIZE,
    VOCAB_SIZE,
    ToyPlatform,
    toy_model,
    toy_model_with_hidden_states,
    toy_replica,
    toy_settings,
    windowed_toy_model,
)
from tests.worker.cases import following
from tests.worker.test_drafters import TRUTH, Decoding, assert_has_hidden_states


class FakeMethod:
    """It is its own session, and holds the worker to the rules of a remote drafter's stream."""

    description, memory_bytes = "fake", 0

    def __init__(self):
        self.running = threading.Event()  # Clear it to hang the drafter.
        self.reset()

    def reset(self):
        self.running.set()
        self.tamper = lambda drafts: drafts
        self.num_restarts = 0

    def info(self):
        return drafter_pb2.DrafterInfo(method="fake", needs_hidden_states=True, compilations=5)

    def open(self, target):
        self._target, self._rules, self.told = target, StreamRules(target), FakeDrafter(following(TRUTH, 2))
        return self

    def propose(self, batch):
        self._rules.admit(batch)
        self.running.wait()
        return self.tamper([list(self.told.propose(batch, self._target).token_ids)])

    def close(self):
        pass

    def restart(self):
        self.num_restarts += 1


@pytest.fixture(scope="module")
def shared_method():
    return FakeMethod()


@pytest.fixture
def method(shared_method):
    yield shared_method
    shared_method.reset()


@pytest.fixture(scope="module")
def replica(shared_method):
    settings = toy_settings(speculative="eagle3", num_speculative_tokens=4, draft_timeout_ms=1500)
    return toy_replica(settings, toy_model_with_hidden_states(), draft_method=shared_method)


@pytest.fixture
async def client(worker, method, drafter):
    client = await StepClient.connect(worker.channel, [drafter.address, drafter.address])
    await client.wait_for_drafter()
    return client


@pytest.fixture
async def decoding(client):
    return await Decoding(client).start()


async def test_it_takes_the_place_of_the_cells_drafters(client, method, drafter, decoding):
    assert await decoding.run(3) == [3, 3, 3]
    assert_has_hidden_states(method.told.sequences[1], 0)
    assert client.info.draft_limits.has_own_drafter
    assert not drafter.targets
    (state,) = client.drafters.values()
    assert (state.detail, state.compilations) == ("fake, inside the worker", 0)


def burn(drafts):
    raise RuntimeError("the head is on fire")


@pytest.mark.parametrize(
    ("tamper", "detail"),
    [(burn, "RuntimeError: the head is on fire"), (lambda _: None, "TypeError"), (lambda _: [[-1]], "Error")],
)
async def test_one_that_fails_is_restarted_in_mid_sequence(client, method, decoding, caplog, tamper, detail):
    assert await decoding.run(1) == [3]
    method.tamper = tamper
    assert await decoding.run(2) == [0, 0]
    assert not client.drafters[0].live
    assert detail in client.drafters[0].detail
    assert caplog.text.count("Going on without the worker's own drafter") == 1

    method.tamper = lambda drafts: drafts
    await client.wait_for_drafter()
    assert method.num_restarts >= 1
    assert await decoding.run(2) == [3, 3]


@pytest.mark.parametrize("nonsense", [[[VOCAB_SIZE]], [[1] * 4], [[1], [1]], []])
async def test_nonsense_costs_only_its_drafts(method, decoding, nonsense):
    method.tamper = lambda _: nonsense
    assert await decoding.run(2) == [0, 0]
    method.tamper = lambda drafts: drafts
    assert await decoding.run(2) == [3, 3]


async def test_one_that_hangs_stops_no_step_and_no_later_stream(
    worker, client, method, decoding, monkeypatch
):
    monkeypatch.setattr(own_drafter, "_HUNG_SECONDS", 0.5)
    method.running.clear()
    assert await decoding.run(6) == [0] * 6
    assert (client.drafters[0].live, client.drafters[0].detail) == (False, "it has not answered for 0.5 s")
    assert worker.servicer.is_device_busy  # So the process would exit without waiting for it.

    await client.close()
    client = await asyncio.wait_for(StepClient.connect_when_free(worker.channel), 30)
    decoding = await Decoding(client).start()
    assert await decoding.run(2) == [0, 0]
    method.running.set()
    await client.wait_for_drafter()
    assert await decoding.run(2) == [3, 3]
    assert method.num_restarts == 0


async def test_it_is_not_told_of_a_sequence_that_leaves_for_another_drafter(client, method, decoding):
    await client.offer(1)
    assert await decoding.run(1) == [3]
    assert not method.told.left


class Accelerator(ToyPlatform):
    """Its free memory falls as a test says that arrays are placed."""

    in_use = 0
    kv_memory_bytes = Platform.kv_memory_bytes

    def memory(self, device):
        total, _ = super().memory(device)
        return total, total - self.in_use


class HostMemory(ToyPlatform):
    """Like the CPU, it is told what the weights take."""

    def kv_memory_bytes(self, utilization, weight_bytes=0):
        return self._memory_bytes - weight_bytes


@pytest.mark.parametrize("kind", [Accelerator, HostMemory])
def test_both_pools_hold_the_same_tokens_in_the_memory_that_the_weights_leave(kind):
    model, settings = toy_model(), toy_settings(speculative="draft", gpu_memory_utilization=1.0)
    weight_bytes = sum(each.nbytes for each in jax.tree.leaves(model.weights))
    draft_weight_bytes, token_bytes = 10 * BLOCK_BYTES, BLOCK_BYTES // BLOCK_SIZE // 2
    platform = kind(weight_bytes + 70 * BLOCK_BYTES)
    platform.in_use = weight_bytes + draft_weight_bytes

    num_tokens = drafter_host(model, platform, settings).pool_tokens(draft_weight_bytes, token_bytes)
    platform.in_use += num_tokens * token_bytes
    capacity = choose_capacity(model, platform, settings, draft_weight_bytes + num_tokens * token_bytes)
    assert num_tokens == capacity.num_blocks * BLOCK_SIZE == 40 * BLOCK_SIZE


def test_it_gets_one_ranks_shards_of_the_last_stage_and_a_pool_for_all_ranks():
    platform = ToyPlatform().across(jax.devices(), Parallelism(dp_ranks=2, stages=2, shards=2))
    model = windowed_toy_model((None, None), platform)
    settings = toy_settings(speculative="draft", kv_cache_tokens=40)
    host = drafter_host(model, platform, settings)
    assert host.devices == list(platform.meshes.stages[1].devices[0])
    assert host.pool_tokens(0, 1) == 80
    on_two_hosts = drafter_host(model, platform, dataclasses.replace(settings, nnodes=2))
    assert on_two_hosts.devices == host.devices[:1]
