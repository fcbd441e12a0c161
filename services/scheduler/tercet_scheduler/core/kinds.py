"""The kinds of input, state and head that the scheduler knows, by the names that workers declare."""

from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.heads.pool import PoolHead
from tercet_scheduler.core.heads.sample import SampleHead
from tercet_scheduler.core.inputs import InputKind
from tercet_scheduler.core.inputs.images import Images
from tercet_scheduler.core.inputs.prompt_embeds import PromptEmbeds
from tercet_scheduler.core.state import StateManager
from tercet_scheduler.core.state.chunked_attention import ChunkedAttentionManager
from tercet_scheduler.core.state.full_attention import FullAttentionManager
from tercet_scheduler.core.state.no_state import NoStateManager
from tercet_scheduler.core.state.recurrent import RecurrentManager
from tercet_scheduler.core.state.sliding_window import SlidingWindowManager

INPUTS: dict[str, InputKind] = {"token_ids": InputKind(), IMAGE: Images(), PROMPT_EMBEDS: PromptEmbeds()}
STATES: dict[str, type[StateManager]] = {
    "chunked_attention": ChunkedAttentionManager,
    "full_attention": FullAttentionManager,
    "latent": FullAttentionManager,  # Only the contents of its blocks differ.
    "recurrent": RecurrentManager,
    "sparse_index": FullAttentionManager,  # Any token may be chosen, so all are kept.
    "none": NoStateManager,
    "sliding_window": SlidingWindowManager,
}
HEADS: dict[str, type[Head]] = {"sample": SampleHead, "pool": PoolHead}
