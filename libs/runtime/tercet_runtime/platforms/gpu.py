"""Any GPU, on the plain JAX kernels. It is correct, not tuned. `cuda.py` adds kernels for NVIDIA's."""

from tercet_kernels import chunked_scan
from tercet_platform import Platform, Setup
from tercet_runtime.platforms.devices import device_memory
from tercet_runtime.platforms.flags import ANY_SIZE, FP8_CACHES


class GpuPlatform(Platform):
    name = jax_backend = "gpu"
    dtypes = ("bfloat16", "float16", "float32")
    kv_cache_dtypes = (*dtypes, *FP8_CACHES)
    takes_quantized_weights = True
    tensor_parallel_sizes = pipeline_parallel_sizes = data_parallel_sizes = ANY_SIZE

    memory = staticmethod(device_memory)
    causal_conv = staticmethod(chunked_scan.causal_conv)
    gated_delta_rule = staticmethod(chunked_scan.gated_delta_rule)
    mamba2_scan = staticmethod(chunked_scan.mamba2_scan)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.requested_kv_cache_dtype == "auto":
            self.kv_cache_dtype = self.dtype
