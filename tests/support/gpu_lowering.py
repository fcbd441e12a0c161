"""Lowers a function for a card that is not here."""

import jax
from jax.sharding import AbstractMesh


def lower_for(card, function, *arrays, **jit_options):
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card.abstract_device)):
        return jax.jit(function, **jit_options).trace(*arrays).lower(lowering_platforms=("cuda",))
