"""What layers need to know about the call being traced, which vLLM's signatures have no room for."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax

from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_runtime.lora import LoraBatch
from tercet_runtime.model import KVCache
from tercet_runtime.vllm_bridge.output_rows import OutputRows


@dataclass(frozen=True)
class TraceContext:
    platform: Platform
    matrices: dict[str, Any]  # The packed weights, by name.
    bucket: int
    num_rows: jax.Array  # The rest of the bucket is padding.
    # A forward pass has one of each for every attention layer, and the layer replaces its entry of `cache`.
    layouts: list[TokenLayout] = field(default_factory=list)
    cache: KVCache = field(default_factory=list)
    adapters: LoraBatch | None = None
    is_wanted: jax.Array | None = None  # See `TokenLayout`.
    key_ends: jax.Array | None = None  # For the attention layers in which the tokens of an image see ahead.
    attended: set[int] = field(default_factory=set)  # The attention layers that have been traced so far.
    # The new keys and values of each layer whose cache later layers share.
    shared_entries: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    # What sparse attention's indexers have chosen, latest last. Each is [T, KV heads, K].
    chosen_rows: list[jax.Array] = field(default_factory=list)

    def rows_to_multiply(self, num_given: int) -> OutputRows | None:
        """Return the rows that a matmul of `num_given` rows must compute, or None for all of them."""
        if self.is_wanted is None or num_given != self.bucket or len(self.attended) < len(self.cache):
            return None
        return OutputRows.from_mask(self.is_wanted)


current_trace: ContextVar[TraceContext] = ContextVar("current_trace")
