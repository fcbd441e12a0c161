"""A follower repeats the leader's calls of `Device` and `Endpoint`, from messages with no device array."""

import dataclasses
import functools
import pickle
import shutil

import numpy as np
import pytest

from tercet.v1.worker_pb2 import TIER_DISK, TIER_HOST
from tercet_common.errors import StartupError
from tercet_worker.device import Device
from tercet_worker.kv_tiers.tiers import open_tiers
from tercet_worker.kv_transfer.block_copier import BlockCopier
from tercet_worker.kv_transfer.endpoint import Endpoint, open_transport
from tercet_worker.kv_transfer.parts import Placement
from tercet_worker.kv_transfer.staging import Staging
from tercet_worker.multi_host.endpoints import EndpointReceiver, FollowerEndpoints, LeadingEndpoint
from tercet_worker.multi_host.follower import own_credentials
from tercet_worker.multi_host.mirroring import CallReceiver, CallSender
from tercet_worker.replica import Replica
from tests.support.step_client import StepClient, new_sequence
from tests.support.tier_client import TierClient, hashes_of
from tests.support.toy_model import ToyPlatform, toy_model, toy_settings
from tests.worker.cases import (
    OPTIONS,
    PROMPT,
    assert_continues,
    expected_output,
    prefill,
    sequence_with,
    tokens_of,
)
from tests.worker.conftest import serving


async def test_a_follower_computes_the_same_and_keeps_only_what_the_leader_does(compiled):
    model, platform, devices, repeat, sizes = toy_model(), ToyPlatform(), [], [], []

    def send(method, details):
        message = pickle.dumps(details)
        assert b"jax" not in message
        repeat[0](method, pickle.loads(message))
        sizes.append(len(repeat[0].results))

    def make_device(capacity):
        devices.extend(Device(model, platform, capacity, compiled) for _ in range(2))
        repeat.append(CallReceiver(devices[1]))
        devices[0].mirror = CallSender(send)
        return devices[0]

    fingerprints = {"weights_fingerprint": "w", "tokenizer_fingerprint": "t"}
    async with serving(
        Replica(model, platform, toy_settings(), **fingerprints, make_device=make_device)
    ) as worker:
        client = await StepClient.connect(worker.channel)
        added = [sequence_with(1, PROMPT, OPTIONS[4], logprobs=2, prompt_logprobs=1)]
        results = [await client.step({1: len(PROMPT)}, added=added), *await client.decode([1], 40)]

    assert tokens_of(results)[1] == expected_output(PROMPT, 41, OPTIONS[4])
    np.testing.assert_array_equal(*(device.caches for device in devices))
    assert max(sizes) < 50  # Each of the 41 steps returned 12 arrays.


def two_hosts(compiled, placement, settings, of_follower):
    """Both hosts compute everything, whatever their placement says."""
    model, platform = toy_model(), ToyPlatform()
    receivers = []
    followers = FollowerEndpoints(lambda call: receivers[0](pickle.loads(pickle.dumps(call))), 1)

    def make_device(capacity):
        leader, follower = (Device(model, platform, capacity, compiled) for _ in range(2))
        leader.layout = follower.layout = dataclasses.replace(leader.layout, placements=(placement,))
        leader.mirror = CallSender(CallReceiver(follower))
        copier, staging = BlockCopier(follower), Staging(capacity.staging_blocks)
        tiers = open_tiers(copier, of_follower, "follower")

        def make_endpoint():
            endpoint = Endpoint(copier, open_transport(copier, "127.0.0.1", None), staging, tiers)
            endpoint._host = 1
            return endpoint

        receivers.append(EndpointReceiver(make_endpoint, functools.partial(followers.receive, 1)))
        return leader

    parts = {"make_device": make_device, "make_endpoint": functools.partial(LeadingEndpoint, followers)}
    return Replica(model, platform, settings, weights_fingerprint="w", tokenizer_fingerprint="t", **parts)


async def test_a_follower_sends_the_parts_that_it_holds_itself(compiled, client):
    placement = Placement(1, (0,), (1,))
    replica = two_hosts(compiled, placement, toy_settings(), toy_settings())
    async with serving(replica) as worker:
        source = await StepClient.connect(worker.channel)
        await prefill(source, new_sequence(1, PROMPT))
        offered = await source.offer(1, peer_placement=client.info.block_pools[0].placement)
        assert offered.address.startswith(",127.0.0.1:")
        pulled = await client.pull(
            offered, block_ids := client.take_blocks(3), peer_placement=placement.encode()
        )
        assert not pulled.error
        await assert_continues(client, 1, PROMPT, block_ids)

        offered.transfer_id, offered.address = 1, ",nowhere"
        assert "on host 1, 'nowhere' is not an IP" in (await source.pull(offered, [0])).error
        await source.close()


async def test_a_block_is_in_a_tier_only_while_every_host_has_its_part(compiled, tmp_path):
    disks = [tmp_path / "leader", tmp_path / "follower"]
    settings = [toy_settings(kv_offloading_size=2**-12, kv_offloading_dir=str(disk)) for disk in disks]
    placement, hashes = Placement(1, (0,), (0, 1)), hashes_of("a", 3)
    async with serving(two_hosts(compiled, placement, *settings)) as worker:
        client = await TierClient.open(worker.channel)
        await prefill(client, new_sequence(1, PROMPT))
        assert not (await client.save(client.blocks[1], hashes)).error
        assert client.held[TIER_HOST] == {*hashes}
        await client.until(lambda: client.held[TIER_DISK] == {*hashes})

    async with serving(two_hosts(compiled, placement, *settings)) as worker:
        client = await TierClient.open(worker.channel)
        assert client.held == {TIER_DISK: {*hashes}}
        block_ids = client.take_blocks(3)
        assert not (await client.restore(block_ids, hashes)).error
        await assert_continues(client, 1, PROMPT, block_ids)
        await client.touch(hashes)
        shutil.rmtree(disks[1])
        await client.until(lambda: not client.held[TIER_DISK])
        await client.write(open_tiers={"cache_epoch": 1})
        await client.until(lambda: client.report.cache_epoch == 1)
        assert not client.held[TIER_HOST]


def test_a_follower_finds_its_credentials_on_its_own_host(certificates, monkeypatch, tmp_path):
    settings = toy_settings(cell_tls_dir=str(certificates / "worker"))
    monkeypatch.delenv("TERCET_CELL_KEY", raising=False)
    assert own_credentials(settings, has_cell_key=False).certificates
    with pytest.raises(StartupError, match="started without TERCET_CELL_KEY"):
        own_credentials(settings, has_cell_key=True)
    monkeypatch.setenv("TERCET_CELL_KEY", "key")
    assert own_credentials(settings, has_cell_key=True).key == "key"
    with pytest.raises(StartupError, match=r"cannot read --cell-tls-dir.*--kv-transfer direct"):
        own_credentials(toy_settings(cell_tls_dir=str(tmp_path)), has_cell_key=True)
