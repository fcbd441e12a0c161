"""Takes a slice's step as far as JAX goes with no compiler, which is to Mosaic or Triton for its kernels.

On the way, tokamax's tuners choose each kernel's tiles, and its checks see our arguments.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractMesh

from tercet_common.errors import StartupError
from tercet_kernels.gpu.cards import CARDS
from tercet_kernels.lora import LoraBank
from tercet_kernels.simulation.tpu_interpreter import DEVICE_KINDS, TpuInterpreter
from tercet_platform import Platform
from tercet_platform.meshes import WHOLE, part_of
from tercet_runtime.model import FlatWeights, KVCache, Model
from tercet_worker.capacity import Capacity
from tercet_worker.input_batch import forward_packing
from tercet_worker.planning.devices import lowering_for
from tercet_worker.planning.kernel_memory import check_kernel_memory, kernel_calls, kernel_name
from tercet_worker.planning.slices import GpuKind, Slice
from tercet_worker.programs.features import FeatureInputs, feature_parts, view_parts
from tercet_worker.programs.forward import ForwardPass, unpack
from tercet_worker.shapes import DeviceShapes

logger = logging.getLogger(__name__)

_KERNEL_NAME = re.compile(r'@tpu_custom_call.*kernel_name = "([^"]*)"')


def lower_kernels(model: Model, platform: Platform, capacity: Capacity, target: Slice) -> list[str]:
    """Lower the largest and the smallest step, and so for any tower. Return their Pallas kernels' names."""
    logger.info("Lowering steps for %s", target.name)
    shapes, mesh = DeviceShapes(model, platform, capacity), abstract_mesh(platform, target)
    view_buckets, names = capacity.features.view_buckets if capacity.features else (), set()
    programs = ("A step", trace_step, capacity.token_buckets), ("An image", _trace_tower, view_buckets)
    lower = _lower_for_gpu if target.is_gpu else _lower_for_tpu
    for subject, trace, buckets in programs:
        for tokens in {*buckets[-1:], *buckets[:1]}:
            try:
                with jax.sharding.use_abstract_mesh(mesh), lowering_for(target):
                    names.update(lower(trace(shapes, mesh, tokens)))
            except Exception as error:  # JAX, Pallas and tokamax refuse with errors of many kinds.
                raise StartupError(
                    f"{subject} of {tokens:,} tokens cannot run on {target.with_article}: {error}"
                ) from error
    return sorted(names)


def abstract_mesh(platform: Platform, target: Slice) -> AbstractMesh:
    """A stage's mesh, on the target's kind of device."""
    mesh, chip = platform.meshes.stages[0], target.chip
    if isinstance(chip, GpuKind):
        device = CARDS[chip.name].abstract_device
    else:
        device = TpuInterpreter(DEVICE_KINDS[pltpu.ChipVersion(chip.version)]).device
    return AbstractMesh(mesh.axis_sizes, mesh.axis_names, mesh.axis_types, abstract_device=device)


def _lower_for_tpu(traced: jax.stages.Traced) -> list[str]:
    check_kernel_memory(traced.jaxpr.jaxpr, pltpu.get_tpu_info())
    return _KERNEL_NAME.findall(traced.lower(lowering_platforms=("tpu",)).as_text())


def _lower_for_gpu(traced: jax.stages.Traced) -> list[str]:
    traced.lower(lowering_platforms=("cuda",))
    return list(map(kernel_name, kernel_calls(traced.jaxpr.jaxpr)))


def _trace_tower(shapes: DeviceShapes, mesh: AbstractMesh, features: int) -> jax.stages.Traced:
    assert shapes.model.encode
    weights = jax.tree.map(part_of, shapes.model.weights)
    return _trace(shapes.model.encode, mesh, weights, view_parts(shapes, features))


def trace_step(shapes: DeviceShapes, mesh: AbstractMesh, tokens: int) -> jax.stages.Traced:
    """Trace one device's forward pass, through the layers of all stages."""
    forward, packing = ForwardPass(shapes), forward_packing(shapes.capacity, tokens)

    def step(
        flat: FlatWeights, cache: KVCache, packed: jax.Array, banks: list[LoraBank], *features: FeatureInputs
    ) -> tuple[jax.Array, KVCache]:
        return forward.hidden_states(flat, cache, *unpack(packing, packed), banks, *features)

    parts = (
        list(map(part_of, jax.tree.leaves(shapes.model.weights))),
        [part_of(layer) for stage in range(shapes.capacity.num_stages) for layer in shapes.cache(stage)],
        jax.ShapeDtypeStruct((packing.size,), jnp.int32),
        shapes.bank_layout.parts(),
    )
    return _trace(step, mesh, *parts, *feature_parts(shapes, tokens), donate=(1,))


def _trace(
    function: Callable[..., Any], mesh: AbstractMesh, *parts: Any, donate: tuple[int, ...] = ()
) -> jax.stages.Traced:
    on_each = jax.shard_map(function, mesh=mesh, in_specs=WHOLE, out_specs=WHOLE, check_vma=False)
    return jax.jit(on_each, donate_argnums=donate).trace(*parts)
