"""Runs the target model on many prompts at once, and keeps the hidden states that it computes."""

import itertools
import math
from collections.abc import Iterator, Sequence, Set

import jax
import jax.numpy as jnp
import numpy as np
import torch

from tercet_common.errors import StartupError
from tercet_drafter.training.answers import Answer, AnswerRequest
from tercet_platform import Platform
from tercet_runtime.execution.capacity import StepCapacity
from tercet_runtime.execution.packing import Packing
from tercet_runtime.kv_cache import choose_block_size, layer_cache_shape
from tercet_runtime.model import KVCache, Model, Weights

_MAX_SEQ_SLOTS = 64
_STEP_TOKENS = 96  # A token for each slot, and room for prompts.
_TOP_TOKENS = 32
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class _Sequence:
    """A request that is being answered."""

    def __init__(self, number: int, request: AnswerRequest, previous: "_Sequence | None") -> None:
        """`previous` had the slot before. A prefix shared with it, such as a system prompt, is reused."""
        self.number = number
        self.token_ids = list(request.token_ids)
        self.rows: list[np.ndarray] = []  # The model's output at each computed position.
        self._request = request
        self._rng = np.random.default_rng(request.seed)
        self._tops: list[tuple[np.ndarray, np.ndarray]] = []
        if previous:
            for own, theirs, row in zip(self.token_ids[:-1], previous.token_ids, previous.rows, strict=False):
                if own != theirs:
                    break
                self.rows.append(row)

    @property
    def uncomputed(self) -> list[int]:
        return self.token_ids[len(self.rows) :]

    @property
    def is_at_limit(self) -> bool:
        return len(self._tops) == self._request.max_answer_tokens

    def sample(self, top_token_ids: np.ndarray, top_logits: np.ndarray) -> int:
        self._tops.append((top_token_ids, top_logits))
        scores = top_logits + self._request.temperature * self._rng.gumbel(size=len(top_logits))
        self.token_ids.append(int(top_token_ids[scores.argmax()]))
        return self.token_ids[-1]

    def answer(self, hidden_size: int) -> Answer:
        rows = torch.from_numpy(np.stack(self.rows))
        top_token_ids, top_logits = (
            torch.from_numpy(np.stack(part)) for part in zip(*self._tops, strict=True)
        )
        return Answer(
            token_ids=torch.tensor(self.token_ids, dtype=torch.int32),
            hidden_states=rows[:, hidden_size:].contiguous(),
            final_states=rows[-len(self._tops) :, :hidden_size].clone(memory_format=torch.contiguous_format),
            top_token_ids=top_token_ids,
            top_logits=top_logits,
        )


