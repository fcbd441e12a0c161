"""Makes Pallas and tokamax believe that they are tracing for a TPU."""

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

DEVICE_KINDS = {"TPU_V5E": "TPU v5 lite", "TPU_V6E": "TPU v6 lite", "TPU_7X": "TPU7x"}


def directly(kernel, *arrays, **options):
    """A launcher for use under `on_chip`."""
    return kernel(*arrays, **options)


def on_chip(device_kind):
    """A context like that inside a worker's program, where every axis of the mesh is manual."""
    device = AbstractDevice(device_kind=device_kind, num_cores=1, platform="tpu")
    mesh = AbstractMesh((1, 1), ("data", "model"), (AxisType.Manual,) * 2, abstract_device=device)
    return jax.sharding.use_abstract_mesh(mesh)
