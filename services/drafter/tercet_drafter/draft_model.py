"""Drafts with a whole model: a smaller one that has the target's vocabulary.

It runs in the same programs as a draft head, as one that needs none of the target's hidden states.
"""

import dataclasses
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tercet.v1 import drafter_pb2
from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.settings import DrafterSettings
from tercet_drafter.draft_head.kv_cache import DraftCache
from tercet_drafter.draft_head.loading import open_platform
from tercet_drafter.draft_head.method import ModelMethod
from tercet_drafter.draft_head.packing import Row
from tercet_drafter.draft_head.sequence import DraftSequence, Window
from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_runtime.compilation_cache.models import load_model
from tercet_runtime.execution.drafter_host import DrafterHost
from tercet_runtime.model import DraftHead, KVCache, Model, Weights
from tercet_runtime.target_shape import TargetShape

logger = logging.getLogger(__name__)


def load_method(settings: DrafterSettings, host: DrafterHost | None = None) -> ModelMethod:
    if settings.draft_model is None:
        raise StartupError("--speculative draft needs --draft-model.")
    logger.info("Fetching %s", settings.draft_model)
    folder = model_files.fetch_draft_model(settings.draft_model, settings.source, weights=True)
    if not _have_same_vocabulary(folder, model_files.fetch(settings.source, weights=False)):
        raise StartupError(
            f"--draft-model {settings.draft_model} has another vocabulary than {settings.source.model}, "
            "so its tokens would mean nothing there. Use a smaller model of the same family."
        )
    platform, cache = open_platform(settings, folder, host)
    model, cache = load_model(cache, folder, platform, load_format="auto", language_model_only=True)
    logger.info("The draft model's fingerprint is %s", model.weights_fingerprint)
    context = min(model.max_model_len, settings.max_model_len or model.max_model_len)
    head = _as_head(dataclasses.replace(model, max_model_len=context), platform)
    return ModelMethod(
        settings.draft_model, head, ModelCache, platform, settings, cache.under("drafts"), host
    )


def _have_same_vocabulary(first: Path, second: Path) -> bool:
    """Special tokens may differ, as they do between releases of one family. Drafts change no answer."""
    if model_files.tokenizer_fingerprint(first) == model_files.tokenizer_fingerprint(second):
        return True
    own, theirs = (
        model_files.read_json(folder / "tokenizer.json").get("model", {}).get("vocab")
        for folder in (first, second)
    )
    return bool(own) and own == theirs


def _as_head(model: Model, platform: Platform) -> DraftHead:
    """Wrap the model as a draft head whose states are empty. Its entry for a position is that token's own."""

    def forward(
        weights: Weights, cache: KVCache, token_ids: jax.Array, states: jax.Array, layout: TokenLayout
    ) -> tuple[tuple[jax.Array, jax.Array], KVCache]:
        # The target's embedding may be padded further than this one's.
        hidden, cache = model.forward(weights, cache, jnp.minimum(token_ids, model.vocab_size - 1), layout)
        return (hidden, states), cache

    return DraftHead(
        target=TargetShape(vocab_size=model.vocab_size, hidden_size=0, hidden_layer_ids=()),
        draft_vocab_size=model.vocab_size,
        max_model_len=model.max_model_len,
        attention_layers=model.attention_layers,
        weights=model.weights,
        target_token_ids=platform.meshes.place(np.arange(model.vocab_size, dtype=np.int32)),
        combine=lambda weights, states, num_rows: states,
        forward=forward,
        logits=model.logits,
    )


class ModelCache(DraftCache):
    # A small model's cache is not small: a token of Qwen3-0.6B takes 112 KiB, and one of Qwen3-8B takes 144.
    pool_share = 3 / 4

    def extend(self, sequence: DraftSequence, update: drafter_pb2.DraftUpdate) -> Row | None:
        num_tokens = len(sequence.token_ids)
        num_drafts = min(update.num_drafts, self._max_model_len - num_tokens)
        if sequence.window is None:
            found = self._pool.take(0, self._find_prefix(sequence))
            sequence.window = Window(0, len(found) * self._block_size, found)
        window = sequence.window
        if num_drafts < 0 or not self._grow(window, num_tokens, num_drafts):
            self.release(sequence)
            return None
        start, window.end = window.end, num_tokens
        token_ids = sequence.token_ids[start:]
        no_states = np.empty((len(token_ids), 0), np.float16)
        return Row(token_ids, no_states, start, window.block_ids, num_drafts, num_tokens, sequence.sampling)
