"""Runs Triton kernels in JAX's own interpreter, as a second opinion on Tercet's."""

from contextlib import contextmanager
from unittest import mock

import jax
from jax.experimental import pallas as pl


@contextmanager
def jax_own_interpreter():
    """Yields a launcher, and a list that gets the name of each kernel that is interpreted."""
    pallas_call, names = pl.pallas_call, []

    def interpreted(kernel, **options):
        names.append(options["name"])
        return pallas_call(kernel, interpret=True, **options)

    def launch(function, *arrays, **options):
        """It bypasses the function's `jax.jit`, so that no trace is shared with another launcher."""
        return jax.jit(lambda *inputs: function.__wrapped__(*inputs, **options))(*arrays)

    with mock.patch.object(pl, "pallas_call", interpreted):
        yield launch, names
