"""An NVIDIA GPU: Pallas kernels for attention, experts and quantized weights, and XLA for the rest."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from tercet_kernels.gpu import attention, matmul
from tercet_kernels.gpu.cards import Card, card_of
from tercet_kernels.gpu.compiler_options import COMPILER_OPTIONS
from tercet_kernels.launcher import Launcher, on_mesh
from tercet_kernels.simulation.gpu_interpreter import GpuInterpreter
from tercet_kernels.simulation.simulator import Simulator
from tercet_platform import Memory, Setup
from tercet_platform.interface import geometric_buckets
from tercet_runtime.gpu_host import check_capability
from tercet_runtime.gpu_ratings import RATINGS, rating_of
from tercet_runtime.platforms import missing_kernels
from tercet_runtime.platforms.gpu import GpuPlatform

_GIB = 1 << 30
_BUCKET_MULTIPLE = 16
_DOUBLES_UP_TO = 512  # A larger step is bound by arithmetic, and pays in full for its padding.


def _in_plain_jax(what: str, kernel: Callable[..., Any]) -> Any:
    def run(*inputs: Any, **options: Any) -> Any:
        missing_kernels.log_once(f"{what} has no GPU kernel, and runs in plain JAX.")
        return kernel(*inputs, **options)

    return staticmethod(run)


class CudaPlatform(GpuPlatform):
    block_size = 64  # A tile of the attention kernels' keys is then one block.
    attention_options = ("window", "soft_cap", "sinks", "key_ends", "alibi_slopes")
    doubling_tokens = 200  # For a card with no rating.
    matmul_precision = "highest"  # Or float32 would be multiplied as TF32.
    reserves_step_memory = True  # JAX's pool is all that --gpu-memory-utilization allows.

    pack_weight = staticmethod(matmul.pack_weight)
    embed = staticmethod(matmul.embed)
    matmul_by_head = staticmethod(matmul.matmul_by_head)

    add_low_rank = _in_plain_jax("LoRA", GpuPlatform.add_low_rank)
    causal_conv = _in_plain_jax("The causal convolution", GpuPlatform.causal_conv)
    gated_delta_rule = _in_plain_jax("The gated delta rule", GpuPlatform.gated_delta_rule)
    mamba2_scan = _in_plain_jax("Mamba 2's scan", GpuPlatform.mamba2_scan)
    select_keys = _in_plain_jax("Sparse attention's indexer", GpuPlatform.select_keys)
    select_blocks = _in_plain_jax("Sparse attention's indexer", GpuPlatform.select_blocks)
    pool_rows = _in_plain_jax("Sparse attention's compressor", GpuPlatform.pool_rows)
    sparse_attention = _in_plain_jax("Sparse attention", GpuPlatform.sparse_attention)
    hyper_connection = _in_plain_jax("The hyper-connection", GpuPlatform.hyper_connection)

    def __init__(self, setup: Setup, simulated_card: Card | None = None) -> None:
        """The device may be compile-only.

        With `simulated_card` it is a CPU: everything is as on that card, and the kernels are interpreted.
        """
        super().__init__(setup)
        self._card = card = simulated_card or card_of(setup.device)
        check_capability(card.device_kind, divmod(card.compute_capability, 10))
        self.instruction_set = f"sm_{card.compute_capability}"
        self.fingerprint = repr(card)
        self.simulator = simulated_card and Simulator(GpuInterpreter(card))
        self._launch: Launcher = self.simulator or on_mesh(self.meshes.stages[0])
        if simulated_card:
            self._card_bytes = RATINGS[card.name].memory_bytes
        else:
            self._card_bytes = setup.device.device_memory_bytes_limit
            self.compiler_options = _unless_in_xla_flags(COMPILER_OPTIONS)
        self.default_max_num_batched_tokens, self.default_max_num_seqs = _batch_limits(card, self._card_bytes)
        if rating := rating_of(card.device_kind):
            # A weight is two bytes, and two operations for each token.
            self.doubling_tokens = int(rating.bf16_ops_per_second / rating.bytes_per_second)

    @property
    def description(self) -> str:
        return f"{self.name} ({self._card.device_kind}{', simulated' if self.simulator else ''})"

    def kv_memory_bytes(self, utilization: float | None, weight_bytes: int = 0) -> int:
        """`memory` describes JAX's pool, which is that share of the card already."""
        if self.simulator:
            return super().kv_memory_bytes(utilization, weight_bytes)
        return _free_within(self.least_free_memory(), int(self._card_bytes * (utilization or 1)))

    def token_buckets(self, max_num_batched_tokens: int) -> tuple[int, ...]:
        largest = max_num_batched_tokens + -max_num_batched_tokens % _BUCKET_MULTIPLE
        doubling = geometric_buckets(_BUCKET_MULTIPLE, 2, largest)
        halfway = geometric_buckets(_DOUBLES_UP_TO * 3 // 2, 2, largest)
        return tuple(sorted({*doubling, *halfway}))

    def pack_stack(self, weights: Any) -> Any:
        return matmul.pack_stack(weights, self._card, self.dtype)

    def matmul(self, x: jax.Array, packed: Any, num_rows: jax.Array) -> jax.Array:
        return matmul.matmul(x, packed, num_rows, card=self._card, launch=self._launch)

    def grouped_matmul(self, x: jax.Array, packed: Any, group_sizes: jax.Array) -> jax.Array:
        return matmul.grouped_matmul(x, packed, group_sizes, card=self._card, launch=self._launch)

    def paged_attention(self, *inputs: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        return attention.paged_attention(*inputs, **options, card=self._card, launch=self._launch)

    def latent_attention(self, *inputs: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        return attention.latent_attention(*inputs, **options, card=self._card, launch=self._launch)

    def encoder_attention(self, *inputs: Any, **options: Any) -> jax.Array:
        return attention.encoder_attention(*inputs, **options, card=self._card, launch=self._launch)


def _batch_limits(card: Card, memory_bytes: int) -> tuple[int, int]:
    """Return the default tokens and sequences of a step.

    A full step holds up every stream, so only Hopper and later get large ones. The sampler's arrays grow
    with the sequences, and would take too much of a small card.
    """
    if memory_bytes >= 64 * _GIB and card.compute_capability >= 90:
        return 8192, 512
    return 2048, 256 if memory_bytes >= 32 * _GIB else 128


def _free_within(pool: Memory, allowed_bytes: int) -> int:
    return max(0, pool.free_bytes - max(0, pool.total_bytes - allowed_bytes))


def _unless_in_xla_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that the operator has set, since a program's own would override XLA_FLAGS."""
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in options.items() if name not in given}
