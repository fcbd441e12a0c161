import pytest

from tests.support.fake_adapters import lora_limits
from tests.support.fake_cell import fake_cell
from tests.support.fake_device import count_up


@pytest.fixture(scope="package")
def shared_cell():
    """Its queue is shorter than the tests' lists of prompts."""
    with fake_cell(
        workers=[{"lora_limits": lora_limits(), "max_model_len": 512}],
        served_model_name=("fake",),
        api_key=("key",),
        max_queued_sequences=16,
        lora_dir="/",
    ) as cell:
        yield cell


@pytest.fixture
def cell(shared_cell):
    shared_cell.worker.script, shared_cell.worker.paused = count_up, False
    return shared_cell
