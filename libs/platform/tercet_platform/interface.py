"""What a platform implements.

Plug-ins rely on all of it, so it may only grow, and only by members with defaults. A method is never passed a
new argument unless the plug-in has declared that it takes it. Members that begin with `_` are the plug-in's.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_kernels import hyper_connection, lora, recurrent, reference, sparse
from tercet_kernels.encoder_attention import encoder_attention
from tercet_kernels.layout import TokenLayout
from tercet_platform.meshes import Meshes

DEFAULT_UTILIZATION = 0.9  # The rest holds activations and compiled programs.
_SMALLEST_BUCKET = 16


class Memory(NamedTuple):
    total_bytes: int
    free_bytes: int


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What the user chose, out of what the platform declares."""

    device: jax.Device  # The replica's first, which may be another host's. The rest are of its kind.
    dtype: np.dtype[Any]
    kv_cache_dtype: np.dtype[Any]
    quantization: str | None
    quantization_rules: tuple[str, ...] = ()
    # The two flags as they were given, for a platform that settles `auto` or `fp8` by its device.
    requested_dtype: str = "auto"
    requested_kv_cache_dtype: str = "auto"


class Platform(ABC):
    """A kind of device. A plug-in names its subclass in an entry point of the group `tercet.platforms`.

    The kernels are those of `tercet_kernels.reference`, which describes them, until they are overridden. Each
    is traced for one device, and is given that device's share of the weights and heads.
    """

    # Declarations, which are read from the class before any device is opened. `auto` is the first dtype.
    jax_backend: ClassVar[str]  # As JAX_PLATFORMS spells it.
    dtypes: ClassVar[Sequence[str]]  # Out of bfloat16, float16 and float32.
    kv_cache_dtypes: ClassVar[Sequence[str]] = ()  # Those, fp8_e4m3 and fp8_e5m2. With none, it is `dtype`.
    quantizations: ClassVar[Sequence[str]] = ()  # The schemes that `pack_weight` applies itself.
    takes_quantized_weights: ClassVar[bool] = (
        False  # Whether `pack_weight` and `pack_stack` take `Quantized`.
    )
    tensor_parallel_sizes: ClassVar[Sequence[int]] = (1,)
    pipeline_parallel_sizes: ClassVar[Sequence[int]] = (1,)
    data_parallel_sizes: ClassVar[Sequence[int]] = (1,)

    # Settings, which are read from the instance, so `__init__` may set them.
    block_size: int = 16  # Tokens in a block of the KV cache.
    default_max_num_seqs: int = 64
    default_max_num_batched_tokens: int = 512
    compiler_options: Mapping[str, Any] = MappingProxyType({})  # For `jax.jit`.
    # More of them, for a program that reads the weights inside a loop.
    loop_compiler_options: Mapping[str, Any] = MappingProxyType({})
    matmul_precision: str | None = None  # `jax.default_matmul_precision`, while a model is traced.
    # Which of window, soft_cap, sinks, key_ends and alibi_slopes an overridden `paged_attention` takes.
    attention_options: Sequence[str] = ()
    # Whatever compiled programs depend on outside the platform's package, such as a driver's version.
    fingerprint: str = ""
    instruction_set: str = ""  # Set it if the platform has several, whose results differ in their last bits.
    is_batch_invariant: bool = False  # Whether a row has the same bits in any batch, bucket and chunking.
    skips_padding: bool = False  # Whether a matmul pays only for its real rows.
    # Whether a NaN key or value stays NaN in the cache. If not, the worker checks each prefill chunk.
    caches_nan: bool = True
    doubling_tokens: int = 150  # How many tokens take as long to compute as the weights take to read.
    sampler_tile_rows: int | None = None  # The rows that the sampler takes at a time, or None for all.
    reserves_sampler_memory: bool = True  # Whether the KV pool must leave room for the sampler's arrays.
    # Whether it must leave room for a step's temporaries too, whose size the compiler is asked for.
    reserves_step_memory: bool = False
    # The most of KV memory that KV transfers get by default. With 0, what they use comes from elsewhere.
    staging_share: float = 1 / 8
    burst_bytes: int = 0  # A default burst reads this many bytes of weights in all. 0 turns bursts off.
    # If set, it runs in place of a model's rotary embedding and `paged_attention`, on the same cache.
    rotary_attention: Callable[..., tuple[jax.Array, jax.Array]] | None = None

    # Tercet sets these for a plug-in: its name and version, and a hash of its files.
    name: str
    code_digest: str = ""

    def __init__(self, setup: Setup) -> None:
        """An exception stops the worker, and its message is shown."""
        self.setup = setup
        self.dtype = setup.dtype  # The activations' dtype.
        self.kv_cache_dtype = setup.kv_cache_dtype
        self.meshes = Meshes([setup.device])

    def use_meshes(self, meshes: Meshes) -> None:
        """Take all of the replica's devices. Tercet calls it before it traces any kernel."""
        self.meshes = meshes

    def across(self, devices: Sequence[jax.Device], parallelism: Parallelism) -> Self:
        """Return a copy of the platform on other devices."""
        spread = copy.copy(self)
        spread.use_meshes(Meshes(devices, parallelism))
        return spread

    @property
    def description(self) -> str:
        """The device in a few words, for start-up output and status."""
        return f"{self.name} ({self.setup.device.device_kind})"

    @property
    def precision(self) -> str:
        """The dtype of what a matmul multiplies by the weights."""
        return self.dtype.name

    @property
    def quantization(self) -> str | None:
        """Both quantization flags as one string, on which the workers of a cell must agree."""
        scheme, rules = self.setup.quantization, self.setup.quantization_rules
        return " ".join([scheme or "none", *rules]) if rules else scheme

    # Memory and sizes.

    @abstractmethod
    def memory(self, device: jax.Device) -> Memory:
        """Return what one of this host's devices has, and what could be allocated on it now."""

    def least_free_memory(self) -> Memory:
        """Return the memory of this host's device that has the least free."""
        try:
            each = [Memory(*map(int, self.memory(device))) for device in self.meshes.local_devices]
        except Exception as error:  # It may be a plug-in's code.
            reason = f"{type(error).__name__}: {error}"
            raise StartupError(f"The platform {self.name!r} cannot read its memory: {reason}") from error
        return min(each, key=lambda memory: memory.free_bytes)

    def kv_memory_bytes(self, utilization: float | None, weight_bytes: int = 0) -> int:
        """Size the KV pool under --gpu-memory-utilization, once `weight_bytes` of weights are loaded."""
        total, free = self.least_free_memory()
        share = DEFAULT_UTILIZATION if utilization is None else utilization
        return max(0, int(total * share) - (total - free))

    def token_buckets(self, max_num_batched_tokens: int) -> tuple[int, ...]:
        """Return the step sizes to compile, ascending. Only the last holds `max_num_batched_tokens`."""
        largest = max_num_batched_tokens + -max_num_batched_tokens % _SMALLEST_BUCKET
        return geometric_buckets(_SMALLEST_BUCKET, 2, largest)

    # Weights.

    def weight_dtype(self, checkpoint_dtype: np.dtype[Any]) -> np.dtype[Any]:
        """Return the dtype in which unquantized matrices are given to `pack_weight` and `pack_stack`."""
        return self.dtype

    def pack_weight(self, weight: Any) -> Any:
        """Lay a weight [N, K] out for `matmul` and `embed`, as a pytree of NumPy arrays."""
        return weight

    def matmul(self, x: jax.Array, packed: Any, num_rows: jax.Array) -> jax.Array:
        """Multiply x [T, K] by the transposed weight: [T, N]. Rows from `num_rows` on are padding."""
        return reference.matmul(x, packed, num_rows)

    def embed(self, packed: Any, token_ids: jax.Array) -> jax.Array:
        return reference.embed(packed, token_ids)

    def fused_matmul(
        self,
        x: jax.Array,
        packed: Any,
        num_rows: jax.Array,
        *,
        norm: tuple[jax.Array, float] | None = None,
        gated: bool = False,
        addend: jax.Array | None = None,
    ) -> jax.Array:
        """Run `matmul`, with an RMS norm before it, and the SiLU gate and a sum after it, if asked for."""
        product = self.matmul(self.rms_norm(x, *norm, num_rows) if norm else x, packed, num_rows)
        product = self.silu_and_mul(product, num_rows) if gated else product
        return product if addend is None else product + addend

    def biased_matmul(
        self,
        x: jax.Array,
        packed: Any,
        num_rows: jax.Array,
        *,
        norm: tuple[jax.Array, float] | None = None,
        bias: jax.Array | None = None,
        gelu: reference.GeluForm | None = None,
        addend: jax.Array | None = None,
    ) -> jax.Array:
        """Run `matmul`, with an RMS norm before it, and a bias [N], GELU and a sum after it, if asked for."""
        product = self.fused_matmul(x, packed, num_rows, norm=norm)
        product = product if bias is None else product + bias
        product = self.gelu(product, gelu, num_rows) if gelu else product
        return product if addend is None else product + addend

    gelu = staticmethod(reference.gelu)
    rms_norm = staticmethod(reference.rms_norm)
    layer_norm = staticmethod(reference.layer_norm)
    silu_and_mul = staticmethod(reference.silu_and_mul)
    add_low_rank = staticmethod(lora.add_low_rank)  # LoRA.

    # Stacks of weights [G, N, K], with one for each expert or MLA head.

    def pack_stack(self, weights: Any) -> Any:
        return reference.pack_stack(weights)

    def grouped_matmul(self, x: jax.Array, packed: Any, group_sizes: jax.Array) -> jax.Array:
        return reference.grouped_matmul(x, packed, group_sizes)

    def matmul_by_head(self, x: jax.Array, packed: Any, num_rows: jax.Array) -> jax.Array:
        return reference.matmul_by_head(x, packed, num_rows)

    # Attention.

    def cache_shape(
        self, num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int
    ) -> tuple[int, ...]:
        """Return the shape of one layer's cache. The first axis is the blocks; the rest are up to you."""
        return reference.cache_shape(num_blocks, block_size, num_kv_heads, head_dim)

    def paged_attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: TokenLayout, *, scale: float
    ) -> tuple[jax.Array, jax.Array]:
        """Write k and v [T, Hkv, D] to the cache, and attend from q [T, H, D]. Return (output, cache)."""
        return reference.paged_attention(q, k, v, cache, layout, scale=scale)

    def unpack_heads(self, blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
        """Rearrange blocks so that one axis divides by head, if the cache's layout mixes the heads."""
        return blocks

    def pack_heads(self, blocks: jax.Array, num_kv_heads: int, head_dim: int) -> jax.Array:
        """Undo `unpack_heads`."""
        return blocks

    def encoder_attention(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        starts: jax.Array,
        *,
        scale: float,
        window: int | None = None,
    ) -> jax.Array:
        """Attend from q [T, H, D] to k and v [T, Hkv, D] in both directions, within each segment."""
        return encoder_attention(q, k, v, starts, scale=scale, window=window)

    # MLA.

    def latent_block_size(self, max_model_len: int, max_num_seqs: int) -> int:
        """Return the block size for a model with MLA, whose kernel may need shorter block tables."""
        return self.block_size

    latent_cache_shape = staticmethod(reference.latent_cache_shape)
    latent_attention = staticmethod(reference.latent_attention)

    # Sparse attention, which `tercet_kernels.sparse` describes.

    def index_cache(
        self, num_blocks: int, keys_per_block: int, head_dim: int, tokens_per_key: int
    ) -> jax.ShapeDtypeStruct:
        """Describe the cache of `select_keys`. The first axis is the blocks; the rest is up to you."""
        return jax.ShapeDtypeStruct((num_blocks, keys_per_block, head_dim), self.kv_cache_dtype)

    select_keys = staticmethod(sparse.select_keys)
    select_blocks = staticmethod(sparse.select_blocks)
    write_rows = staticmethod(sparse.write_rows)
    pool_rows = staticmethod(sparse.pool_rows)
    sparse_attention = staticmethod(sparse.sparse_attention)
    hyper_connection = staticmethod(hyper_connection.hyper_connection)

    # Recurrent layers, which `tercet_kernels.recurrent` describes.

    causal_conv = staticmethod(recurrent.causal_conv)
    gated_delta_rule = staticmethod(recurrent.gated_delta_rule)
    mamba2_scan = staticmethod(recurrent.mamba2_scan)
    gated_rms_norm = staticmethod(recurrent.gated_rms_norm)


def geometric_buckets(smallest: int, factor: int, largest: int) -> tuple[int, ...]:
    """Return `smallest`, growing by `factor` while below `largest`, and then `largest`."""
    buckets = []
    size = smallest
    while size < largest:
        buckets.append(size)
        size *= factor
    return (*buckets, largest)
