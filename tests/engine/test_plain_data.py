"""The frontend and the real engine need not share a process: everything between them survives pickling."""

import asyncio

import grpc
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import LoraModule
from tercet_scheduler import main
from tercet_scheduler.errors import RequestError
from tercet_scheduler.request_handler import RequestHandler
from tests.engine.requests import request
from tests.lora.folders import write_adapter
from tests.support.fake_adapters import lora_limits
from tests.support.fake_cell import fake_cell
from tests.support.fake_engine import copied
from tests.support.tiny_tokenizers import write_folder


class RemoteEngine:
    """Passes only copies, and passes outputs and aborts late, as a socket would."""

    def __init__(self, engine):
        self._engine = engine
        self._later = asyncio.get_running_loop().call_soon

    def connect(self, on_output):
        self._engine.connect(lambda output: self._later(on_output, copied(output)))

    def served_model(self):
        return copied(self._engine.served_model())

    async def add_requests(self, requests):
        try:
            return copied(await self._engine.add_requests(copied(requests)))
        except RequestError as error:
            raise copied(error) from None

    def abort(self, request_id):
        self._later(self._engine.abort, copied(request_id))


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_folder(folder)
    (folder / "config.json").write_text("{}")
    adapter = LoraModule(name="tuned", path=str(write_adapter(tmp_path_factory.mktemp("adapter"), 1)))
    worker = {"lora_limits": lora_limits(), "vocab_size": 500, "block_size": 4, "num_blocks": 16}
    options = {"model": str(folder), "workers": [worker], "lora_modules": (adapter,)}
    with fake_cell(**options) as direct, pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            main, "RequestHandler", lambda engine, *rest: RequestHandler(RemoteEngine(engine), *rest)
        )
        with fake_cell(**options) as remote:
            yield direct, remote


@pytest.mark.parametrize(
    "options",
    [
        {"length": 5, "logprobs": 2, "prompt_logprobs": 1},
        {"model": "tuned", "priority": -1, "cache_salt": "salt"},
        {"structured_outputs": {"regex": "[a-c]{4}"}, "n": 2},
        {"resume_token_ids": [101, 102], "seed": 7},
    ],
    ids=["logprobs", "adapter", "grammar", "resumed"],
)
def test_a_reply_is_the_same_through_copies(cells, options):
    direct, remote = (cell.stub.Generate(request(max_tokens=20, **options), timeout=60) for cell in cells)
    assert (remote.choices, remote.usage) == (direct.choices, direct.usage)
    assert all(choice.token_ids for choice in remote.choices)


def test_a_stop_string_aborts_the_request_and_later_tokens_are_dropped(cells):
    direct, remote = cells
    stop = [direct.tokenizer.decode([105])]
    (expected,), (choice,) = (cell.stub.Generate(request(stop=stop), timeout=60).choices for cell in cells)
    assert (choice, choice.finish_reason) == (expected, pb.FINISH_REASON_STOP)
    remote.wait_idle()


def test_phases_and_preemptions_reach_the_frontend(cells):
    _, remote = cells
    before = remote.metric("tercet_preemptions_total")
    timing = remote.stub.Generate(request(length=2, max_tokens=56, n=2), timeout=60).timing
    assert timing.preemptions == remote.metric("tercet_preemptions_total") - before > 0
    assert list(timing.workers) == [remote.worker.address]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex cannot be enforced"),
        ({"structured_outputs": {"regex": "0"}, "resume_token_ids": [101], "seed": 7}, "the format forbids"),
    ],
)
def test_the_engines_error_reaches_the_client(cells, options, cause):
    with pytest.raises(grpc.RpcError) as raised:
        cells[1].stub.Generate(request(**options), timeout=60)
    assert (raised.value.code(), cause in raised.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
