"""Lowers a function for a card that is not here."""

import jax
from jax.sharding import AbstractMesh

from tercet_worker.planning.gpu_compiler import mosaic_for


def lower_for(card, function, *arrays, **jit_options):
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card.abstract_device)),
        mosaic_for(card),
    ):
        return jax.jit(function, **jit_options).trace(*arrays).lower(lowering_platforms=("cuda",))
