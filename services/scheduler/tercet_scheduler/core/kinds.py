"""The kinds of input, state and head that the scheduler knows, by the names that workers declare."""

from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.heads.sample import SAMPLE
from tercet_scheduler.core.inputs import InputKind, TokenIds
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.state.chunked_attention import ChunkedAttentionManager
from tercet_scheduler.core.state.full_attention import FullAttentionManager
from tercet_scheduler.core.state.recurrent import RecurrentManager
from tercet_scheduler.core.state.sliding_window import SlidingWindowManager

INPUTS: dict[str, InputKind] = {"token_ids": TokenIds()}
STATES: dict[str, type[StateManager]] = {
    "chunked_attention": ChunkedAttentionManager,
    "full_attention": FullAttentionManager,
    "latent": FullAttentionManager,  # Only the contents of its blocks differ.
    "recurrent": RecurrentManager,
    "sliding_window": SlidingWindowManager,
}
HEADS: dict[str, Head] = {"sample": SAMPLE}
