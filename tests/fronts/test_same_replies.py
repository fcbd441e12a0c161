"""A front in another process gives the replies that one inside the scheduler does."""

import grpc
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import LoraModule
from tests.engine.requests import request, tokens
from tests.fronts.conftest import front_of, open_cell
from tests.lora.folders import write_adapter
from tests.support.fake_adapters import lora_limits
from tests.support.fake_pooling import pooling


@pytest.fixture(scope="module")
def fronts(model, tmp_path_factory):
    adapter = LoraModule(name="tuned", path=str(write_adapter(tmp_path_factory.mktemp("adapter"), 1)))
    worker = {"lora_limits": lora_limits(), "block_size": 4, "num_blocks": 16}
    with (
        open_cell(model, worker=worker, lora_modules=(adapter,)) as cell,
        front_of(model, cell.front_port) as apart,
    ):
        yield cell, apart
        cell.wait_idle()


@pytest.mark.parametrize(
    "options",
    [
        {"length": 5, "logprobs": 2, "prompt_logprobs": 1},
        {"model": "tuned", "priority": -1, "cache_salt": "salt"},
        {"structured_outputs": {"regex": "[a-c]{4}"}, "n": 2},
        {"allowed_token_ids": {"ids": [7, 9]}},
        {"resume_token_ids": [101, 102], "seed": 7},
        {"n": 40},
    ],
    ids=["logprobs", "adapter", "grammar", "rules", "resumed", "paced"],
)
def test_a_reply(fronts, options):
    inside, apart = (each.stub.Generate(request(max_tokens=20, **options), timeout=60) for each in fronts)
    assert (apart.choices, apart.usage) == (inside.choices, inside.usage)
    assert all(choice.token_ids for choice in apart.choices)


def test_a_stream(fronts):
    messages = fronts[1].stub.StreamGenerate(pb.StreamGenerateRequest(request=request()), timeout=60)
    assert tokens(messages) == list(range(101, 151))


def test_a_stop_string_aborts_the_request_and_later_tokens_are_dropped(fronts):
    stop = [fronts[0].tokenizer.decode([105])]
    (expected,), (choice,) = (each.stub.Generate(request(stop=stop), timeout=60).choices for each in fronts)
    assert (choice, choice.finish_reason) == (expected, pb.FINISH_REASON_STOP)
    fronts[1].wait_idle()


def test_phases_and_preemptions_reach_the_front(fronts):
    cell, apart = fronts
    before = apart.metric("tercet_preemptions_total")
    timing = apart.stub.Generate(request(length=2, max_tokens=56, n=2), timeout=60).timing
    assert timing.preemptions == apart.metric("tercet_preemptions_total") - before > 0
    assert list(timing.workers) == [cell.worker.address]
    assert min(timing.queue_seconds, timing.prefill_seconds, timing.decode_seconds) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"structured_outputs": {"regex": "(a"}}, "structured_outputs.regex cannot be enforced"),
        ({"structured_outputs": {"regex": "0"}, "resume_token_ids": [101], "seed": 7}, "the format forbids"),
    ],
)
def test_the_engines_error_reaches_the_client(fronts, options, cause):
    with pytest.raises(grpc.RpcError) as raised:
        fronts[1].stub.Generate(request(**options), timeout=60)
    assert (raised.value.code(), cause in raised.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_a_list_to_pool_that_is_longer_than_the_queue(model):
    prompts = [pb.Prompt(token_ids={"ids": [0, *range(3, 4 + index)]}) for index in range(50)]
    settings = {"max_queued_sequences": 16}
    with (
        open_cell(model, worker=pooling(), **settings) as cell,
        front_of(model, cell.front_port, **settings) as front,
    ):
        inside, apart = (
            each.stub.Embed(pb.EmbedRequest(prompts=prompts), timeout=60) for each in (cell, front)
        )
    assert (apart.embeddings, apart.summary.usage) == (inside.embeddings, inside.summary.usage)
    assert apart.summary.usage.prompt_tokens == sum(range(2, 52))
