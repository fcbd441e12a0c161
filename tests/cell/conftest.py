"""A real worker that verifies drafts, and a real drafter of each kind. Tests bring their own schedulers."""

from contextlib import ExitStack

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.rpc import is_serving
from tests.cell.prompts import LOOPING, QUOTING
from tests.support.endpoints import MODEL, wait_until
from tests.support.processes import START_SECONDS, tercet


class Role(ExitStack):
    """A role's process. It listens at once, so several can load side by side."""

    def __init__(self, name, *flags):
        super().__init__()
        self._arguments = (name, MODEL, *flags)
        self._start(0)

    def restart(self):
        """On the same port."""
        self.close()
        self._start(self.address.rpartition(":")[2])

    def wait_ready(self):
        wait_until(lambda: is_serving(self.address) or self.process.poll() is not None, START_SECONDS)
        assert self.process.poll() is None, self.command.output
        return self

    def _start(self, port):
        self.command = self.enter_context(tercet(*self._arguments, f"--grpc-port={port}"))
        self.process = self.command.process
        self.address = self.command.wait_for(r"127\.0\.0\.1:\d+")[0]


def _worker(role):
    """Has the bits of `cell`, and takes drafts of either kind. Call `wait_ready`, as with the drafters."""
    # The timeout is so long that a busy machine loses no drafts.
    flags = ["--speculative=eagle3", "--num-speculative-tokens=4", "--draft-timeout-ms=2000"]
    sizes = ["--max-num-batched-tokens=24", "--kv-cache-tokens=4096"]  # Two buckets, for a quick start.
    return Role("worker", "--dtype=float32", f"--role={role}", *sizes, *flags)


@pytest.fixture(scope="session")
def verifying_worker():
    with _worker("decode") as worker:
        yield worker


@pytest.fixture(scope="session")
def prefill_worker(verifying_worker):
    verifying_worker.wait_ready()  # It then finds its programs in the cache.
    with _worker("prefill") as worker:
        yield worker


@pytest.fixture
def doomed_worker(verifying_worker):
    """A decode worker for one test to kill."""
    verifying_worker.wait_ready()
    with _worker("decode") as worker:
        yield worker


@pytest.fixture(scope="session")
def ngram_drafter():
    with Role("drafter", "--speculative=ngram") as drafter:
        yield drafter


@pytest.fixture(scope="session")
def eagle3_drafter(cell, tmp_path_factory):
    """Its head knows the greedy replies to QUOTING and LOOPING, and little else."""
    from tests.support.checkpoints import published_checkpoint
    from tests.support.memorizing import memorizing_head

    prompts = [pb.Prompt(text=QUOTING), pb.Prompt(text=LOOPING)]
    request = pb.GenerateRequest(prompts=prompts, temperature=0, max_tokens=80)
    choices = cell.stub.Generate(request).choices
    head = memorizing_head(tmp_path_factory.mktemp("head"), published_checkpoint(MODEL), choices)
    with Role(
        "drafter", "--speculative=eagle3", f"--draft-model={head}", "--kv-cache-tokens=4096"
    ) as drafter:
        yield drafter
