"""Every field of what passes between a front and the engine survives the link."""

import dataclasses
from array import array

import pytest

from tercet.v1 import front_pb2, worker_pb2
from tercet_scheduler.chat_formats.call_formats import HERMES
from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.core.inputs.images import Tower
from tercet_scheduler.engine.interface import EngineRequest, LoraLimits, Score, ServedModel, TokenOutput
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.link import output_messages
from tercet_scheduler.link.request_messages import decode_requests, encode_requests
from tercet_scheduler.structured_output.spec import Calls, Format, Grammar, GrammarSpec
from tercet_scheduler.structured_output.thinking_budget import Progress, ThinkingBudget
from tercet_scheduler.structured_output.token_rules import TokenRules
from tests.support.fake_pooling import RERANKER

CHAT_FORMAT = ChatFormat(calls=HERMES)


def with_every_field(kind, **values):
    """Fails for a field that this test leaves at its default, as it would one that has just been added."""
    value = kind(**values)
    assert [each.name for each in dataclasses.fields(kind) if each.name not in values] == []
    assert [each.name for each in dataclasses.fields(kind) if values[each.name] == each.default] == []
    return value


def crossed(message):
    return type(message).FromString(message.SerializeToString())


def sent(requests):
    encode_requests(requests, message := front_pb2.AddRequests())
    return crossed(message)


def full_request():
    spec = with_every_field(
        GrammarSpec,
        format=Format("structural_tag", '{"é": "\ud800"}', (("<a>", 7),)),
        calls=Calls((("f", "{}"),), parallel=True),
        allows_text=True,
        position=Position.THINKING,
        chat_format=CHAT_FORMAT,
    )
    budget = with_every_field(
        ThinkingBudget,
        max_tokens=3,
        opener=b"<",
        enders=(b">", b"\xff"),
        closer=((9, b">"),),
        start=Progress(0, b"x"),
    )
    return with_every_field(
        EngineRequest,
        request_id=5,
        prompt_token_ids=array("I", [1, 2, 2**31]),
        max_tokens=9,
        sampling=worker_pb2.SamplingParams(seed=2**64 - 1, logprobs=0),
        spans=(InputSpan("image", 1, 2, b"\0\xff"), InputSpan("prompt_embeds", 0, 1, b"row")),
        head_kind="pool",
        head_params=b"\1",
        stop_token_ids=frozenset({2, 3}),
        grammar=Grammar(spec, "tools"),
        rules=with_every_field(
            TokenRules,
            allowed=2**256 - 3,
            field_name="bad_words",
            bad_endings={(1, 2): (3, 4)},
            budget=budget,
        ),
        ignore_eos=True,
        resumed_token_ids=array("I", [4]),
        resumed_field="resume_token_ids",
        weight_version="v2",
        check_only=True,
        lora_name="tuned",
        priority=-(2**31),
        tenant=3,
        is_urgent=True,
        cache_salt="scope:salt",
        client_salt="salt",
        traceparent="00-1-2-01",
    )


def test_a_request():
    request = full_request()
    assert decode_requests(sent([request]), 100, CHAT_FORMAT) == [
        dataclasses.replace(request, request_id=105)
    ]


def test_what_choices_and_prompts_share_crosses_once_and_is_shared_again():
    first = full_request()
    other_rules = dataclasses.replace(first.rules, budget=None)
    other_prompt = dataclasses.replace(first, prompt_token_ids=array("I", [8]), spans=(), rules=other_rules)
    requests = [first, dataclasses.replace(first, request_id=6), other_prompt]
    message = sent(requests)
    assert (len(message.prompts), len(message.grammars), len(message.rules)) == (2, 1, 1)
    decoded = decode_requests(message, 0, CHAT_FORMAT)
    assert decoded == requests
    assert decoded[0].prompt_token_ids is decoded[1].prompt_token_ids and decoded[0].spans is decoded[1].spans


@pytest.mark.parametrize("value", [b"", b"vector"])
def test_an_output(value):
    output = with_every_field(
        TokenOutput,
        request_id=5,
        token_ids=[1, 2],
        scores=[Score(-0.5, 1, [1, 7], [-0.5, float("-inf")]), Score(-2.0, 9, [3, 4], [-0.25, -1.0])],
        prompt_scores=[Score(-1.0, 2, [], [])],
        num_cached_tokens=16,
        finished=True,
        value=value,
    )
    (event,) = crossed(output_messages.encode_output(output, 0)).events
    assert output_messages.decode_output(event, 0) == output


def test_an_error_that_quotes_what_is_not_unicode():
    error = RequestError(Reason.ABORTED, "it is \ud800", "prompts[0]", "code")
    assert output_messages.decode_error(crossed(output_messages.encode_error(error))).args == error.args


def test_the_model():
    model = with_every_field(
        ServedModel,
        architecture="Tiny",
        vocab_size=500,
        max_model_len=64,
        kv_cache_tokens=2**33,
        lora_limits=LoraLimits(8, {"q": (4, 6)}),
        input_kinds=("token_ids", "image"),
        head_kind="pool",
        pooling=RERANKER,
        tower=Tower(7, 4, 16, True, 0.5, 0.25),
        takes_new_weights=True,
        max_logprobs=0,
    )
    assert output_messages.decode_model(crossed(output_messages.encode_model(model))) == model
