"""What the client sends for what the caller wrote, seen by a server that only records."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from openai.types.chat import ChatCompletionMessage

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet.v1 import inference_pb2_grpc

HELLO = [{"role": "user", "content": "Hello"}]
EVERY_OPTION = {
    "model": "m",
    "request_id": "r",
    "n": 2,
    "priority": -1,
    "cache_salt": "s",
    "weight_version": "v",
    "truncate_prompt_tokens": 9,
    "seed": 2**62,
    "temperature": 0,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.25,
    "presence_penalty": 1.0,
    "frequency_penalty": -1.0,
    "repetition_penalty": 1.5,
    "logit_bias": {7: -2.0},
    "structured_outputs": {"regex": "a+"},
    "bad_words": ["a"],
    "thinking_token_budget": 0,
    "logprob_token_ids": [3],
    "max_tokens": 0,
    "min_tokens": 1,
    "stop": ["x", "y"],
    "stop_token_ids": [4],
    "ignore_eos": True,
    "logprobs": 0,
    "prompt_logprobs": 2,
    "echo": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "return_blocks": True,
    "resume_token_ids": [5, 6],
    "resume_choices": [{"index": 1, "token_ids": [5], "finished": True}],
}


class Recorder(inference_pb2_grpc.InferenceServiceServicer):
    def Generate(self, request, context):
        self.request = request
        return pb.GenerateResponse(choices=[pb.Choice(text=request.prompts[0].text)])

    def Tokenize(self, request, context):
        self.request = request
        return pb.TokenizeResponse()


@pytest.fixture(scope="module")
def recorder():
    recorder = Recorder()
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", -1)])
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(recorder, server)
    recorder.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield recorder
    server.stop(None).wait()


@pytest.fixture
def sent(recorder):
    def send(method, *arguments, **options):
        getattr(client, method)(*arguments, **options)
        return recorder.request

    with tercet.Client(recorder.address, timeout=30) as client:
        yield send


def test_every_request_field_has_a_keyword(sent):
    request = sent("generate", "Hi", allowed_token_ids=[8], truncation_side="right", **EVERY_OPTION)
    converted = {"allowed_token_ids": {"ids": [8]}, "truncation_side": pb.TRUNCATION_SIDE_RIGHT}
    assert request == pb.GenerateRequest(prompts=[{"text": "Hi"}], **converted, **EVERY_OPTION)
    assert {field.name for field, _ in request.ListFields()} == set(request.DESCRIPTOR.fields_by_name)


def test_none_leaves_a_field_unset(sent):
    options = dict.fromkeys(tercet.ChatOptions.__optional_keys__)
    assert sent("chat", HELLO, **options) == pb.GenerateRequest(prompts=[{"chat": {"messages": HELLO}}])


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([1, 2], [{"token_ids": {"ids": [1, 2]}}]),
        (np.array([1, 2]), [{"token_ids": {"ids": [1, 2]}}]),
        ([], [{"token_ids": {}}]),
        (("a", [3], ""), [{"text": "a"}, {"token_ids": {"ids": [3]}}, {"text": ""}]),
    ],
)
def test_forms_of_prompt(sent, prompt, expected):
    request = sent("generate", prompt, add_special_tokens=False)
    assert list(request.prompts) == [pb.Prompt(add_special_tokens=False, **fields) for fields in expected]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "end"}, {"stop": ["end"]}),
        ({"logit_bias": {"5": 1}}, {"logit_bias": {5: 1.0}}),
        (
            {"structured_outputs": {"json": {"const": "é"}}},
            {"structured_outputs": {"json": '{"const": "é"}'}},
        ),
        ({"structured_outputs": {"json": "{}"}}, {"structured_outputs": {"json": "{}"}}),
        ({"structured_outputs": {"choice": ["a"]}}, {"structured_outputs": {"choice": {"values": ["a"]}}}),
    ],
)
def test_python_forms_of_options(sent, options, expected):
    assert sent("generate", "Hi", **options) == pb.GenerateRequest(prompts=[{"text": "Hi"}], **expected)


def test_a_conversation_as_the_openai_package_writes_it(sent):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    reply = ChatCompletionMessage(role="assistant", tool_calls=[call], annotations=[], reasoning_content="hm")
    request = sent(
        "chat",
        [
            {"role": "user", "name": "Ann", "content": [{"type": "text", "text": part} for part in "ab"]},
            reply.model_dump(),
            {"role": "tool", "tool_call_id": "c1", "content": "2"},
        ],
        tools=[{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {}}}],
        tool_choice={"type": "function", "function": {"name": "add"}},
        parallel_tool_calls=False,
        chat_template_kwargs={"x": 1},
        add_generation_prompt=False,
        continue_final_message=True,
        prompt_token_ids=[3, 4],
    )
    expected = r"""
        messages { role: "user" name: "Ann" parts {text: "a"} parts {text: "b"} }
        messages {
            role: "assistant" reasoning: "hm" tool_calls { id: "c1" name: "add" arguments_json: '{"a": 1}' }
        }
        messages { role: "tool" tool_call_id: "c1" content: "2" }
        tools { name: "add" description: "Adds" parameters_json: "{}" }
        tool_choice: TOOL_CHOICE_REQUIRED tool_name: "add" parallel_tool_calls: false
        chat_template_kwargs_json: '{"x": 1}' add_generation_prompt: false continue_final_message: true
        prompt_token_ids { ids: [3, 4] }
    """
    chat = request.prompts[0].chat
    assert chat == text_format.Parse(expected, pb.Chat())
    assert {field.name for field, _ in chat.ListFields()} == set(chat.DESCRIPTOR.fields_by_name)


def test_tokenize_takes_text_or_messages(sent):
    assert sent("tokenize", "Hi", add_special_tokens=False, return_token_strs=True) == pb.TokenizeRequest(
        prompt={"text": "Hi", "add_special_tokens": False}, return_token_strs=True
    )
    assert sent("tokenize", HELLO, tool_choice="none").prompt.chat == pb.Chat(
        messages=HELLO, tool_choice=pb.TOOL_CHOICE_NONE
    )


@pytest.mark.parametrize(
    ("method", "first", "options", "field"),
    [
        ("generate", 5, {}, "prompt"),
        ("generate", b"bytes", {}, "prompt"),
        ("generate", "\ud800", {}, "prompt"),
        ("generate", [1, "a"], {}, "prompt"),
        ("generate", ["a", [2**31]], {}, "prompt[1]"),
        ("generate", HELLO, {}, "prompt[0]"),
        ("generate", "Hi", {"temprature": 1}, "temprature"),
        ("generate", "Hi", {"tools": []}, "tools"),
        ("generate", "Hi", {"temperature": "1"}, "temperature"),
        ("generate", "Hi", {"temperature": 10**400}, "temperature"),
        ("generate", "Hi", {"max_tokens": 1.5}, "max_tokens"),
        ("generate", "Hi", {"logprobs": True}, "logprobs"),
        ("generate", "Hi", {"echo": "false"}, "echo"),
        ("generate", "Hi", {"stop": [1]}, "stop"),
        ("generate", "Hi", {"stop_token_ids": 1}, "stop_token_ids"),
        ("generate", "Hi", {"logit_bias": {"a": 1}}, "logit_bias"),
        ("generate", "Hi", {"structured_outputs": {"regex": "a", "json": {}}}, "structured_outputs"),
        ("generate", "Hi", {"structured_outputs": {"choice": "ab"}}, "structured_outputs.choice"),
        ("generate", "Hi", {"structured_outputs": {"json": {"a": {1}}}}, "structured_outputs.json"),
        ("chat", "Hi", {}, "messages"),
        ("chat", ["Hi"], {}, "messages[0]"),
        ("chat", [{"role": "user", "content": 1}], {}, "messages[0].content"),
        ("chat", [{"role": "user", "audio": "x"}], {}, "messages[0].audio"),
        ("chat", [{"role": "user", "content": [{"type": "image_url"}]}], {}, "messages[0].content[0]"),
        ("chat", HELLO, {"tools": [{"type": "custom"}]}, "tools[0].type"),
        ("chat", HELLO, {"tool_choice": "any"}, "tool_choice"),
        ("tokenize", "Hi", {"tool_choice": "auto"}, "tool_choice"),
        ("detokenize", "Hi", {}, "token_ids"),
    ],
)
def test_a_value_that_cannot_be_sent_is_refused_by_name(sent, method, first, options, field):
    with pytest.raises(tercet.TercetError) as caught:
        sent(method, first, **options)
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
    assert caught.value.message.startswith(field)


async def test_messages_over_grpcs_default_limit(recorder):
    text = "x" * (5 << 20)
    with tercet.Client(recorder.address) as client:
        assert client.generate(text).choices[0].text == text
    async with tercet.AsyncClient(recorder.address) as client:
        assert (await client.generate(text)).choices[0].text == text
