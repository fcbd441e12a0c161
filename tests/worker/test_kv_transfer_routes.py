"""Which host sends which part to which, for replicas on several."""

from collections import Counter

import pytest

from tercet_worker.kv_transfer.parts import CacheLayout, LayerFormat, Part, Placement, routes

LAYERS = 6


def layout_of(num_heads):
    return CacheLayout((LayerFormat(0, num_heads, 128, (16, 128)),) * LAYERS, ())


def placement(shards, stages=1, hosts=1, first_host=0):
    """Every stage spans all of the rank's hosts."""
    layer_stages = tuple(layer * stages // LAYERS for layer in range(LAYERS))
    return Placement(
        shards, layer_stages, tuple(first_host + each * hosts // shards for each in range(shards)) * stages
    )


def held(own, num_heads):
    """Each (host, layer, head), worked out from the shards' shares of the heads."""
    return {
        (own.hosts[stage * own.num_shards + shard], layer, head)
        for layer, stage in enumerate(own.layer_stages)
        for shard in range(own.num_shards)
        for head in range(num_heads)
        if shard * num_heads < (head + 1) * own.num_shards and head * own.num_shards < (shard + 1) * num_heads
    }


PLACEMENTS = [placement(1), placement(8, hosts=2, first_host=2), placement(16, 2, 4), placement(4, 3, 2)]


@pytest.mark.parametrize("num_heads", [1, 8])
@pytest.mark.parametrize("source", PLACEMENTS)
@pytest.mark.parametrize("target", PLACEMENTS)
def test_each_host_gets_what_it_holds_once_and_from_a_host_that_has_it(num_heads, source, target):
    found = routes(layout_of(num_heads), source, target, 0)
    moves = [(route, layer, route.part.head) for route in found for layer in route.part.layers]
    assert Counter((route.target_host, *rest) for route, *rest in moves) == Counter(held(target, num_heads))
    assert {(route.source_host, *rest) for route, *rest in moves} <= held(source, num_heads)


def test_equal_stages_move_all_their_layers_in_one_array_for_each_head():
    found = routes(layout_of(2), placement(1, 2), placement(2, 2), 0)
    assert [route.part for route in found] == [
        Part(run, head) for run in ((0, 1, 2), (3, 4, 5)) for head in (0, 1)
    ]


def test_hosts_with_copies_of_a_latent_share_the_sending():
    spread = placement(16, hosts=4)
    found = routes(layout_of(1), spread, spread, 0)
    assert [(route.source_host, route.target_host) for route in found] == [(host, host) for host in range(4)]
