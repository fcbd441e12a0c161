"""Lowers a function for a card that is not here."""

from unittest import mock

import jax
from jax.experimental.mosaic.gpu import utils as mosaic_utils
from jax.sharding import AbstractMesh


def lower_for(card, function, *arrays, **jit_options):
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=card.abstract_device)),
        # Mosaic takes any abstract GPU for Hopper.
        mock.patch.object(mosaic_utils, "_infer_arch", lambda: divmod(card.compute_capability, 10)),
    ):
        return jax.jit(function, **jit_options).trace(*arrays).lower(lowering_platforms=("cuda",))
