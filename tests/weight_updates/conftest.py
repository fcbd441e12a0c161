from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

import tercet
from tests.support.fake_cell import cell_of

ADMIN_KEY = "admin"


@contextmanager
def trainers_cell(workers, **settings):
    """A cell that also has a `client` and an `http` client, both with the admin key."""
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with (
        cell_of(workers, **{"admin_key": ADMIN_KEY, "worker_wait_timeout": 30} | settings) as cell,
        tercet.Client(cell.grpc_address, api_key=ADMIN_KEY, timeout=120, resume_timeout=0) as cell.client,
        httpx.Client(base_url=cell.http_url, headers=headers, timeout=120, trust_env=False) as cell.http,
    ):
        yield cell


def refusal(call, *arguments, **options):
    with pytest.raises(tercet.TercetError) as caught:
        call(*arguments, **options)
    return caught.value


def num_live(cell):
    return sum(worker.live for worker in cell.status().workers)


@pytest.fixture
def threads():
    threads = ThreadPoolExecutor(8)
    yield threads
    threads.shutdown(wait=False)  # After a failure, a call may still be waiting.
