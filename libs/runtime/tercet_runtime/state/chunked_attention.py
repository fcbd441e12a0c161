"""Chunked attention: the keys and values since the last multiple of `window` tokens."""

from dataclasses import dataclass

from tercet_runtime.state.sliding_window import SlidingWindow


@dataclass(frozen=True)
class ChunkedAttention(SlidingWindow):
    """At the end of a chunk it holds as much as a sliding window of that size, and at the start nothing."""

    kind = "chunked_attention"

    def max_skipped_blocks(self, num_computed_tokens: int, block_size: int) -> int:
        return (num_computed_tokens - num_computed_tokens % self.window) // block_size
