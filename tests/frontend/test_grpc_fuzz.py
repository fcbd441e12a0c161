"""Any gRPC request is served or refused: no INTERNAL, no hang and no leaked block."""

import collections
import contextlib

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tercet.v1 import inference_pb2 as pb

ANSWERS = {grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND}
MEANINGFUL = [
    "user",
    "assistant",
    "tool",
    "f",
    "{}",
    "[]",
    '{"type": "object"}',
    "a+",
    'start: "a"',
    "<think>",
]
SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: st.booleans(),
    FieldDescriptor.CPPTYPE_ENUM: st.integers(0, 4),
    FieldDescriptor.CPPTYPE_INT32: st.integers(-1, 5)
    | st.sampled_from([-(2**31), 8191, 49151, 49152, 2**31 - 1]),
    FieldDescriptor.CPPTYPE_UINT32: st.integers(0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_DOUBLE: st.floats(0, 1) | st.floats(),
    FieldDescriptor.CPPTYPE_STRING: st.sampled_from(MEANINGFUL) | st.text(max_size=12),
}


def values(field):
    message = field.message_type
    if message and message.GetOptions().map_entry:
        return st.dictionaries(*map(values, message.fields), max_size=3)
    scalar = st.binary(max_size=12) if field.type == field.TYPE_BYTES else SCALARS.get(field.cpp_type)
    one = some_fields(message) if message else scalar
    return st.lists(one, max_size=3) if field.is_repeated else one


def some_fields(message):
    """Only a few at a time, since one bad field hides what the others would do."""
    items = [st.tuples(st.just(field.name), values(field)) for field in message.fields]
    return st.lists(st.one_of(items), max_size=4).map(dict)


CHAT = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"name": "f"}]}
PROMPTS = st.one_of(
    st.just({"text": "Hi"}),
    some_fields(pb.Chat.DESCRIPTOR).map(lambda fields: {"chat": CHAT | fields}),
    some_fields(pb.Prompt.DESCRIPTOR),
)


@pytest.mark.slow
def test_any_request_is_served_or_refused(fake):
    fake.say("A short reply")
    codes = collections.Counter()

    @seed(0)
    @settings(max_examples=300, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(PROMPTS, some_fields(pb.GenerateRequest.DESCRIPTOR), st.booleans())
    def check(prompt, fields, streamed):
        request = pb.GenerateRequest(**{"prompts": [prompt], "max_tokens": 8} | fields)
        if streamed:
            call = fake.stub.StreamGenerate(pb.StreamGenerateRequest(request=request), timeout=30)
            with contextlib.suppress(grpc.RpcError):
                list(call)
        else:
            call = fake.stub.Generate.future(request, timeout=30)
        tokenizing = fake.stub.Tokenize.future(pb.TokenizeRequest(prompt=prompt), timeout=30)
        assert call.code() in ANSWERS, call.details()
        assert tokenizing.code() in ANSWERS, tokenizing.details()
        codes[call.code()] += 1

    check()
    fake.wait_idle()
    assert min(codes[grpc.StatusCode.OK], codes[grpc.StatusCode.INVALID_ARGUMENT]) > 30, codes
