import contextlib
import dataclasses

import httpx
import pytest

import tercet
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_pooling import EMBEDDER, RERANKER, bag_of_tokens, pooling

MINI_LM = (
    "sentence-transformers/all-MiniLM-L6-v2"  # Only its tokenizer is used here. It has no chat template.
)
CLASSIFIER = dataclasses.replace(RERANKER, size=3, labels=("no", "maybe", "yes"), activation="softmax")
MAX_TOKENS = 32


@contextlib.contextmanager
def pooling_cell(config, num_workers=1, **settings):
    """A fake cell with an HTTP client, `http`, and a Python one, `client`."""
    workers = [pooling(config, max_model_len=MAX_TOKENS, vocab_size=30522)] * num_workers
    key = settings.get("api_key", [None])[0]
    headers = {"authorization": f"Bearer {key}"} if key else {}
    with (
        fake_cell(model=MINI_LM, workers=workers, served_model_name=("fake",), **settings) as cell,
        httpx.Client(
            base_url=cell.http_url, headers=headers, timeout=60, trust_env=False, verify=False
        ) as cell.http,
        tercet.Client(cell.grpc_address, timeout=60, resume_timeout=0, api_key=key) as cell.client,
    ):
        cell.tokenizer.no_padding()
        cell.tokenizer.no_truncation()
        yield cell


def sent(cell):
    """The token ids of each input that the workers were given."""
    return [list(new.token_ids) for worker in cell.workers for plan in worker.plans for new in plan.added]


def _reset(cell):
    """A test that leaks a sequence or memory fails here."""
    for worker in cell.workers:
        worker.script = bag_of_tokens
        worker.plans.clear()
    yield cell
    for worker in cell.workers:
        worker.paused = False
    cell.wait_idle()
    wait_until(lambda: not cell.sample("tercet_client_memory_bytes"))
    assert not cell.sample("tercet_queued_sequences")


@pytest.fixture(scope="package")
def shared_embedder():
    with pooling_cell(EMBEDDER, 2, max_queued_sequences=1024) as cell:
        yield cell


@pytest.fixture(scope="package")
def shared_reranker():
    with pooling_cell(RERANKER) as cell:
        yield cell


@pytest.fixture
def embedder(shared_embedder):
    yield from _reset(shared_embedder)


@pytest.fixture
def reranker(shared_reranker):
    yield from _reset(shared_reranker)
