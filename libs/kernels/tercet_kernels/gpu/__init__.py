"""Kernels for NVIDIA's GPUs, in Pallas. docs/kernels.md says why they use its Triton back end."""
