"""The programs that run the model's forward pass, whole or in pipeline stages.

They take weights as a flat list, with None for each array that they do not read. Dispatch pays for every
node and array among a call's arguments, read or not, and it pays on every step.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tercet_kernels.layout import TokenLayout
from tercet_kernels.lora import LoraBank
from tercet_platform.meshes import BY_DEVICE, BY_DP_RANK, BY_SHARD, WHOLE, part_of, specs_of
from tercet_runtime import pipeline_stages
from tercet_runtime.execution.packing import Packing
from tercet_runtime.execution.programs import LoweredProgram, ProgramKey, lower
from tercet_runtime.model import FlatWeights, KVCache, Weights
from tercet_worker.input_batch import forward_packing
from tercet_worker.lora.banks import Banks
from tercet_worker.programs.features import FeatureInputs, feature_inputs, feature_parts
from tercet_worker.shapes import DeviceShapes


class ForwardPass:
    """A stage is (weights, cache, received, packed input, banks) -> (sent, cache).

    A lone stage receives the tokens that were sampled last. The first of several receives nothing.
    The last sends hidden states. If the model takes features, a stage also takes `FeatureInputs`.
    """

    def __init__(self, shapes: DeviceShapes) -> None:
        self.shapes = shapes
        self.model = model = shapes.model
        self._platform = shapes.platform
        self._capacity = shapes.capacity
        self._banks = shapes.bank_layout
        self._weights = model.weights_by_stage
        self._weight_parts, self._structure = jax.tree.flatten(jax.tree.map(part_of, model.weights))
        # A drafter is sent the hidden states of any rank, from one host.
        self._hidden_spec = WHOLE if model.hidden_layer_ids else BY_DP_RANK
        # Experts that serve several ranks take their tokens in a loop of passes.
        self._has_expert_loops = shapes.platform.meshes.parallelism.expert_ranks(model.num_experts) > 1

    def lower(self, tokens: int) -> Generator[LoweredProgram, None, jax.ShapeDtypeStruct]:
        """Yield each stage's program for a token bucket, and return the shape of the hidden states."""
        packing = forward_packing(self._capacity, tokens)
        steps = self._lone_stage(packing) if self._capacity.num_stages == 1 else self._pipeline(packing)
        for stage, (function, received) in enumerate(steps):
            weights, cache = self._weights[stage], self.shapes.cache(stage)
            packed, banks = self.shapes.sent_rows(packing.size, stage=stage), self._banks.shapes(stage)
            sent_spec = self._hidden_spec if stage == len(steps) - 1 else BY_DEVICE
            features = feature_inputs(self.shapes, tokens, stage)
            key, lowered = lower(
                self._platform,
                ProgramKey("forward", tokens, stage),
                function,
                (weights, cache, received, packed, banks, *features),
                (
                    (
                        specs_of(weights),
                        BY_DEVICE,
                        specs_of(received),
                        BY_DP_RANK,
                        BY_SHARD,
                        *[BY_DP_RANK] * len(features),
                    ),
                    (sent_spec, BY_DEVICE),
                ),
                donate=1,
                options=self._platform.loop_compiler_options if self._has_expert_loops else None,
            )
            yield key, lowered
        (hidden, _), _ = lowered.out_info
        copies = self._capacity.num_dp_ranks if self._hidden_spec == WHOLE else 1
        return self.shapes.array((copies * tokens, hidden.shape[1]), hidden.dtype, self._hidden_spec)

    def _lone_stage(self, packing: Packing) -> list[tuple[Any, Any]]:
        def forward(
            flat: FlatWeights,
            cache: KVCache,
            last_tokens: jax.Array,
            packed: jax.Array,
            banks: list[LoraBank],
            *features: FeatureInputs,
        ) -> tuple[jax.Array, KVCache]:
            token_ids, layout, lora_slots = unpack(packing, packed)
            token_ids = with_sampled(token_ids, last_tokens)
            hidden, cache = self.hidden_states(flat, cache, token_ids, layout, lora_slots, banks, *features)
            return self._publish(hidden), cache

        return [(forward, self.shapes.last_tokens())]

    def _pipeline(self, packing: Packing) -> list[tuple[Any, Any]]:
        caches = [self.shapes.cache(stage) for stage in range(self._capacity.num_stages)]
        cache_parts = [part_of(layer) for cache in caches for layer in cache]
        inputs = jax.eval_shape(partial(unpack, packing), jax.ShapeDtypeStruct((packing.size,), jnp.int32))
        bank_parts = self._banks.parts()
        parts = self._platform.meshes.as_one_device(
            lambda: pipeline_stages.split(
                self.hidden_states,
                self._weight_parts,
                cache_parts,
                *inputs,
                bank_parts,
                *feature_parts(self.shapes, packing.token_bucket),
            )
        )

        def forward(
            index: int,
            flat: FlatWeights,
            cache: KVCache,
            received: list[jax.Array],
            packed: jax.Array,
            banks: Banks,
            *features: FeatureInputs,
        ) -> tuple[Any, KVCache]:
            before, after = (sum(map(len, others)) for others in (caches[:index], caches[index + 1 :]))
            all_layers = [*[None] * before, *cache, *[None] * after]
            all_banks = [array for bank in banks for array in bank or [None] * len(LoraBank._fields)]
            arguments = [*flat, *all_layers, *jax.tree.leaves(unpack(packing, packed)), *all_banks]
            arguments += [array for each in features for array in each]
            results, sent = parts[index].run(arguments, [each[0] for each in received])
            if index < len(parts) - 1:
                return [each[None] for each in sent], results
            return self._publish(results[0]), results[1:]

        return [
            (
                partial(forward, index),
                [self.shapes.array((1, *each.shape), each.dtype, BY_DEVICE, index) for each in part.received],
            )
            for index, part in enumerate(parts)
        ]

    def lower_on_weights(
        self,
        key: ProgramKey,
        function: Callable[..., jax.Array],
        hidden: jax.ShapeDtypeStruct,
        rows: int,
        *,
        for_host: bool = False,
    ) -> LoweredProgram:
        """Lower a head's function of (flat weights, hidden states, `rows` indices), for one rank.

        `key.size` is the token bucket. The program takes only the weights that the function reads.
        A result that is `for_host` has the rows of all ranks on every device.
        """
        own_hidden = jax.ShapeDtypeStruct((key.size, hidden.shape[1]), hidden.dtype)
        parts = self._weight_parts, own_hidden, jax.ShapeDtypeStruct((rows,), jnp.int32)
        (traced,) = self._platform.meshes.as_one_device(lambda: pipeline_stages.split(function, *parts))
        read = set(traced.arguments)
        weights = [leaf if index in read else None for index, leaf in enumerate(self._weights[-1])]

        def run(flat: FlatWeights, *inputs: jax.Array) -> jax.Array:
            result = traced.run([*flat, *inputs], [])[0][0]
            return self._platform.meshes.gather_dp_ranks(result) if for_host else result

        return lower(
            self._platform,
            key,
            run,
            (weights, hidden, self.shapes.sent_rows(rows)),
            ((specs_of(weights), BY_DP_RANK, BY_DP_RANK), WHOLE if for_host else BY_DP_RANK),
        )

    def lower_selection(
        self, key: ProgramKey, hidden: jax.ShapeDtypeStruct, buckets: list[int]
    ) -> LoweredProgram:
        """Lower a program that picks rows of hidden states, and gives them as each of these buckets would.

        It takes an index for each row of the last bucket. A smaller bucket gets the first of those rows.
        """

        def select(hidden: jax.Array, indices: jax.Array) -> list[jax.Array]:
            chosen = hidden[indices]
            return [self._publish(chosen[:bucket]) for bucket in buckets]

        arguments = hidden, self.shapes.sent_rows(buckets[-1])
        return lower(self._platform, key, select, arguments, (BY_DP_RANK, self._hidden_spec))

    def unflatten(self, flat: FlatWeights) -> Weights:
        return jax.tree.unflatten(self._structure, flat)

    def hidden_states(
        self,
        flat: FlatWeights,
        cache: KVCache,
        token_ids: jax.Array,
        layout: TokenLayout,
        lora_slots: jax.Array,
        banks: list[LoraBank],
        features: FeatureInputs | None = None,
    ) -> tuple[jax.Array, KVCache]:
        adapters = [self._banks.adapters(banks, lora_slots)] if banks else []
        options = {"features": features.read()} if features else {}
        return self.model.forward(self.unflatten(flat), cache, token_ids, layout, *adapters, **options)

    def _publish(self, hidden: jax.Array) -> jax.Array:
        return self._platform.meshes.gather_dp_ranks(hidden) if self._hidden_spec == WHOLE else hidden


def with_sampled(token_ids: jax.Array, last_tokens: jax.Array) -> jax.Array:
    """Replace each token id of ~s with the last token that was sampled in seq slot s."""
    return jnp.where(token_ids < 0, last_tokens[jnp.maximum(~token_ids, 0)], token_ids)


def unpack(packing: Packing, packed: jax.Array) -> tuple[jax.Array, TokenLayout, jax.Array]:
    """Return the token ids, their layout and their LoRA slots."""
    inputs = packing.split(packed)
    layout, (lora_slots, is_wanted) = inputs.layout(), inputs.extras
    if len(is_wanted):
        layout = layout._replace(is_wanted=is_wanted != 0)
    return inputs.token_ids, layout, lora_slots - 1
