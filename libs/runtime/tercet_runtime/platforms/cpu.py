"""The CPU: Tercet's native kernels, with float32 activations and sums."""

import functools
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tercet_common.errors import StartupError
from tercet_kernels import cpu
from tercet_kernels.cpu import encoder_ops, lora, recurrent, sparse
from tercet_kernels.quantized import INT4, INT8
from tercet_platform import Memory, Platform, Setup
from tercet_platform.interface import geometric_buckets
from tercet_runtime.platforms.flags import ANY_SIZE, FP8_CACHES, quantization_rules_of
from tercet_runtime.platforms.host_memory import host_memory

# Workers share the host with each other and with everything else, so the default pool is modest.
_DEFAULT_KV_SHARE = 1 / 16
_MAX_DEFAULT_KV_BYTES = 8 << 30
# Libraries and programs after a cold start. A warm one holds less, but must arrive at the same pool.
_OVERHEAD_BYTES = 2 << 30
# Integer products round the activations too, so they are used only for codes that the operator asked for.
_INTEGER_SCHEMES = {"int8": INT8, "int4": INT4}


class CpuPlatform(Platform):
    name = jax_backend = "cpu"
    dtypes = ("float16", "bfloat16", "float32")  # They choose the products and the default KV cache.
    kv_cache_dtypes = ("float16", "float32", "bfloat16", *FP8_CACHES)
    takes_quantized_weights = True
    tensor_parallel_sizes = pipeline_parallel_sizes = data_parallel_sizes = ANY_SIZE

    block_size = cpu.BLOCK_SIZE
    attention_options = ("window", "soft_cap", "sinks", "key_ends", "alibi_slopes")
    is_batch_invariant = True
    skips_padding = True
    doubling_tokens = 8
    # XLA orders a sum by the shape of its operand. One row at a time always has the same shape.
    sampler_tile_rows = 1
    reserves_sampler_memory = False
    staging_share = 0  # KV transfers take host memory as they need it.
    burst_bytes = 2_300_000_000  # Two cores read them in under a tenth of a second.
    compiler_options = MappingProxyType(
        {
            # YNNPACK's reductions give a row different bits in batches of different sizes.
            "xla_cpu_experimental_ynn_fusion_type": "",
            # The kernels' threads hold every core, and XLA's own loops are too short to be worth splitting.
            "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
        }
    )

    matmul = fused_matmul = staticmethod(cpu.matmul)
    biased_matmul = staticmethod(encoder_ops.biased_matmul)
    gelu = staticmethod(encoder_ops.gelu)
    embed = staticmethod(cpu.embed)
    grouped_matmul = staticmethod(cpu.grouped_matmul)
    matmul_by_head = staticmethod(cpu.matmul_by_head)
    cache_shape = staticmethod(cpu.cache_shape)
    latent_attention = staticmethod(cpu.latent_attention)
    select_keys = staticmethod(sparse.select_keys)
    select_blocks = staticmethod(sparse.select_blocks)
    write_rows = staticmethod(sparse.write_rows)
    pool_rows = staticmethod(sparse.pool_rows)
    sparse_attention = staticmethod(sparse.sparse_attention)
    hyper_connection = staticmethod(sparse.hyper_connection)
    rms_norm = staticmethod(cpu.rms_norm)
    layer_norm = staticmethod(cpu.layer_norm)
    silu_and_mul = staticmethod(cpu.silu_and_mul)
    add_low_rank = staticmethod(lora.add_low_rank)
    causal_conv = staticmethod(recurrent.causal_conv)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    mamba2_scan = staticmethod(recurrent.mamba2_scan)
    gated_rms_norm = staticmethod(recurrent.gated_rms_norm)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        try:
            isa = cpu.instruction_set()
        except cpu.KernelsUnavailableError as error:
            raise StartupError(str(error)) from error
        # XLA's own code uses whatever this processor has.
        cpuinfo = Path("/proc/cpuinfo").read_text()
        processor = re.findall(r"^(?:model name|CPU part|flags|Features)\b.*", cpuinfo, re.MULTILINE)
        self.fingerprint = "\n".join([isa, *sorted(set(processor))])

        wants_pairs = (
            cpu.pairs_are_faster() if setup.requested_dtype == "auto" else setup.dtype == jnp.bfloat16
        )
        self._is_paired = wants_pairs and cpu.multiplies_pairs()  # Whether products are in bfloat16 pairs.
        # AMX changes the results of bfloat16 products. Other extensions, such as VNNI, change none.
        self.instruction_set = isa if self._is_paired and cpu.has_amx() else isa.partition("-")[0]
        self.dtype = jnp.dtype("float32")
        if setup.requested_kv_cache_dtype == "auto":
            unpaired = "float32" if setup.dtype == jnp.float32 else "float16"
            self.kv_cache_dtype = jnp.dtype("bfloat16" if self._is_paired else unpaired)
        rules = quantization_rules_of(self)
        self._packing: dict[str, Any] = {
            "compact": True,
            "paired": self._is_paired,
            "integer_products": [code for name, code in _INTEGER_SCHEMES.items() if rules.uses(name)],
        }
        self.rotary_attention = functools.partial(cpu.rotary_attention, paired=self._is_paired)

    @property
    def description(self) -> str:
        threads = cpu.num_threads()
        kernels = cpu.instruction_set() + (" with bfloat16 products" if self._is_paired else "")
        return f"cpu ({kernels}, {threads} thread{'s' if threads > 1 else ''})"

    @property
    def precision(self) -> str:
        return "bfloat16" if self._is_paired else "float32"

    def memory(self, device: jax.Device) -> Memory:
        return host_memory()

    def kv_memory_bytes(self, utilization: float | None, weight_bytes: int = 0) -> int:
        total, free = host_memory()
        if utilization is None:
            return min(int(total * _DEFAULT_KV_SHARE), _MAX_DEFAULT_KV_BYTES, free // 2)
        return max(0, min(int(total * utilization) - weight_bytes - _OVERHEAD_BYTES, free))

    def token_buckets(self, max_num_batched_tokens: int) -> tuple[int, ...]:
        # The kernels skip rows of padding, so few buckets cost little and keep start-up short.
        return geometric_buckets(4, 6, max_num_batched_tokens)

    def weight_dtype(self, checkpoint_dtype: np.dtype[Any]) -> np.dtype[Any]:
        return checkpoint_dtype

    def pack_weight(self, weight: Any) -> Any:
        return cpu.pack_weight(weight, **self._packing)

    def pack_stack(self, weights: Any) -> Any:
        return cpu.pack_stack(weights, **self._packing)

    def paged_attention(self, *inputs: Any, **options: Any) -> tuple[jax.Array, jax.Array]:
        return cpu.paged_attention(*inputs, paired=self._is_paired, **options)

    def encoder_attention(self, *inputs: Any, **options: Any) -> jax.Array:
        return encoder_ops.encoder_attention(*inputs, paired=self._is_paired, **options)
