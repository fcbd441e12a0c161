"""The programs that fill the feature array (`inputs/feature_sizes.py`), and how the forward pass reads it.

A filling program is (weights, the array, inputs) -> the array, which it changes in place.
"""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from tercet_platform.meshes import BY_DP_RANK, lower_zeros, part_of, specs_of
from tercet_runtime import pipeline_stages
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey, lower
from tercet_runtime.model import FlatWeights
from tercet_runtime.vision.tower import Features
from tercet_worker.shapes import DeviceShapes

logger = logging.getLogger(__name__)


class FeatureInputs(NamedTuple):
    """One more argument of the forward pass, for a model that takes features."""

    array: Any  # None on the stages after the first.
    # [2, T]: each token's row of the array plus one, or 0 if it keeps its embedding; and its `key_ends`.
    sources: Any

    def read(self) -> Features:
        rows, key_ends = self.sources
        return Features(self.array[jnp.maximum(rows - 1, 0)], rows > 0, key_ends)


def feature_inputs(shapes: DeviceShapes, tokens: int, stage: int) -> list[FeatureInputs]:
    """The shapes of that argument, in a list that is empty for any other model."""
    if not shapes.capacity.features:
        return []
    return [FeatureInputs(None if stage else _array(shapes), shapes.sent_rows(2, tokens, stage=stage))]


def feature_parts(shapes: DeviceShapes, tokens: int) -> list[FeatureInputs]:
    """The same, as one device of the first stage has it."""
    sources = jax.ShapeDtypeStruct((2, tokens), jnp.int32)
    return [FeatureInputs(part_of(each.array), sources) for each in feature_inputs(shapes, tokens, 0)]


def lower_features(shapes: DeviceShapes) -> Iterator[LoweredProgram]:
    if (sizes := shapes.capacity.features) is None:
        return
    yield ProgramKey("features", stage=0), lower_zeros(_array(shapes))
    for number, bucket in enumerate(sizes.view_buckets, 1):
        logger.info("Compiling the tower, %d/%d: views of %d tokens", number, len(sizes.view_buckets), bucket)
        yield lower_encode(shapes, bucket)
    for tokens in shapes.capacity.token_buckets if sizes.num_embeds_rows else ():
        values = jax.ShapeDtypeStruct((tokens, shapes.model.hidden_size), shapes.platform.dtype)
        store = partial(_store_embeds, sizes.first_embeds_row)
        yield _lower_fill(
            shapes,
            ProgramKey("embed", tokens, 0),
            store,
            [None] * len(shapes.model.weights_by_stage[0]),
            values,
        )


def view_parts(shapes: DeviceShapes, bucket: int) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of the tower's inputs on one device."""
    assert shapes.model.tower
    arrays = shapes.model.tower.views.padded(None, bucket, shapes.platform.dtype)
    return {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in arrays.items()}


def lower_encode(shapes: DeviceShapes, bucket: int) -> LoweredProgram:
    """Lower a program that encodes one view for each rank, into the rows that it is given."""
    model, view = shapes.model, view_parts(shapes, bucket)
    weight_parts, structure = jax.tree.flatten(jax.tree.map(part_of, model.weights))

    def tower(flat: FlatWeights, inputs: dict[str, jax.Array]) -> jax.Array:
        assert model.encode
        return model.encode(jax.tree.unflatten(structure, flat), inputs)

    (traced,) = shapes.platform.meshes.as_one_device(lambda: pipeline_stages.split(tower, weight_parts, view))

    def encode(flat: FlatWeights, array: jax.Array, inputs: tuple[Any, jax.Array]) -> jax.Array:
        arrays, rows = inputs
        (features,), _ = traced.run([*flat, *jax.tree.leaves(arrays)], [])
        return array.at[rows].set(
            features.astype(array.dtype), mode="drop"
        )  # Padding lies past the last row.

    read = set(traced.arguments)
    weights = [leaf if index in read else None for index, leaf in enumerate(model.weights_by_stage[0])]
    inputs = view, jax.ShapeDtypeStruct((bucket,), jnp.int32)
    return _lower_fill(shapes, ProgramKey("encode", bucket, 0), encode, weights, inputs)


def _store_embeds(first_row: int, _: FlatWeights, array: jax.Array, values: jax.Array) -> jax.Array:
    """Any further columns stay zero, so that prompt embeddings add nothing to the later layers."""
    return jax.lax.dynamic_update_slice(array, values, (first_row, 0))


def _lower_fill(
    shapes: DeviceShapes, key: ProgramKey, function: Any, weights: FlatWeights, parts: Any
) -> LoweredProgram:
    def sent(part: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return shapes.array(
            (shapes.capacity.num_dp_ranks * part.shape[0], *part.shape[1:]), part.dtype, stage=0
        )

    arguments = weights, _array(shapes), jax.tree.map(sent, parts)
    specs = (specs_of(weights), BY_DP_RANK, BY_DP_RANK), BY_DP_RANK
    return lower(shapes.platform, key, function, arguments, specs, donate=1)


def _array(shapes: DeviceShapes) -> jax.ShapeDtypeStruct:
    sizes = shapes.capacity.features
    assert sizes
    return shapes.array((sizes.num_rows, sizes.width), shapes.platform.dtype, BY_DP_RANK, stage=0)
