"""Ways to make a test of a model cheaper, where neither its depth nor XLA's optimizations matter."""

import pytest

from tests.support.families import FAMILIES

NO_OPTIMIZATION = {"xla_backend_optimization_level": 0}


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    """For a conftest to import. On tiny tensors and busy cores, threads spend their time waiting."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def with_one_layer(family):
    """Its settings. The layer has experts if the family does."""
    settings = FAMILIES[family] | {"num_hidden_layers": 1}
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"][:1]
    if "first_k_dense_replace" in settings:
        settings["first_k_dense_replace"] = 0
    return settings


def unoptimized(platform):
    platform.compiler_options = platform.compiler_options | NO_OPTIMIZATION
    return platform