class AnswerGenerator:
    """A small batching loop. Each sequence slot owns the KV blocks for one whole context."""

    def __init__(self, model: Model, platform: Platform, eos_token_ids: Set[int]) -> None:
        self._model = model
        self._eos_token_ids = eos_token_ids
        block_size = choose_block_size(platform, model.attention_layers, model.max_model_len, _MAX_SEQ_SLOTS)
        blocks_per_slot = math.ceil(model.max_model_len / block_size)
        # A recurrent state is in its slot's first block, and cannot go back to the end of a shared prefix.
        are_whole = [layer.state.is_whole_state for layer in model.attention_layers]
        self._shares_prefixes = not any(are_whole)

        def shapes_for(num_slots: int, num_padding_blocks: int) -> list[jax.ShapeDtypeStruct]:
            counts = (num_padding_blocks + num_slots * (1 if each else blocks_per_slot) for each in are_whole)
            pairs = zip(model.attention_layers, counts, strict=True)
            return [layer_cache_shape(platform, layer, count, block_size) for layer, count in pairs]

        slot_bytes = sum(shape.size * shape.dtype.itemsize for shape in shapes_for(1, 0))
        num_seq_slots = min(_MAX_SEQ_SLOTS, platform.kv_memory_bytes(None) // slot_bytes)
        if not num_seq_slots:
            raise StartupError(f"There is no memory for the cache of one answer ({slot_bytes >> 20} MiB).")
        capacity = StepCapacity(
            max_model_len=model.max_model_len,
            max_num_seqs=num_seq_slots,
            token_buckets=(_STEP_TOKENS,),
            block_size=block_size,
            num_blocks=1 + num_seq_slots * blocks_per_slot,  # Block 0 is reserved for padding.
        )
        self._packing = Packing(capacity, _STEP_TOKENS)
        self._block_tables = np.arange(1, capacity.num_blocks, dtype=np.int32).reshape(-1, num_seq_slots).T
        shapes = shapes_for(num_seq_slots, 1)
        self._cache = [jnp.zeros(shape.shape, shape.dtype, device=shape.sharding) for shape in shapes]
        self._program = jax.jit(
            self._forward, donate_argnums=1, compiler_options=dict(platform.compiler_options)
        )

    def answer(self, requests: Sequence[AnswerRequest]) -> Iterator[tuple[int, Answer]]:
        """Yields each request's index and answer, in the order in which they finish."""
        waiting = enumerate(requests)
        first = itertools.islice(waiting, len(self._block_tables))
        running = {slot: _Sequence(number, request, None) for slot, (number, request) in enumerate(first)}
        while running:
            for slot in self._step(running):
                finished = running.pop(slot)
                if following := next(waiting, None):
                    running[slot] = _Sequence(*following, finished if self._shares_prefixes else None)
                yield finished.number, finished.answer(self._model.hidden_size)

    def _step(self, running: dict[int, _Sequence]) -> list[int]:
        """Runs one step. Returns the slots whose answers ended."""
        chunks = _schedule(running)
        packed = np.zeros(self._packing.size, np.int32)
        inputs, end = self._packing.split(packed), 0
        for index, (slot, chunk) in enumerate(chunks.items()):
            offset, end = end, end + len(chunk)
            inputs.token_ids[offset:end] = chunk
            inputs.set_row(index, offset, len(running[slot].rows), len(chunk), [self._block_tables[slot]])
        num_decodes = len(list(itertools.takewhile(lambda chunk: len(chunk) == 1, chunks.values())))
        inputs.end_rows(len(chunks), num_decodes, end)
        outputs, self._cache = self._program(self._model.weights, self._cache, packed)
        rows, top_logits, top_token_ids = map(np.array, outputs)
        ended = []
        for index, slot in enumerate(chunks):
            sequence = running[slot]
            sequence.rows.extend(rows[inputs.query_starts[index] : inputs.query_starts[index + 1]].copy())
            if not sequence.uncomputed:
                token_id = sequence.sample(top_token_ids[index], top_logits[index])
                if token_id in self._eos_token_ids or sequence.is_at_limit:
                    ended.append(slot)
        return ended

    def _forward(
        self, weights: Weights, cache: KVCache, packed: jax.Array
    ) -> tuple[tuple[jax.Array, ...], KVCache]:
        inputs = self._packing.split(packed)
        layout = inputs.layout()
        hidden, cache = self._model.forward(weights, cache, inputs.token_ids, layout)
        logits = self._model.logits(weights, hidden[layout.query_starts[1:] - 1], layout.num_seqs)
        rows = jnp.clip(hidden.astype(jnp.float32), -_FLOAT16_MAX, _FLOAT16_MAX).astype(jnp.float16)
        return (rows, *jax.lax.top_k(logits, min(_TOP_TOKENS, self._model.vocab_size))), cache


def _schedule(running: dict[int, _Sequence]) -> dict[int, list[int]]:
    """Returns the tokens that each slot computes in the next step. Those with the fewest left go first."""
    chunks = {}
    budget = _STEP_TOKENS
    for slot, sequence in sorted(running.items(), key=lambda item: len(item[1].uncomputed)):
        if chunk := sequence.uncomputed[:budget]:
            chunks[slot] = chunk
            budget -= len(chunk)
    return chunks
