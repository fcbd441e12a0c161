"""A replica's weights, KV cache, features and LoRA banks on its devices, and the calls that use them."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, Concatenate

import jax
import numpy as np
from numpy.typing import NDArray

from tercet_platform import Platform
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.execution.packing import Int32Array
from tercet_runtime.execution.programs import ProgramKey, Programs
from tercet_runtime.model import FlatWeights, KVCache, Model
from tercet_worker.capacity import Capacity
from tercet_worker.kv_transfer.parts import CacheLayout
from tercet_worker.lora.banks import Banks, PackedAdapter
from tercet_worker.programs.catalog import lower_programs
from tercet_worker.programs.features import FeatureInputs
from tercet_worker.shapes import DeviceShapes

# JAX blocks the caller once 32 programs are queued, which would stop the heartbeats. Steps take the rest.
_MAX_QUEUED_COPIES = 16
POLL_SECONDS = 0.001
_POLL_SHARE = 0.02  # Polling slows in proportion to the time waited.

# Takes a method's name, its arguments, and a function that makes the call on this host.
type Mirror = Callable[[str, tuple[Any, ...], Callable[[], Any]], Any]


def is_ready(array: jax.Array) -> bool:
    """Whether an array has been computed, or has failed."""
    return array.is_ready()  # type: ignore[attr-defined]  # The stubs lack it.


async def until_ready(arrays: Iterable[jax.Array]) -> None:
    """Wait for arrays, and raise if one has failed. It polls, so that no thread waits for a frozen peer."""
    start = time.monotonic()
    for array in arrays:
        while not is_ready(array):  # noqa: ASYNC110  # An array has no callback.
            await asyncio.sleep(max(POLL_SECONDS, (time.monotonic() - start) * _POLL_SHARE))
        array.block_until_ready()


def _on_every_host[**P, R](
    method: Callable[Concatenate["Device", P], R],
) -> Callable[Concatenate["Device", P], R]:
    """Mirror a call to the other hosts of a replica, which must run the same programs in the same order."""

    @functools.wraps(method)
    def call(device: "Device", /, *arguments: P.args, **keywords: P.kwargs) -> R:
        if device.mirror:
            return device.mirror(method.__name__, arguments, lambda: method(device, *arguments, **keywords))
        return method(device, *arguments, **keywords)

    return call


class Device:
    """Calls return before their work is done, and run in order. Each is given all that it reads of a step.

    An array of rows has a bucket of them for each data-parallel rank in turn.
    """

    def __init__(
        self, model: Model, platform: Platform, capacity: Capacity, cache: CacheEntry | None
    ) -> None:
        self.mirror: Mirror | None = None
        self.dtype = platform.dtype
        self.meshes = platform.meshes
        self.capacity = capacity
        self._stages = range(capacity.num_stages)
        shapes = DeviceShapes(model, platform, capacity)
        self.bank_layout = shapes.bank_layout
        self.checks_chunks = shapes.checks_chunks
        self.layout = CacheLayout.of(shapes)
        # The room for staging follows free memory. Programs depend only on whether there is any.
        has_staging = min(capacity.staging_blocks, 1)
        entry = cache and cache.under(dataclasses.replace(capacity, staging_blocks=has_staging))
        self._programs = Programs(platform, entry, lower_programs(shapes))
        self.compiled = compiled = self._programs.compiled
        self._weights = model.weights_by_stage
        self._weights_taken: dict[ProgramKey, FlatWeights] = {}
        self._caches = [compiled[ProgramKey("allocate", stage=stage)]() for stage in self._stages]
        self._banks: list[Banks] = [
            compiled[ProgramKey("banks", stage=stage)]() if capacity.lora else [] for stage in self._stages
        ]
        self._features = compiled[ProgramKey("features", stage=0)]() if capacity.features else None
        self._layers_by_group = [shapes.layers_by_group(stage) for stage in self._stages]
        # For each stage, the gathers, writes and fills that may be queued, and the last of them.
        self._num_queued_copies = [0] * capacity.num_stages
        self._last_copies: dict[int, jax.Array] = {}
        jax.block_until_ready(self._caches)

    @property
    def caches(self) -> list[jax.Array]:
        return [layer for cache in self._caches for layer in cache]

    @property
    def program_fingerprints(self) -> dict[ProgramKey, bytes]:
        executables: dict[ProgramKey, Any] = {
            key: each.runtime_executable() for key, each in self.compiled.items()
        }
        return {key: executable.fingerprint for key, executable in executables.items()}

    @_on_every_host
    def allocate(self, key: ProgramKey) -> Any:
        return self.compiled[key]()

    @_on_every_host
    def place(self, array: NDArray[Any]) -> Any:
        return self.meshes.place(array)

    @_on_every_host
    def run(self, key: ProgramKey, *arguments: Any) -> Any:
        """Run one of the head's programs."""
        return self._programs.run(key, *arguments)

    @_on_every_host
    def run_on_weights(self, key: ProgramKey, *arguments: Any) -> Any:
        """Run a program that `ForwardPass.lower_on_weights` made."""
        return self._programs.run(key, self._weights_read_by(key), *arguments)

    @_on_every_host
    def run_model(
        self,
        name: str,
        token_bucket: int,
        carried: Any,
        inputs: Any,
        feature_sources: Int32Array | None = None,
    ) -> Any:
        """Run a program with the signature of a `ForwardPass` stage on each stage, updating the KV cache.

        A lone stage receives `carried`, which is left on the device by the step before.
        """
        passed = carried if len(self._stages) == 1 else []
        for stage in self._stages:
            if stage:
                passed = [self.meshes.pass_on(each, stage - 1) for each in passed]
            key = ProgramKey(name, token_bucket, stage)
            features = (
                []
                if feature_sources is None
                else [FeatureInputs(None if stage else self._features, feature_sources)]
            )
            passed, self._caches[stage] = self._programs.run(
                key, self._weights[stage], self._caches[stage], passed, inputs, self._banks[stage], *features
            )
        return passed

    @_on_every_host
    def fill_features(self, key: ProgramKey, inputs: Any) -> None:
        """Run a program of `programs/features.py`."""
        self._features = self._programs.run(key, self._weights_read_by(key), self._features, inputs)
        self._note_copy(0, self._features)

    @_on_every_host
    def fill_lora_slot(self, lora_slot: int, adapter: PackedAdapter) -> None:
        for stage in self._stages:
            key, own = ProgramKey("fill", stage=stage), self.bank_layout.place(adapter, stage)
            self._banks[stage] = self._programs.run(key, self._banks[stage], np.int32(lora_slot), own)
            if banks := jax.tree.leaves(self._banks[stage]):
                self._note_copy(stage, banks[-1])

    def replace_weights(self, by_stage: tuple[FlatWeights, ...]) -> None:
        """Use these for every later call. The old ones are freed once no queued program reads them."""
        old, self._weights = self._weights, by_stage
        self._weights_taken.clear()
        for array in jax.tree.leaves(old):  # A `Model` may still refer to them, for their shapes.
            if not array.is_deleted():
                array.delete()

    async def wait_for_copy_queue(self, num_copies: int) -> None:
        """Wait for earlier gathers, writes and fills, if that many more would overfill a stage."""
        for stage in self._stages:
            while (last := self._last_copies.get(stage)) is not None:
                if last.is_deleted() or is_ready(last):
                    del self._last_copies[stage]
                    self._num_queued_copies[stage] = 0
                elif self._num_queued_copies[stage] + num_copies <= _MAX_QUEUED_COPIES:
                    break
                else:
                    await asyncio.sleep(POLL_SECONDS)

    def gather_blocks(self, key: ProgramKey, block_ids: Int32Array) -> tuple[list[jax.Array], jax.Array]:
        """Run a gather of `block_copies.py`. Each host's endpoint calls this and the next for itself."""
        arrays, done = self._programs.run(key, self._cache_of(key), block_ids)
        self._note_copy(key.stage, done)
        return arrays, done

    def write_blocks(
        self, key: ProgramKey, dp_rank: int, block_ids: Int32Array, arrays: list[jax.Array]
    ) -> jax.Array:
        """Run a write of `block_copies.py`, and return an array that is ready after it."""
        done: jax.Array
        written, done = self._programs.run(key, self._cache_of(key), np.int32(dp_rank), block_ids, arrays)
        for index, layer in zip(self._layers_by_group[key.stage][key.group], written, strict=True):
            self._caches[key.stage][index] = layer
        self._note_copy(key.stage, done)
        return done

    def _weights_read_by(self, key: ProgramKey) -> FlatWeights:
        if (weights := self._weights_taken.get(key)) is None:
            (expected, *_), _ = self.compiled[key].args_info
            pairs = zip(self._weights[key.stage], expected, strict=True)
            weights = self._weights_taken[key] = [None if info is None else leaf for leaf, info in pairs]
        return weights

    def _cache_of(self, key: ProgramKey) -> KVCache:
        return [self._caches[key.stage][index] for index in self._layers_by_group[key.stage][key.group]]

    def _note_copy(self, stage: int, done: jax.Array) -> None:
        self._num_queued_copies[stage] += 1
        self._last_copies[stage] = done
