"""Where each weight goes: which part of it to each device, and to which pipeline stages."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from tercet_kernels.layout import TokenLayout
from tercet_kernels.quantized import Quantized
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_platform.meshes import BY_DEVICE, BY_SHARD, WHOLE, Meshes, part_of
from tercet_runtime import pipeline_stages as stages
from tercet_runtime.kv_cache import choose_block_size, kv_cache_shapes
from tercet_runtime.model import FlatWeights, Model, ModuleWeights
from tercet_runtime.vision.tower import Features
from tercet_runtime.weight_packing import HostArray, HostWeight, Split, pack

type NamedArrays = Iterable[tuple[str, HostWeight]]
type Quantize = Callable[[Scheme, HostArray], Quantized]  # `Scheme.quantize`, or a cache in front of it.


class ShardSpec(NamedTuple):
    """How a weight is sharded: each shard joins its ranges of one axis, or holds zeros if it has none."""

    axis: int
    ranges: tuple[tuple[range, ...], ...]  # For each shard.
    # How many data-parallel ranks divide the weight, which only experts do. `ranges` has each one's in turn.
    dp_ranks: int = 1

    def local_shards(self, meshes: Meshes) -> list[int]:
        """Return the index in `ranges` for each of this host's devices in a stage."""
        shards = meshes.parallelism.shards
        return [rank % self.dp_ranks * shards + shard for rank, shard in meshes.local_places]

    def take(self, whole: HostWeight, shard: int) -> HostWeight:
        if not isinstance(whole, Quantized):
            return self._take(whole, shard)
        if self.axis < len(whole.shape) - 1:
            return whole.map(functools.partial(self._take, shard=shard))
        # A quantization group that spans two shards is divided first, and each part keeps its scale.
        size = math.gcd(
            whole.group_size,
            *(edge for own in self.ranges for each in own for edge in (each.start, each.stop)),
        )
        ranges = tuple(
            tuple(range(each.start // size, each.stop // size) for each in own) for own in self.ranges
        )
        by_group = (
            whole.regrouped(size)
            ._replace(codes=None)
            .map(functools.partial(ShardSpec(self.axis, ranges)._take, shard=shard))
        )
        return by_group._replace(codes=self._take(whole.codes, shard))

    def _take(self, whole: HostArray, shard: int) -> HostArray:
        rows = whole.swapaxes(0, self.axis)
        parts = [rows[each.start : each.stop].swapaxes(0, self.axis) for each in self.ranges[shard]]
        return np.concatenate(parts, self.axis) if parts else np.zeros_like(whole)

    @property
    def whole_size(self) -> int:
        return max(each.stop for own in self.ranges for each in own)


class PlacedWeights(NamedTuple):
    """Weights on their devices, as the fields of `Model` with these names."""

    weights: ModuleWeights
    stage_weights: tuple[FlatWeights, ...]


@dataclass(frozen=True)
class WeightPlacement:
    """How each weight is packed, sharded, staged and quantized, by its name in `ModuleWeights`."""

    matrices: Mapping[str, Split | None]  # The weights that are packed.
    shard_specs: Mapping[str, ShardSpec]  # Other weights are replicated.
    stages: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # Others are on stage 0.
    # What each shard of these matrices is rounded to, unless it arrives quantized.
    schemes: Mapping[str, Scheme] = field(default_factory=dict)

    def place(self, arrays: NamedArrays, platform: Platform, quantize: Quantize) -> PlacedWeights:
        """Put unsharded arrays on the devices. Each is placed before the next is read."""
        meshes = platform.meshes

        def own_shards(spec: ShardSpec) -> list[int]:
            return sorted(set(spec.local_shards(meshes)))

        def put(stage: int, spec: ShardSpec | None, *parts: HostArray) -> jax.Array:
            if spec is None:
                return meshes.place(parts[0], stage).block_until_ready()
            by_shard = dict(zip(own_shards(spec), parts, strict=True))
            by_device = [by_shard[shard] for shard in spec.local_shards(meshes)]
            return meshes.place_parts(by_device, _partition(spec), stage).block_until_ready()

        def parts_of(name: str, whole: HostWeight) -> Iterable[HostWeight]:
            spec, scheme = self.shard_specs.get(name), self.schemes.get(name)
            for part in (spec.take(whole, shard) for shard in own_shards(spec)) if spec else [whole]:
                yield quantize(scheme, part) if scheme and not isinstance(part, Quantized) else part

        packed = (
            (name, [self._pack(name, part, platform) for part in parts_of(name, whole)])
            for name, whole in arrays
        )
        return self._put_all(packed, platform, put)

    def describe(self, arrays: Iterable[tuple[str, HostArray]], platform: Platform) -> PlacedWeights:
        """Return a ShapeDtypeStruct for each weight, given arrays of one tensor shard's shapes."""

        def put(stage: int, spec: ShardSpec | None, part: HostArray) -> jax.ShapeDtypeStruct:
            return platform.meshes.describe(part, _partition(spec), stage)

        packed: dict[Hashable, Any] = {}  # Packing takes time, and most layers are alike.

        def held(name: str, part: HostArray) -> Any:
            if spec := self.shard_specs.get(name):
                part = part[: len(part) // spec.dp_ranks]
            scheme = self.schemes.get(name)
            kind = part.shape, part.dtype, scheme, name in self.matrices, self.matrices.get(name)
            if kind not in packed:
                packed[kind] = self._pack(name, scheme.blank(part.shape) if scheme else part, platform)
            return packed[kind]

        return self._put_all(((name, [held(name, part)]) for name, part in arrays), platform, put)

    def staged_for(self, model: Model, platform: Platform) -> Self:
        """Trace a small step, and return a placement that puts each weight on the stages that read it."""
        weights = jax.tree.map(part_of, model.weights)
        names = [path[1].key for path, _ in jax.tree.leaves_with_path(weights)]
        tokens = platform.token_buckets(1)[0]
        block_size = choose_block_size(platform, model.attention_layers, model.max_model_len, tokens)
        num_blocks = -(-model.max_model_len // block_size)
        cache = [
            part_of(each)
            for each in kv_cache_shapes(platform, model.attention_layers, num_blocks, block_size)
        ]
        shapes = (tokens,), (tokens + 1,), (tokens,), (tokens, num_blocks), (), (), ()
        layout = TokenLayout._make(
            [*(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes), None, None, None]
        )

        def step(weights: ModuleWeights, cache: list[jax.Array], layout: TokenLayout, options: Any) -> Any:
            hidden, cache = model.forward(weights, cache, layout.positions, layout, **options)
            return model.logits(weights, hidden, layout.num_tokens), cache

        variants: list[dict[str, Features]] = [{}]
        if (
            model.tower
        ):  # Features that enter a later layer can keep a matmul from fusing into the next stage.
            variants.append({"features": Features.shapes(tokens, model.tower.feature_size, platform.dtype)})
        readers = defaultdict(set)
        for options in variants:
            split = functools.partial(stages.split, step, weights, cache, layout, options)
            for index, stage in enumerate(platform.meshes.as_one_device(split)):
                for argument in stage.arguments:
                    if argument < len(names):
                        readers[names[argument]].add(index)
        return dataclasses.replace(self, stages={name: tuple(sorted(own)) for name, own in readers.items()})

    def _pack(self, name: str, part: HostWeight, platform: Platform) -> Any:
        return pack(part, self.matrices[name], platform) if name in self.matrices else part

    def _put_all(
        self, arrays: Iterable[tuple[str, list[Any]]], platform: Platform, put: Callable[..., Any]
    ) -> PlacedWeights:
        merged, by_stage = ModuleWeights({}, {}), [ModuleWeights({}, {}) for _ in platform.meshes.stages]
        for name, packed in arrays:
            is_matrix = name in self.matrices
            for stage in self.stages.get(name, (0,)):
                weight = jax.tree.map(functools.partial(put, stage, self.shard_specs.get(name)), *packed)
                for weights in (merged, by_stage[stage]):
                    (weights.matrices if is_matrix else weights.tensors).setdefault(name, weight)
        paths = [path for path, _ in jax.tree.leaves_with_path(merged)]
        return PlacedWeights(
            merged, tuple(list(map(dict(jax.tree.leaves_with_path(own)).get, paths)) for own in by_stage)
        )


def _partition(spec: ShardSpec | None) -> PartitionSpec:
    if spec is None:
        return WHOLE
    return BY_DEVICE if spec.dp_ranks > 1 else BY_SHARD
