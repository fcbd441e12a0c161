"""Compiles a function for a card that is not here, with JAX's CUDA plug-in, and reads what XLA made of it."""

import functools
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tercet_kernels.launcher import on_mesh
from tercet_runtime.gpu_host import has_cuda_plugin
from tercet_worker.planning.gpu_compiler import compile_only_devices

needs_compiler = pytest.mark.skipif(not has_cuda_plugin(), reason="JAX's CUDA plug-in is not installed")
NO_SPILLS = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}


class Launch(NamedTuple):
    name: str
    shared_memory_bytes: int
    ptx: str


def compile_for(card, function, *shapes, folder, options=None, **jit_options):
    """Returns the compiled `function(*shapes, launch=)`, and its launches of XLA's and Triton's kernels."""
    mesh = Mesh(np.array(compile_only_devices(card, 1)), ("card",))
    placed = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, PartitionSpec()))
    options = {"xla_dump_to": str(folder), "xla_dump_emitter_re": "^ptx$", **(options or {})}
    jitted = jax.jit(
        functools.partial(function, launch=on_mesh(mesh)), compiler_options=options, **jit_options
    )
    compiled = jitted.lower(*jax.tree.map(lambda each: placed(each.shape, each.dtype), shapes)).compile()
    texts = [path.read_text() for path in folder.glob("*.ptx")]
    by_name = {name: text for text in texts for name in re.findall(r"\.entry (\w+)", text)}
    (sequence,) = folder.glob("*.thunk_sequence.txt")
    launches = re.findall(r"kernel=(\w+),.* shmem_bytes=(\d+)", sequence.read_text())
    return compiled, [Launch(name, int(size), by_name[name]) for name, size in launches]
