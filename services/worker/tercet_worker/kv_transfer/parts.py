"""Divides a block into parts that each lie on one device at both ends of a transfer, and routes them.

A transport moves whole arrays, and programs are compiled before any peer is known. So a part is one key/value
head, which suits any number of tensor shards. It has all of a stage's layers that are alike, since each array
has a cost. Only between replicas with unequal stages does it have a single layer.
"""

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self

from tercet.v1 import worker_pb2

if TYPE_CHECKING:
    from tercet_worker.shapes import DeviceShapes


class Placement(NamedTuple):
    """Which devices hold a data-parallel rank's blocks: worker.proto's KVPlacement."""

    num_shards: int
    layer_stages: tuple[int, ...]
    hosts: tuple[int, ...]  # For each stage in turn, each shard's.

    @classmethod
    def decode(cls, message: worker_pb2.KVPlacement) -> Self:
        return cls(message.num_shards, tuple(message.layer_stages), tuple(message.hosts))

    def encode(self) -> worker_pb2.KVPlacement:
        return worker_pb2.KVPlacement(**self._asdict())

    def moves_by_layer(self, peer: "Placement") -> bool:
        return self.layer_stages != peer.layer_stages


class LayerFormat(NamedTuple):
    """What one layer's blocks are like, on any mesh. Layers with equal formats can share an array."""

    group: int
    num_heads: int  # In all shards together.
    head_dim: int  # This and the shape are a `TransferHead`.
    shape: tuple[int, ...]


class Part(NamedTuple):
    layers: tuple[int, ...]  # Indices into the model's `attention_layers`.
    head: int


class Route(NamedTuple):
    part: Part
    source_host: int
    target_host: int


@dataclass(frozen=True, eq=False)
class CacheLayout:
    """A model's layers, and where this replica holds them."""

    layers: tuple[LayerFormat, ...]
    placements: tuple[Placement, ...]  # For each data-parallel rank.

    @classmethod
    def of(cls, shapes: "DeviceShapes") -> Self:
        """It traces nothing, so a warm start can call it."""
        platform, capacity, layers = shapes.platform, shapes.capacity, shapes.model.attention_layers
        formats = [
            LayerFormat(
                capacity.group_of(layer),
                layer.state.num_transfer_heads(layer, platform),
                *layer.state.transfer_head(layer, platform, capacity.block_size),
            )
            for layer in layers
        ]
        meshes = platform.meshes
        placements = [
            Placement(
                meshes.parallelism.shards,
                tuple(layer.stage for layer in layers),
                tuple(device.process_index for mesh in meshes.stages for device in mesh.devices[dp_rank]),
            )
            for dp_rank in range(meshes.parallelism.dp_ranks)
        ]
        return cls(tuple(formats), tuple(placements))

    @property
    def tier_ranks(self) -> list[int]:
        """For each data-parallel rank, the first that lies on the same hosts, and so shares its tiers."""
        return list(map(self.placements.index, self.placements))

    def runs(self, placement: Placement, stage: int, group: int, *, by_layer: bool) -> list[tuple[int, ...]]:
        """The layers of each of the parts that a stage holds of a KV cache group."""
        runs: defaultdict[LayerFormat | int, list[int]] = defaultdict(list)
        for index, layer in enumerate(self.layers):
            if (placement.layer_stages[index], layer.group) == (stage, group):
                runs[index if by_layer else layer].append(index)
        return list(map(tuple, runs.values()))

    def heads(self, run: tuple[int, ...], shard: int, num_shards: int) -> range:
        """The heads that a tensor shard holds of some layers."""
        total = self.layers[run[0]].num_heads
        first = shard * total // num_shards
        return range(first, first + max(1, total // num_shards))

    def parts(
        self, placement: Placement, stage: int, shard: int, group: int, *, by_layer: bool
    ) -> list[Part]:
        """The parts that one device holds, in the order of its programs' arrays."""
        return [
            Part(run, head)
            for run in self.runs(placement, stage, group, by_layer=by_layer)
            for head in self.heads(run, shard, placement.num_shards)
        ]


@functools.lru_cache(maxsize=256)
def routes(layout: CacheLayout, source: Placement, target: Placement, group: int) -> list[Route]:
    """Each part goes once to each host that needs it. Hosts that hold copies of it share the sending."""
    by_layer = source.moves_by_layer(target)
    senders = _hosts_by_part(layout, source, group, by_layer)
    return [
        Route(part, senders[part][host % len(senders[part])], host)
        for part, hosts in _hosts_by_part(layout, target, group, by_layer).items()
        for host in hosts
    ]


def _hosts_by_part(
    layout: CacheLayout, placement: Placement, group: int, by_layer: bool
) -> dict[Part, list[int]]:
    holders = defaultdict(set)
    for index, host in enumerate(placement.hosts):
        stage, shard = divmod(index, placement.num_shards)
        for part in layout.parts(placement, stage, shard, group, by_layer=by_layer):
            holders[part].add(host)
    return {part: sorted(hosts) for part, hosts in holders.items()}
