import httpx
import pytest

from tests.core.harness import DECODE, PREFILL
from tests.support.fake_cell import fake_cell


@pytest.fixture(scope="package")
def pair():
    with fake_cell(workers=[{"role": PREFILL}, {"role": DECODE}], max_queued_sequences=4) as cell:
        yield cell


@pytest.fixture
def http(pair):
    with httpx.Client(base_url=pair.http_url, timeout=60, trust_env=False, verify=False) as client:
        yield client
