"""InferenceService through plain gRPC stubs."""

import logging
import math
import time
from types import SimpleNamespace

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import inference_pb2_grpc
from tercet_common.rpc import RpcServer, open_channel
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.admin import Admin
from tercet_scheduler.frontend.grpc.servicer import InferenceServicer
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tercet_scheduler.memory_budget import MemoryBudget
from tercet_scheduler.telemetry.request_record import Telemetry

SERVICE = pb.DESCRIPTOR.services_by_name["InferenceService"]
MIB = 1024 * 1024
FIELD_999 = b"\xb8\x3e\x01"


def request(**fields):
    return pb.GenerateRequest(**{"prompts": [{"text": "a"}], "max_tokens": 4} | fields)


def failure(call, message):
    with pytest.raises(grpc.RpcError) as caught:
        next(call(message, timeout=60))  # A unary call has raised before `next`.
    return caught.value


def field_at_fault(error):
    status = status_pb2.Status.FromString(dict(error.trailing_metadata())["grpc-status-details-bin"])
    assert (status.code, status.message) == (error.code().value[0], error.details())
    bad_request = error_details_pb2.BadRequest()
    assert status.details[0].Unpack(bad_request)
    return bad_request.field_violations[0].field


def test_a_stream_joins_to_the_whole_reply(fake):
    fake.say(" 🧪 naïve")
    asked = request(n=2, max_tokens=50, logprobs=1, seed=7, request_id="mine")
    whole = fake.stub.Generate(asked)
    first, *rest = messages = list(fake.stub.StreamGenerate(pb.StreamGenerateRequest(request=asked)))
    assert (first.request_id, first.model, first.seed) == ("mine", "org/fake", 7)
    assert not any(message.request_id or message.seed for message in rest)
    assert [message.usage for message in messages if message.HasField("usage")] == [messages[-1].usage]
    assert messages[-1].usage == whole.usage
    for choice in whole.choices:
        pieces = [piece for message in messages for piece in message.choices if piece.index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text == " 🧪 naïve"
        assert [each for piece in pieces for each in piece.logprobs] == list(choice.logprobs)


def test_the_small_calls(fake):
    token_ids = fake.stub.Tokenize(pb.TokenizeRequest(prompt={"text": "naïve"})).token_ids
    assert token_ids == fake.tokenizer.encode("naïve").ids
    assert fake.stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids)).text == "naïve"
    assert fake.stub.GetModelInfo(pb.GetModelInfoRequest()).served_model_names == ["org/fake", "alias"]
    assert fake.status().ready


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompts": []}, "prompts"),
        ({"prompts": [{"text": ""}]}, "prompts[0].text"),
        ({"prompts": [{"token_ids": {"ids": [5] * 8192}}]}, "prompts[0].token_ids"),
        ({"prompts": [{"token_ids": {"ids": [49152]}}]}, "prompts[0].token_ids"),
        (
            {"prompts": [{"chat": {"messages": [{"role": "🧪\n" * 9000}]}}]},
            "prompts[0].chat.messages[0].role",
        ),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"temperature": math.nan}, "temperature"),
        ({"structured_outputs": {"regex": "🧪" * 9000 + "("}}, "structured_outputs.regex"),
    ],
)
def test_the_field_at_fault_is_in_the_details(fake, fields, field):
    asked = request(**fields)
    streamed = pb.StreamGenerateRequest(request=asked)
    for error in (failure(fake.stub.Generate, asked), failure(fake.stub.StreamGenerate, streamed)):
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert field_at_fault(error) == field


def test_an_unknown_model(fake):
    error = failure(fake.stub.Generate, request(model="🧪" * 100_000))
    assert (error.code(), field_at_fault(error)) == (grpc.StatusCode.NOT_FOUND, "model")


