"""From a way to build a model to one shard of it, and the source of all shards' weights."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from tercet_runtime.adapter import conversion, recording, weights
from tercet_runtime.adapter.arrays import as_tensor
from tercet_runtime.adapter.construction import BuiltModel
from tercet_runtime.adapter.conversion import Converted
from tercet_runtime.adapter.matrices import parameter_name
from tercet_runtime.checkpoint import Checkpoint, check_fit
from tercet_runtime.model import Model
from tercet_runtime.packings import HostArray
from tercet_runtime.placement import Placed, Placement
from tercet_runtime.platforms import Platform
from tercet_runtime.platforms.host_memory import host_memory
from tercet_runtime.recipe import Assembly, Recipe
from tercet_runtime.tensors import read_tensors

type Build = Callable[[int], BuiltModel]  # Takes the number of shards, and builds one of them.


class Source(NamedTuple):
    """Whole weights: those that the host has, and how to make the rest from the checkpoint."""

    arrays: dict[str, HostArray]
    assemblies: dict[str, Assembly]
    placement: Placement

    @property
    def recipe(self) -> Recipe | None:
        return Recipe(self.assemblies, self.arrays, self.placement) if self.assemblies else None

    def placed_by(self, placement: Placement) -> Self:
        return self._replace(placement=placement)

    def load(self, checkpoint: Checkpoint, platform: Platform) -> Placed:
        if self.recipe:
            return self.recipe.follow(checkpoint.tensors, platform)
        # Each is let go once it is placed.
        return self.placement.place(((name, self.arrays.pop(name)) for name in list(self.arrays)), platform)


def prepare(
    build: Build, checkpoint: Checkpoint, platform: Platform, *, seed: int = 0, one_by_one: bool = False
) -> tuple[Converted, Source]:
    """A checkpoint that was read without tensors is given random weights."""
    num_shards = platform.meshes.parallelism.shards
    built = build(num_shards) if num_shards > 1 else None  # First, since it may be refused.
    filled, assemblies = _fill(build, checkpoint, platform, seed, one_by_one)
    if built:
        conversion.follow_loader(built, filled)
    shard = whole = conversion.convert(filled, platform)
    if built:
        conversion.check_cuts(shard := conversion.convert(built, platform), whole)
    parameters = {name: parameter_name(name, whole.placement.matrices) for name in whole.arrays}
    assembled = {name: assemblies[own] for name, own in parameters.items() if own in assemblies}
    if not assembled:
        return shard, Source(whole.arrays, {}, shard.placement)
    tables = {name: array for name, array in whole.arrays.items() if name not in assembled}
    return shard, Source(tables, assembled, shard.placement)


def staged(shard: Converted, model: Model, platform: Platform) -> Placement:
    if platform.meshes.parallelism.stages == 1:
        return shard.placement
    abstract = shard.placement.describe(shard.arrays.items(), platform).weights
    return shard.placement.staged_for(dataclasses.replace(model, weights=abstract), platform)


def _fill(
    build: Build, checkpoint: Checkpoint, platform: Platform, seed: int, one_by_one: bool
) -> tuple[BuiltModel, dict[str, Assembly]]:
    """The whole model. It is filled only if copies from the checkpoint cannot stand for its parameters."""

    def load(built: BuiltModel, tensors: Iterator[weights.NamedTensor]) -> None:
        weights.fill_from_tensors(
            built.module, built.config, ([each] for each in tensors) if one_by_one else [tensors]
        )

    if checkpoint.tensors:
        built = build(1)
        with recording.Recorder(built.module, checkpoint.tensors) as recorder:
            load(built, recorder.read())
        if assemblies := recorder.assemblies():
            return built, assemblies
    built = build(1)
    total, parallelism = sum(each.nbytes for each in built.module.parameters()), platform.meshes.parallelism
    check_fit(total, host_memory().free_bytes)
    check_fit(total // (parallelism.shards * parallelism.stages), platform.free_memory_bytes())
    if checkpoint.tensors:
        load(built, ((name, as_tensor(array)) for name, array in read_tensors(checkpoint.tensors)))
    else:
        weights.fill_randomly(built.module, seed)
    return built, {}
