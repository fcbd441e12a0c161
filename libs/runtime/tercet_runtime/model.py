"""A loaded model as the rest of Tercet sees it: plain JAX functions of explicit arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from tercet_common.pooling.config import PoolingConfig
from tercet_kernels.layout import TokenLayout
from tercet_runtime.lora import LoraLayer
from tercet_runtime.state import LayerSpec, StateSpec
from tercet_runtime.state.chunked_attention import ChunkedAttention
from tercet_runtime.state.full_attention import FullAttention
from tercet_runtime.state.latent import Latent
from tercet_runtime.state.no_state import NoState
from tercet_runtime.state.sliding_window import SlidingWindow
from tercet_runtime.target_shape import TargetShape
from tercet_runtime.vision.tower import Tower

type Weights = Any  # A pytree of arrays, in the platform's own packing.
type FlatWeights = list[Any]  # Its leaves, with None for each that is not at hand.
type KVCache = list[jax.Array]  # One array for each of `attention_layers`.

TOKEN_TYPE_BIT = 1 << 30  # Set in the id of a token of type 1, for a model that has token types.


class ModuleWeights(NamedTuple):
    """A model's weights, by vLLM's names for them."""

    matrices: dict[str, Any]  # In the platform's packing.
    tensors: dict[str, jax.Array]  # Norms, biases and tables.


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    """The shape of one tensor shard of an attention layer, which decides the shape of its cache."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    kv_copies: int = 1  # How many neighbouring shards hold the same KV head, if shards outnumber them.
    window: int | None = None  # A token at position p attends to positions p - window + 1 to p.
    # Set for MLA, whose one KV head serves all shards. Its value is the first `latent_dim` of its key.
    latent_dim: int | None = None
    chunk_size: int | None = None  # A token attends back to the last multiple of so many positions.

    @property
    def state(self) -> StateSpec:
        """What the layer keeps between steps. A layer of another kind overrides it."""
        if self.latent_dim:
            return Latent(self.latent_dim)
        if self.chunk_size:
            return ChunkedAttention(self.chunk_size)
        return SlidingWindow(self.window) if self.window else FullAttention()


@dataclass(frozen=True)
class EncoderSpec(AttentionSpec):
    """An attention layer that looks both ways. Any `window` reaches as far ahead as it does back."""

    @property
    def state(self) -> StateSpec:
        return NoState()


@dataclass(frozen=True)
class Model:
    """A model's sizes, weights and functions.

    The functions are not jitted, and run on one device: they take that device's part of every array. Rows of
    padding come back with unspecified values.
    """

    architecture: str
    vocab_size: int
    hidden_size: int
    hidden_layer_ids: tuple[int, ...]
    max_model_len: int
    attention_layers: tuple[LayerSpec, ...]
    weights: Weights
    # (weights, cache, token_ids [T], layout) -> (hidden [T, a multiple of hidden_size], cache)
    # A row is the final hidden state, then the state that each of `hidden_layer_ids` names.
    # A model that has `lora_layers` also takes a `LoraBatch` last.
    # One that has a `tower` or `takes_embeddings` also takes `features=`: see `Features`.
    forward: Callable[..., tuple[jax.Array, KVCache]]
    # (weights, R rows of hidden, number of real rows []) -> float32 [R, vocab_size]
    # A pooling model takes pooled rows instead, and gives its vectors or scores before their activation.
    logits: Callable[[Weights, jax.Array, jax.Array], jax.Array]
    # What each pipeline stage holds of `weights`. Both ends hold an embedding that is also the LM head.
    stage_weights: tuple[FlatWeights, ...] = ()
    # Finds the layers that LoRA adapters may change. It is slow, so only a worker with adapters calls it.
    lora_layers: Callable[[], tuple[LoraLayer, ...]] = tuple
    num_experts: int = 0  # The routed experts of a layer, on all devices together.
    expert_stacks: tuple[str, ...] = ()  # The names of their weights, among the matrices.
    weights_fingerprint: str = ""  # See fingerprint.py. Empty for an abstract model.
    # Its kinds of input and head, by their names in the worker's `kinds` module.
    input_kinds: tuple[str, ...] = ("token_ids",)
    head_kind: str = "sample"
    pooling: PoolingConfig | None = None  # For the head "pool".
    rotary_axes: tuple[int, ...] = ()  # The shape of one token's rotary position.
    takes_embeddings: bool = False  # Whether a prompt's own embeddings can stand for its tokens.
    tower: Tower | None = None
    # (weights, what `tower.views` makes of one view) -> [its bucket, tower.feature_size]
    encode: Callable[[Weights, dict[str, jax.Array]], jax.Array] | None = None

    @property
    def weights_by_stage(self) -> tuple[FlatWeights, ...]:
        return self.stage_weights if len(self.stage_weights) > 1 else (jax.tree.leaves(self.weights),)


@dataclass(frozen=True)
class DraftHead:
    """An EAGLE3 head or an MTP layer. Its functions follow the same rules as a `Model`'s.

    At position p it takes a hidden state for p and the token at p + 1, and predicts the token at p + 2.
    """

    target: TargetShape
    draft_vocab_size: int
    max_model_len: int
    attention_layers: tuple[LayerSpec, ...]
    weights: Weights
    target_token_ids: jax.Array  # int32 [draft_vocab_size]; the token that each logit stands for
    # (weights, the target's hidden states [T, target.state_size], number of real rows []) -> states [T, H]
    combine: Callable[[Weights, jax.Array, jax.Array], jax.Array]
    # (weights, cache, token_ids [T], states [T, H], layout) -> ((hidden, the next positions' states), cache)
    forward: Callable[
        [Weights, KVCache, jax.Array, jax.Array, TokenLayout], tuple[tuple[jax.Array, jax.Array], KVCache]
    ]
    # (weights, hidden [R, H], number of real rows []) -> float32 [R, draft_vocab_size]
    logits: Callable[[Weights, jax.Array, jax.Array], jax.Array]
    weights_fingerprint: str = ""  # See fingerprint.py.