def test_fields_of_a_newer_client_are_refused(fake):
    top, inner, wrapper = request(), request(logit_bias={5: 1}), pb.StreamGenerateRequest(request=request())
    for message in (top, inner.prompts[0], wrapper):
        message.MergeFromString(FIELD_999)
    assert field_at_fault(failure(fake.stub.Generate, top)) == "999"
    assert field_at_fault(failure(fake.stub.Generate, inner)) == "prompts[0].999"
    assert field_at_fault(failure(fake.stub.StreamGenerate, wrapper)) == "999"
    streamed = pb.StreamGenerateRequest(request=inner)
    assert field_at_fault(failure(fake.stub.StreamGenerate, streamed)) == "prompts[0].999"
    assert field_at_fault(failure(fake.stub.Tokenize, pb.TokenizeRequest.FromString(FIELD_999))) == "999"


@pytest.mark.parametrize("method", list(SERVICE.methods), ids=lambda method: method.name)
@pytest.mark.parametrize("raw", [b"\x0a\x05a", b"\xff" * MIB], ids=["cut short", "noise"])
def test_bytes_that_are_no_message(fake, caplog, method, raw):
    caplog.set_level(logging.INFO, "tercet_scheduler")
    error = failure(fake.channel.unary_stream(f"/{SERVICE.full_name}/{method.name}"), raw)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert f"not a {method.input_type.full_name}" in error.details()
    assert [(record.levelname, record.message) for record in caplog.records] == [("INFO", "request")]


def test_a_string_that_is_not_utf8(fake):
    raw = request(request_id="mine").SerializeToString().replace(b"mine", b"min\xff")
    error = failure(fake.channel.unary_unary(f"/{SERVICE.full_name}/Generate"), raw)
    assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "UTF-8" in error.details()


async def test_a_fault_in_the_server_is_internal_and_its_cause_stays_in_the_log(caplog):
    def status():
        raise KeyError("private")

    rpc = RpcServer("127.0.0.1", 0, [], max_request_bytes=MIB)
    adapters = SimpleNamespace(load=None, unload=None)
    handler = SimpleNamespace(
        adapters=adapters,
        admin=Admin(None, None),
        detokenize=None,
        budget=MemoryBudget(MIB, 1),
        telemetry=Telemetry(),
    )
    settings = SchedulerSettings(source=ModelSource(model="none"), worker_addresses=())
    InferenceServicer(handler, status, settings, ConnectionTracker(1024)).add_to(rpc.server)
    await rpc.start()
    async with open_channel(rpc.address) as channel:
        call = inference_pb2_grpc.InferenceServiceStub(channel).GetStatus(pb.GetStatusRequest())
        code, details = await call.code(), await call.details()
    await rpc.server.stop(None)
    assert code == grpc.StatusCode.INTERNAL
    assert "private" not in details
    assert "KeyError: 'private'" in caplog.text


def test_a_request_and_a_reply_past_grpcs_default_size(fake):
    long_ids = pb.Prompt(token_ids={"ids": [40_000] * 1_500_000})
    asked = request(prompts=[long_ids], truncate_prompt_tokens=8000, prompt_logprobs=20, n=2)
    reply = fake.stub.Generate(asked)
    assert min(asked.ByteSize(), reply.ByteSize()) > 4 * MIB
    assert [len(choice.prompt_logprobs) for choice in reply.choices] == [8000, 8000]


def test_a_request_past_the_limit(fake):
    error = failure(fake.stub.Generate, request(prompts=[{"text": "a" * MAX_REQUEST_BYTES}]))
    assert error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert str(MAX_REQUEST_BYTES) in error.details()


def test_a_quiet_stream_survives_keepalive_pings(fake):
    fake.worker.paused = True
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(fake.grpc_address, options) as channel:
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        stream = stub.StreamGenerate(pb.StreamGenerateRequest(request=request()))
        time.sleep(2)  # By default, a server hangs up at the third early ping.
        fake.worker.paused = False
        assert list(stream)[-1].usage.completion_tokens == 4


def test_a_call_that_ends_with_no_request_is_told_so(fake):
    generate = fake.channel.stream_unary(f"/{SERVICE.full_name}/Generate")
    error = failure(generate, iter(()))
    assert (error.code(), error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, "the call has no request")
