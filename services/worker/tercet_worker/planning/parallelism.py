"""Chooses a model's parallelism on a slice, from its size on one device."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

from tercet_common.parallelism import Parallelism, tensor_parallel_sizes
from tercet_platform import Platform
from tercet_platform.meshes import device_bytes
from tercet_runtime.model import AttentionSpec, Model
from tercet_runtime.state import LayerSpec
from tercet_runtime.state.recurrent import ConvSpec, ScanSpec
from tercet_runtime.state.sparse_index import RowSpec
from tercet_worker.capacity import Capacity
from tercet_worker.planning import sizes
from tercet_worker.planning.sizes import Sizes
from tercet_worker.planning.slices import Slice
from tercet_worker.sizing import expert_exchange_bytes


class WholeModel(NamedTuple):
    sizes: Sizes
    num_layers: int
    num_heads: int
    num_kv_heads: int
    whole_state_groups: tuple[int, ...]  # Every tensor shard divides their blocks.
    num_experts: int
    expert_bytes: int  # Out of `sizes.weights`.
    exchange_bytes: Callable[[Parallelism], int]
    by_expert: bool | None  # --enable-expert-parallel, or None if it is left open.

    @classmethod
    def of(cls, model: Model, platform: Platform, capacity: Capacity, *, by_expert: bool | None) -> Self:
        """Measure a model that was built for one device."""
        num_heads, num_kv_heads = _head_counts(model)
        return cls(
            sizes=sizes.by_shapes(model, platform, capacity),
            num_layers=sum(not _is_side_array(each) for each in model.attention_layers),
            num_heads=num_heads,
            num_kv_heads=num_kv_heads if capacity.has_cache else 1,  # Shards then add no room.
            whole_state_groups=capacity.whole_state_groups,
            num_experts=model.num_experts,
            expert_bytes=device_bytes(model.weights.matrices[name] for name in model.expert_stacks),
            exchange_bytes=functools.partial(expert_exchange_bytes, model, platform, capacity),
            by_expert=by_expert,
        )

    def choose(self, target: Slice, room: Callable[[Parallelism], float]) -> Parallelism | None:
        """Return the layout to serve with. `room` is the slice's KV cache, or 0 where the streams do not fit.

        It has the fewest stages that will do. Of those it is the first that fits, unless spreading the
        experts over data-parallel ranks holds more.
        """
        for _, alike in itertools.groupby(self.candidates(target), lambda each: each.stages):
            if fitting := list(filter(room, alike)):
                return max([fitting[0], *filter(self._spreads_experts, fitting)], key=room)
        return None

    def candidates(self, target: Slice) -> list[Parallelism]:
        """The ways to use the whole slice, fewest stages first."""
        devices = target.num_devices
        allowed = [
            size for size in tensor_parallel_sizes(self.num_heads, self.num_kv_heads) if devices % size == 0
        ]
        # A shard past the key/value heads holds a copy of one, and so adds no room for streams.
        useful = max(size for size in allowed if size <= self.num_kv_heads)
        candidates = self._layouts(target, useful, by_expert=bool(self.by_expert))
        if allowed[-1] > useful:
            candidates += self._layouts(target, allowed[-1], by_expert=bool(self.by_expert))[:1]
        for shards in allowed:
            if self.by_expert is not False and self.num_experts % shards == 0:
                candidates += filter(self._spreads_experts, self._layouts(target, shards, by_expert=True))
        return sorted(candidates, key=lambda each: each.stages)

    def estimate(self, parallelism: Parallelism) -> Sizes:
        share = math.ceil(self.num_layers / parallelism.stages) / self.num_layers
        head_shards = min(parallelism.shards, self.num_kv_heads)
        own_experts = self.expert_bytes / parallelism.expert_ranks(self.num_experts)
        on_rank = self.sizes.weights - self.expert_bytes + own_experts
        return Sizes(
            weights=int(on_rank * share / parallelism.shards),
            block=tuple(
                int(size * share / (parallelism.shards if group in self.whole_state_groups else head_shards))
                for group, size in enumerate(self.sizes.block)
            ),
            exchange=self.exchange_bytes(parallelism),
            features=self.sizes.features,
            tower_scratch=self.sizes.tower_scratch,
        )

    def _layouts(self, target: Slice, shards: int, *, by_expert: bool) -> list[Parallelism]:
        """A layout with so many tensor shards for each number of stages, ascending."""
        on_host, left = target.num_devices // target.num_hosts, target.num_devices // shards
        return [
            Parallelism(dp_ranks=left // stages, stages=stages, shards=shards, by_expert=by_expert)
            for stages in range(1, self.num_layers + 1)
            if left % stages == on_host % stages == 0
        ]

    def _spreads_experts(self, parallelism: Parallelism) -> bool:
        return self.num_experts % parallelism.shards == 0 and parallelism.expert_ranks(self.num_experts) > 1


def _is_side_array(layer: LayerSpec) -> bool:
    """Whether it is a further array of its layer: a scan's state, an index or a compressor's."""
    return isinstance(layer, ScanSpec) or (isinstance(layer, RowSpec) and not layer.is_main)


def _head_counts(model: Model) -> tuple[int, int]:
    """The heads that tensor shards must divide, and the key/value heads, of which they may hold copies."""
    layers = model.attention_layers
    first = [each for each in layers if isinstance(each, AttentionSpec) and not _is_side_array(each)][:1]
    groups = [each.head_groups for each in layers if isinstance(each, RowSpec)]
    sections = [section for each in layers if isinstance(each, ConvSpec) for section in each.sections]
    num_heads = math.gcd(
        *(each.num_heads for each in first), *groups, *(count for count, _ in sections if count > 1)
    )
    return num_heads or 1, first[0].num_kv_heads if first else num_heads or 1
