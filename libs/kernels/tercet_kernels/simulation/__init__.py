"""Runs an accelerator's real Pallas kernels on the CPU, in JAX's interpreter.

`simulator.py` traces a kernel for the chip, and calls it from a CPU program. `tpu_interpreter.py` has JAX
turn each Pallas call into a program of plain operations and callbacks, which `tpu_memory.py` serves.
`evaluator.py` runs that program with the NumPy operations of `numpy_ops.py`, since XLA would take about a
minute to compile it.
"""
