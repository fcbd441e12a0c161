"""The arrays that live on the device from step to step, and the calls that use them."""

import asyncio
import dataclasses
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray

from tercet_kernels.sampling import SlotState, TokenScores
from tercet_runtime.cache.entry import Entry
from tercet_runtime.cache.programs import load_or_compile
from tercet_runtime.model import Model
from tercet_runtime.platforms import Platform
from tercet_worker import weights
from tercet_worker.capacity import Capacity
from tercet_worker.packing import Int32Array
from tercet_worker.programs import compile_programs
from tercet_worker.shapes import DeviceShapes
from tercet_worker.transfer.pieces import Piece, split

# JAX blocks the caller once 32 programs are queued, which would stop the heartbeats. Steps take the rest.
_MAX_QUEUED_COPIES = 16
_POLL_SECONDS = 0.001


def is_ready(array: jax.Array) -> bool:
    """Whether it has been computed, or has failed."""
    return array.is_ready()  # type: ignore[attr-defined]  # The stubs lack it.


class Device:
    """Calls return before their work is done. Each reads what the earlier ones wrote."""

    def __init__(self, model: Model, platform: Platform, capacity: Capacity, cache: Entry | None) -> None:
        self.jax_device: jax.Device = platform.mesh.devices.item()
        self.padded = capacity.padded
        self._capacity = capacity
        # The room for staging follows free memory, and shapes no program.
        entry = cache and cache.under(dataclasses.replace(capacity, staging_blocks=0))
        self._programs = load_or_compile(
            entry, platform, partial(compile_programs, model, platform, capacity)
        )
        self._weights = jax.tree.leaves(model.weights)
        self._head_weights = {
            tokens: weights.taken_by(self._programs["logits", tokens], self._weights)
            for tokens in capacity.token_buckets
        }
        shapes = DeviceShapes(model, platform, capacity)
        self._cache, self._last_tokens, self._state = self._programs["allocate", 1]()
        self._free_bitmasks = {
            rows: jax.device_put(
                ~np.zeros(shapes.bitmasks(rows).shape, np.uint32), shapes.bitmasks(rows).sharding
            )
            for rows in map(capacity.sample_bucket, capacity.token_buckets)
        }
        self._piece_shapes = {
            size: [shapes.array(each.shape, each.dtype) for each in self._programs["gather", size].out_info]
            for size in capacity.piece_sizes
        }
        self._last_copy: jax.Array | None = None
        self._num_queued_copies = 0  # At most; all have run once the last has.
        self.wait()

    @property
    def is_idle(self) -> bool:
        return is_ready(self._cache[0]) and is_ready(self._last_tokens)

    def wait(self) -> None:
        jax.block_until_ready((self._cache, self._last_tokens, self._state))

    def upload(self, slot: int, row: SlotState) -> None:
        self._state = self._programs["upload", 1](self._state, np.int32(slot), row)

    def forward(self, token_bucket: int, packed: Int32Array) -> jax.Array:
        """The hidden states of a step's tokens."""
        program = self._programs["forward", token_bucket]
        hidden, self._cache = program(self._weights, self._cache, self._last_tokens, packed)
        return hidden

    def logits(self, hidden: jax.Array, token_indices: Int32Array) -> jax.Array:
        token_bucket = hidden.shape[0]
        return self._programs["logits", token_bucket](self._head_weights[token_bucket], hidden, token_indices)

    def sample_greedy(
        self, logits: jax.Array, bitmasks: NDArray[np.uint32] | None, places: Int32Array
    ) -> jax.Array:
        rows = len(places)
        masks = self._free_bitmasks[rows] if bitmasks is None else bitmasks
        tokens, self._last_tokens = self._programs["greedy", rows](logits, masks, self._last_tokens, places)
        return tokens

    def sample_full(
        self, logits: jax.Array, bitmasks: NDArray[np.uint32] | None, options: Int32Array
    ) -> jax.Array:
        rows = len(options)
        masks = self._free_bitmasks[rows] if bitmasks is None else bitmasks
        program = self._programs["full", rows]
        tokens, self._last_tokens, self._state = program(
            logits, masks, self._last_tokens, options, self._state
        )
        return tokens

    def score(
        self, logits: jax.Array, token_ids: jax.Array | Int32Array, num_alternatives: Int32Array
    ) -> TokenScores:
        return self._programs["score", len(num_alternatives)](logits, token_ids, num_alternatives)

    async def room_to_copy(self, num_blocks: int) -> None:
        """Waits for earlier gathers and writes, if many are queued behind a step."""
        num_pieces = len(self.piece_shapes(num_blocks))
        while (last := self._last_copy) is not None and not last.is_deleted() and not is_ready(last):
            if self._num_queued_copies + num_pieces <= _MAX_QUEUED_COPIES:
                return
            await asyncio.sleep(_POLL_SECONDS)
        self._num_queued_copies = 0

    def gather_blocks(self, block_ids: Sequence[int]) -> list[Piece]:
        """A copy. Its padding repeats a block of its own, so that no other sequence's leaves the worker."""
        pieces = [
            self._programs["gather", len(ids)](self._cache, ids)
            for ids in split(block_ids, self._capacity.piece_sizes, block_ids[-1])
        ]
        self._note_copies(len(pieces), pieces[-1][0])
        return pieces

    def piece_shapes(self, num_blocks: int) -> list[list[jax.ShapeDtypeStruct]]:
        """Of what `gather_blocks` gives for so many."""
        return [
            self._piece_shapes[len(ids)] for ids in split(range(num_blocks), self._capacity.piece_sizes, 0)
        ]

    def write_blocks(self, block_ids: Sequence[int], pieces: list[Piece]) -> jax.Array:
        """Gives an array that is ready once the pieces are no longer needed."""
        all_ids = split(block_ids, self._capacity.piece_sizes, -1)
        for ids, piece in zip(all_ids, pieces, strict=True):
            self._cache, done = self._programs["write", len(ids)](self._cache, ids, piece)
        self._note_copies(len(pieces), done)
        return done

    def _note_copies(self, count: int, last: jax.Array) -> None:
        self._num_queued_copies += count
        self._last_copy = last
