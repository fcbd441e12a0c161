"""A TPU: upstream Pallas attention, scans and grouped matmul, and XLA for the rest, in bfloat16."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from tercet_common.errors import StartupError
from tercet_kernels import chunked_scan, tpu, tpu_encoder_attention, tpu_recurrent, tpu_sparse
from tercet_kernels.launcher import Launcher, on_mesh
from tercet_kernels.simulation.simulator import Simulator
from tercet_kernels.simulation.tpu_interpreter import DEVICE_KINDS, TpuInterpreter
from tercet_platform import Platform, Setup
from tercet_platform.meshes import Meshes
from tercet_runtime.platforms import missing_kernels
from tercet_runtime.platforms.devices import device_memory
from tercet_runtime.platforms.flags import ANY_SIZE, FP8_CACHES

CHIPS = {"v5e": pltpu.ChipVersion.TPU_V5E, "v6e": pltpu.ChipVersion.TPU_V6E, "v7x": pltpu.ChipVersion.TPU_7X}

_OLDEST_GENERATION = 5  # The attention kernel supports none before it.
_OLDEST_WITH_LATENT_KERNEL = 7  # tokamax supports none of its MLA kernels before it, so they run plain JAX.
_OLDEST_WITH_FP4 = 7
_BLOCK_ID_BYTES = 4
# They let the compiler run a collective in parts, beside the matmul that feeds or follows it.
_OVERLAP_OPTIONS = {
    "xla_tpu_all_gather_collective_matmul_mode": "post_spmd_conservative",
    "xla_tpu_reduce_scatter_collective_matmul_mode": "post_spmd_conservative",
}


class TpuPlatform(Platform):
    name = jax_backend = "tpu"
    dtypes = ("bfloat16",)
    kv_cache_dtypes = ("bfloat16", *FP8_CACHES)
    takes_quantized_weights = True
    tensor_parallel_sizes = pipeline_parallel_sizes = data_parallel_sizes = ANY_SIZE

    default_max_num_batched_tokens = 2048
    default_max_num_seqs = 256
    attention_options = ("window", "soft_cap", "sinks", "key_ends")
    caches_nan = False  # See tercet_kernels/nan_isolation.py.

    matmul = staticmethod(tpu.matmul)
    memory = staticmethod(device_memory)

    def __init__(self, setup: Setup, simulated_chip: pltpu.ChipVersion | None = None) -> None:
        """The device may be compile-only.

        With `simulated_chip` it is a CPU: everything is as on that chip, and the kernels are interpreted.
        """
        super().__init__(setup)
        (mesh,) = self.meshes.stages
        if simulated_chip is None:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                self._chip = chip = pltpu.get_tpu_info()
            # Otherwise v7x would copy every weight into another tiling before the loop, on each call.
            self.loop_compiler_options = {"xla_tpu_control_large_2nd_minor_layout_for_x16": False}
        else:
            self._chip = chip = pltpu.get_tpu_info_for_chip(simulated_chip, 1)
        if chip.generation < _OLDEST_GENERATION:
            raise StartupError(f"TPU {chip.chip_version} is too old: Tercet needs v5e or later.")
        # `fp8` means the kind that the matrix unit reads.
        if setup.requested_kv_cache_dtype == "fp8" and not chip.is_matmul_supported(
            jnp.bfloat16, jnp.float8_e4m3fn
        ):
            self.kv_cache_dtype = jnp.dtype(jnp.float8_e5m2)
        self.block_size = chip.mxu_column_size  # It divides every tile of the attention kernel.
        # A weight is two bytes, and two operations for each token.
        self.doubling_tokens = int(chip.bf16_ops_per_second / chip.mem_bw_bytes_per_second)
        self._has_fp8_cache = self.kv_cache_dtype.itemsize == 1
        self._has_latent_kernel = chip.generation >= _OLDEST_WITH_LATENT_KERNEL
        self.simulator = simulated_chip and Simulator(TpuInterpreter(DEVICE_KINDS[simulated_chip]))
        self._launch: Launcher = self.simulator or on_mesh(mesh)

    @property
    def description(self) -> str:
        return (
            f"{self.name} ({self._chip.chip_version}, simulated)" if self.simulator else super().description
        )

    def use_meshes(self, meshes: Meshes) -> None:
        super().use_meshes(meshes)
        if meshes.parallelism.shards > 1 and self.setup.device.platform == "tpu":
            self.compiler_options = _OVERLAP_OPTIONS

    def grouped_matmul(self, x: jax.Array, packed: Any, group_sizes: jax.Array) -> jax.Array:
        reads_fp4 = self._chip.generation >= _OLDEST_WITH_FP4
        return tpu.grouped_matmul(x, packed, group_sizes, launch=self._launch, reads_fp4=reads_fp4)

    def cache_shape(self, *sizes: Any, **named: Any) -> tuple[int, ...]:
        return tpu.cache_shape(*sizes, **named, dtype=self.kv_cache_dtype, chip=self._chip.chip_version)

    def paged_attention(self, *inputs: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        return tpu.paged_attention(*inputs, **options, launch=self._launch)

    def encoder_attention(self, *inputs: Any, **options: Any) -> jax.Array:
        return tpu_encoder_attention.encoder_attention(*inputs, **options, launch=self._launch)

    def unpack_heads(self, blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
        return tpu.unpack_heads(blocks, num_kv_heads, head_dim) if self._has_fp8_cache else blocks

    def pack_heads(self, blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
        return tpu.pack_heads(blocks, num_kv_heads, head_dim) if self._has_fp8_cache else blocks

    def latent_block_size(self, max_model_len: int, max_num_seqs: int) -> int:
        """Double the blocks until all block tables fit half of the scalar memory, where MLA keeps them."""
        size, max_block_ids = self.block_size, self._chip.smem_capacity_bytes // 2 // _BLOCK_ID_BYTES
        if self._has_latent_kernel:
            while size < max_model_len and max_num_seqs * math.ceil(max_model_len / size) > max_block_ids:
                size *= 2
        return size

    def latent_cache_shape(self, *sizes: Any, **named: Any) -> tuple[int, ...]:
        shape = tpu.latent_cache_shape if self._has_latent_kernel else super().latent_cache_shape
        return shape(*sizes, **named)

    def latent_attention(self, *inputs: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        if self._has_latent_kernel:
            return tpu.latent_attention(*inputs, **options, launch=self._launch)
        return super().latent_attention(*inputs, **options)

    def index_cache(
        self, num_blocks: int, keys_per_block: int, head_dim: int, tokens_per_key: int
    ) -> jax.ShapeDtypeStruct:
        if self._has_latent_kernel and tpu_sparse.fits_indexer(head_dim, tokens_per_key):
            return tpu_sparse.index_cache(num_blocks, keys_per_block)
        return super().index_cache(num_blocks, keys_per_block, head_dim, tokens_per_key)

    def select_keys(
        self, q: jax.Array, *inputs: Any, top_k: int, tokens_per_key: int
    ) -> tuple[jax.Array, jax.Array]:
        if self._has_latent_kernel and tpu_sparse.fits_indexer(q.shape[2], tokens_per_key):
            return tpu_sparse.select_keys(q, *inputs, top_k=top_k, launch=self._launch)
        return super().select_keys(q, *inputs, top_k=top_k, tokens_per_key=tokens_per_key)

    def causal_conv(self, x: Any, conv: Any, *inputs: Any, **options: Any) -> Any:
        return chunked_scan.causal_conv(x, conv, *inputs, **options, convolve=self._convolution(conv))

    def gated_delta_rule(self, *inputs: Any, beta_scale: float = 1.0) -> Any:
        _qkv, _a, _b, conv, _decay, states, layout = inputs
        reason = tpu_recurrent.why_no_delta_kernel(self._chip, states, layout.states.max_window, beta_scale)
        if reason is None:
            return tpu_recurrent.gated_delta_rule(*inputs, launch=self._launch)
        _log_missing_kernel("The gated delta rule", reason)
        return chunked_scan.gated_delta_rule(*inputs, beta_scale=beta_scale, convolve=self._convolution(conv))

    def mamba2_scan(self, xbc: Any, dt: Any, conv: Any, *inputs: Any, **options: Any) -> Any:
        _log_missing_kernel("Mamba 2's decode step", "tokamax's takes only chunks of a prompt")
        options["advance"] = functools.partial(tpu_recurrent.advance_mamba2, launch=self._launch)
        options["chunk_tokens"] = tpu_recurrent.MAMBA2_CHUNK_TOKENS
        return chunked_scan.mamba2_scan(xbc, dt, conv, *inputs, **options, convolve=self._convolution(conv))

    def _convolution(self, conv: Any) -> chunked_scan.Convolve:
        if reason := tpu_recurrent.why_no_conv_kernel(conv):
            _log_missing_kernel("The causal convolution", reason)
            return chunked_scan.convolve
        return functools.partial(tpu_recurrent.convolve, launch=self._launch)


def _log_missing_kernel(what: str, reason: str) -> None:
    missing_kernels.log_once(f"{what} has no kernel on this TPU, and runs in plain JAX: {reason}.")
