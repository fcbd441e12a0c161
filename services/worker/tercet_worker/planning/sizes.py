"""What a device has to hold, by its arrays' shapes or by the compiler's analysis of a step."""

from typing import Any, NamedTuple

from jax.stages import Compiled

from tercet_platform import Platform
from tercet_platform.meshes import device_bytes
from tercet_runtime.execution.programs import compile_programs
from tercet_runtime.model import FlatWeights, Model
from tercet_worker.capacity import Capacity
from tercet_worker.kinds import HEADS
from tercet_worker.lora.banks import BankLayout
from tercet_worker.programs.catalog import lower_step
from tercet_worker.programs.features import lower_encode
from tercet_worker.shapes import DeviceShapes
from tercet_worker.sizing import block_bytes_by_stage, expert_exchange_bytes
from tercet_worker.step_memory import largest_step_alone, step_bytes


class Sizes(NamedTuple):
    """Sizes in bytes, each on the device where it is largest."""

    weights: int  # With any slots for adapters.
    block: tuple[int, ...]  # For each cache group.
    scratch: int = 0  # All else: temporaries, results in flight, the sampler's state and code.
    exchange: int = 0  # The part of that in which data-parallel ranks send tokens to each other's experts.
    features: int = 0  # The encoder cache, and any room for prompt embeddings.
    step_scratch: int = 0  # What a worker keeps free for the forward pass, if its platform asks for that.
    tower_scratch: int = 0  # What a worker keeps free for the tower's activations. It is part of `scratch`.


def by_shapes(model: Model, platform: Platform, capacity: Capacity) -> Sizes:
    banks = BankLayout(model, platform.meshes, capacity.lora).bytes_by_stage()
    weights = max(device_bytes(own) + bank for own, bank in zip(model.weights_by_stage, banks, strict=True))
    block = _most_of_each(block_bytes_by_stage(model, platform, capacity.block_size))
    exchange = expert_exchange_bytes(model, platform, capacity, platform.meshes.parallelism)
    return Sizes(weights, block, exchange=exchange, **_of_features(capacity))


def tower_bytes(model: Model) -> int:
    """The part of the first stage's weights that is the vision tower's."""
    prefixes = tuple(f"{layer}." for layer in model.tower.layers) if model.tower else ()
    named = model.weights.matrices | model.weights.tensors
    return device_bytes(weight for name, weight in named.items() if f"{name}.".startswith(prefixes))


def by_compiler(model: Model, platform: Platform, capacity: Capacity) -> Sizes:
    """Compiles the largest step."""
    tokens, num_buckets = capacity.token_buckets[-1], len(capacity.token_buckets)
    capacity = largest_step_alone(capacity)
    shapes = DeviceShapes(model, platform, capacity)
    largest_view = capacity.features.view_buckets[-1:] if capacity.features else ()
    programs = compile_programs(
        [*lower_step(shapes, tokens), *(lower_encode(shapes, each) for each in largest_view)]
    )

    stages = [program for key, program in programs.items() if key.name == "forward"]
    analyses = [_analysis(program) for program in programs.values()]
    results = sum(each.output_size_in_bytes - each.alias_size_in_bytes for each in analyses)
    code = sum(each.generated_code_size_in_bytes for each in analyses)
    # The compiler may pad the cache, of which it gives only the total.
    block_bytes = [
        [size * _analysis(program).alias_size_in_bytes // device_bytes(shapes.cache(stage)) for size in own]
        for stage, (program, own) in enumerate(
            zip(stages, block_bytes_by_stage(model, platform, capacity.block_size), strict=True)
        )
    ]
    of_features = _of_features(capacity)
    first, *later = map(_weight_bytes, stages, model.weights_by_stage)
    return Sizes(
        weights=max([first - of_features["features"], *later]),  # The feature array is an argument too.
        block=_most_of_each(block_bytes),
        scratch=max(each.temp_size_in_bytes for each in analyses)
        + results * capacity.max_steps_in_flight
        + device_bytes([HEADS[model.head_kind].state_shapes(shapes)])
        + code * num_buckets,
        exchange=expert_exchange_bytes(model, platform, capacity, platform.meshes.parallelism),
        step_scratch=step_bytes(stages, capacity) if platform.reserves_step_memory else 0,
        **of_features,
    )


def _of_features(capacity: Capacity) -> dict[str, int]:
    sizes = capacity.features
    return {
        "features": sizes.array_bytes if sizes else 0,
        "tower_scratch": sizes.scratch_bytes if sizes else 0,
    }


def _most_of_each(by_stage: list[list[int]]) -> tuple[int, ...]:
    return tuple(map(max, zip(*by_stage, strict=True)))


def _weight_bytes(forward: Compiled, weights: FlatWeights) -> int:
    """The size of a stage's arguments without its cache, plus unread weights such as an LM head's."""
    (taken, *_), _ = forward.input_shardings
    unread = device_bytes(weight for weight, sharding in zip(weights, taken, strict=True) if sharding is None)
    analysis = _analysis(forward)
    return int(analysis.argument_size_in_bytes - analysis.alias_size_in_bytes + unread)


def _analysis(program: Compiled) -> Any:
    return program.memory_analysis()
