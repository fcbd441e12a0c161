"""How XLA compiles a program for a GPU."""

COMPILER_OPTIONS = {
    # No atomic sums, and no autotuning: timings would give each worker its own tiles, and so its own bits.
    "xla_gpu_deterministic_ops": True,
    # Matmuls go to cuBLAS. With no timings to go by, XLA would take its own emitter, with untuned tiles.
    "xla_gpu_enable_triton_gemm": False,
    # Should the operator turn autotuning on, a host must still be able to compile without the others.
    "xla_gpu_shard_autotuning": False,
}
