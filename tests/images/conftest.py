import httpx
import pytest

from tests.support.endpoints import wait_until
from tests.support.media_front import media_bench, media_front


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("qwen3_vl")


@pytest.fixture(scope="package")
def bench(folder):
    return media_bench(folder)


@pytest.fixture(scope="package")
def shared_front(folder):
    with media_front(folder, tool_call_parser="hermes") as front:
        yield front


@pytest.fixture
def front(shared_front):
    """A test that leaks memory fails here."""
    yield shared_front
    wait_until(lambda: not any(shared_front.bench.handler.budget.used_bytes.values()))


@pytest.fixture
def http(front):
    with httpx.Client(base_url=front.http_url, timeout=60, trust_env=False, verify=False) as client:
        yield client
