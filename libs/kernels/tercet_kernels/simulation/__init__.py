"""Runs an accelerator's real Pallas kernels on the CPU.

`simulator.py` traces a kernel for the chip, and calls it from a CPU program. `evaluator.py` runs it with the
NumPy operations of `numpy_ops.py`, since XLA would take about a minute to compile it.

For a TPU, `tpu_interpreter.py` has JAX's interpreter turn each Pallas call into plain operations and
callbacks, which `tpu_memory.py` serves. For a GPU, `gpu_interpreter.py` runs the kernel's own operations for
each program of its grid, and `gpu_memory.py` serves its loads and stores.
"""
