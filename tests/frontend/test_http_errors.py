"""Bad HTTP requests get a short error in OpenAI's shape, which names the field as the client spelled it."""

import contextlib
import json
import select
import socket
import time
import typing
from http.client import HTTPConnection

import httpx
import pytest
from openai.types import ErrorObject, completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tercet_scheduler.frontend.http import body_parsing
from tercet_scheduler.frontend.http.connection import MAX_HEAD_BYTES
from tercet_scheduler.frontend.openai import requests
from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tests.support.raw_http import read_reply

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {TEXT: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}


def error_of(response, status=400):
    assert response.status_code == status, response.text[:300]
    assert len(response.content) < 10_000
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"])


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": None}, "prompt"),
        (TEXT, {"prompt": ["a", ""]}, "prompt[1]"),
        (TEXT, {"prompt": [[5], []]}, "prompt[1]"),
        (TEXT, {"prompt": ["a", 5]}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [49152]}, "prompt"),
        (TEXT, {"prompt": [2**31]}, "prompt"),
        (TEXT, {"prompt": [5] * 8192}, "prompt"),
        (TEXT, {"prompt": ["a"] * 5000}, "prompt"),
        (TEXT, {"seed": 2**63}, "seed"),
        (TEXT, {"n": 10**30}, "n"),
        (TEXT, {"top_p": 2}, "top_p"),
        (TEXT, {"temperature": "NaN"}, "temperature"),
        (TEXT, {"logit_bias": {"49152": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"x": 1}}, "logit_bias"),
        (TEXT, {"stop": ["a", ""]}, "stop[1]"),
        (TEXT, {"stop": 5}, "stop"),
        (TEXT, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (TEXT, {"prompt": [5] * 8000, "n": 10, "echo": True, "logprobs": 20}, "logprobs"),
        (TEXT, {"structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
        (TEXT, {"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        (
            TEXT,
            {"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}},
            "response_format",
        ),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT, {"response_format": schema_format({"type": "colour"})}, "response_format"),
        (CHAT, {"response_format": schema_format(nested(100))}, "response_format"),
        (CHAT, {"response_format": schema_format(nested(300))}, "response_format.json_schema.schema"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": "a " * 9000}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"stream_options": {"include_usage": True}}, "stream_options"),
        (CHAT, {"stream_options": {"include_usage": None}}, "stream_options"),
        (TEXT, {"stream_options": {"include_usage": False}, "stream": False}, "stream_options"),
        (CHAT, {"tools": [tool(), tool()]}, "tools[1].function.name"),
        (CHAT, {"tools": [tool(parameters=nested(100))]}, "tools[0].function.parameters"),
        (CHAT, {"tools": [tool()], "tool_choice": tool(name="g")}, "tool_choice.function.name"),
        (CHAT, {"tools": [tool()], "tool_choice": tool(name="")}, "tool_choice"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": [tool()]}, "tools"),
        ("/tokenize", {"messages": [{"role": " "}]}, "messages[0].role"),
        ("/detokenize", {"tokens": [49152]}, "tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_at_fault_is_named(http, path, fields, param):
    error = error_of(http.post(path, json=VALID.get(path, {}) | fields))
    assert error.param == param
    assert param in error.message
    assert "prompts" not in error.message


def test_a_part_of_another_kind_is_refused_by_its_type(http):
    content = [{"type": "text", "text": "a"}, {"type": "video_url", "video_url": {"url": "x"}}]
    error = error_of(http.post(CHAT, json={"messages": [{"role": "user", "content": content}]}))
    assert error.param == "messages[0].content[1]"
    assert "'video_url' is not supported" in error.message


def test_unsupported_and_unknown_fields_are_named_together(http):
    fields = {"best_of": 2, "use_beam_search": True, "suffix": "x", "temprature": 1}
    message = error_of(http.post(TEXT, json=VALID[TEXT] | fields)).message
    assert all(name in message for name in fields)


def test_fields_that_ask_for_nothing_are_accepted(http):
    fields = {"best_of": 1, "length_penalty": 1.0, "bad_words": [], "store": False, "user": "u"}
    assert http.post(TEXT, json=VALID[TEXT] | fields | {"metadata": {"a": "b"}}).status_code == 200


@pytest.mark.parametrize(
    ("path", "model", "params"),
    [
        (TEXT, requests.CompletionRequest, completion_create_params),
        (CHAT, requests.ChatRequest, chat_create_params),
    ],
)
def test_every_field_of_ours_and_of_openais_may_be_null(http, path, model, params):
    names = [*model.model_fields, *typing.get_type_hints(params.CompletionCreateParamsStreaming)]
    response = http.post(path, json=dict.fromkeys(names) | VALID[path] | {"max_tokens": 1})
    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("make_body", "cause"),
    [
        (lambda: b"", "not valid JSON"),
        (lambda: b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (lambda: b'{"prompt": "a", "top_p": 1e999}', "not valid JSON"),
        (lambda: rb'{"prompt": "\ud800"}', "not valid JSON"),
        (lambda: b'{"prompt": "\xff"}', "not valid JSON"),
        (lambda: b"[" * 50_000 + b"]" * 50_000, "not valid JSON"),
        (lambda: b"[]", "must be an object"),
        (
            lambda: b'{"prompt": [' + b"[]," * 5_000_000 + b"[]]}",
            str(body_parsing.MAX_JSON_STRINGS_AND_CONTAINERS),
        ),
        (
            lambda: b'{"prompt": [' + b'"",' * 5_000_000 + b'""]}',
            str(body_parsing.MAX_JSON_STRINGS_AND_CONTAINERS),
        ),
        (lambda: b'{"prompt": [' + b"1," * 8_000_000 + b"1]}", str(body_parsing.MAX_JSON_VALUES)),
        (lambda: b'{"prompt": [' + b"1.5," * 1_000_000 + b"1]}", "prompt: must be"),
        (lambda: json.dumps(dict.fromkeys(map(str, range(50_000)), 1)), "more"),
        (lambda: json.dumps({"prompt": "a", "seed" + "_" * 1_000_000: 1}), "unknown field"),
        (lambda: json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(50_000), "x")}), "logit_bias"),
    ],
)
def test_malformed_bodies(http, make_body, cause):
    assert cause in error_of(http.post(TEXT, content=make_body())).message


def test_punctuation_inside_strings_is_not_counted_as_values(http):
    body = VALID[TEXT] | {"user": '\\"[{,' * body_parsing.MAX_JSON_VALUES + "\\"}
    assert http.post(TEXT, json=body).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_limit_is_exact(http, chunked):
    def post(size):
        body = b'{"prompt": "a"}'.ljust(size)
        return http.post(TEXT, content=iter([body]) if chunked else body)

    assert str(MAX_REQUEST_BYTES) in error_of(post(MAX_REQUEST_BYTES + 1), 413).message
    assert post(MAX_REQUEST_BYTES).status_code == 200


def test_a_client_that_asks_to_close_and_reads_last_still_gets_its_refusal(fake):
    url = httpx.URL(fake.http_url)
    with contextlib.closing(HTTPConnection(url.host, url.port)) as connection:
        connection.request("POST", TEXT, bytes(2 * MAX_REQUEST_BYTES), {"Connection": "close"})
        assert connection.getresponse().status == 413


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"POST /tokenize HTTP/1.1\r\nhost: a\r\ncontent-length: 99999999999\r\n\r\n", 413),
        (b"GET /livez HTTP/1.1\r\nx: ".ljust(MAX_HEAD_BYTES + 1, b"a"), 400),
        (b"hello\r\n\r\n", 400),
    ],
    ids=["declared size", "endless header", "not HTTP"],
)
def test_a_bad_head_is_answered_without_waiting_for_more(fake, head, status):
    url = httpx.URL(fake.http_url)
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(head)
        error_of(read_reply(connection), status)


@pytest.fixture
def hasty(fake, monkeypatch):
    """A connection whose headers have little time."""
    monkeypatch.setattr("tercet_scheduler.frontend.http.connection.MAX_HEAD_SECONDS", 0.5)
    url = httpx.URL(fake.http_url)
    with contextlib.closing(HTTPConnection(url.host, url.port, timeout=30)) as connection:
        connection.connect()
        yield connection


@pytest.mark.parametrize("is_reused", [False, True])
def test_headers_that_trickle_without_end_are_cut_off(hasty, is_reused):
    if is_reused:
        hasty.request("GET", "/livez")
        hasty.getresponse().read()
    hasty.sock.sendall(b"GET /livez HTTP/1.1\r\nx: ")
    for _ in range(300):
        if select.select([hasty.sock], [], [], 0.07)[0]:
            break
        hasty.sock.sendall(b"a")
    else:
        pytest.fail("each byte won more time")
    assert "headers" in error_of(read_reply(hasty.sock), 408).message


def test_the_time_for_headers_limits_neither_a_body_nor_the_wait_between_requests(hasty):
    body = json.dumps({"prompt": "a"}).encode()
    for _ in range(2):
        hasty.sock.sendall(b"POST /tokenize HTTP/1.1\r\n")
        time.sleep(0.02)
        hasty.sock.sendall(b"host: a\r\ncontent-length: %d\r\n\r\n" % len(body))
        assert not select.select([hasty.sock], [], [], 0.6)[0]
        hasty.sock.sendall(body)
        assert read_reply(hasty.sock).json()["count"] == 1
        assert not select.select([hasty.sock], [], [], 0.6)[0]


def test_a_body_that_comes_after_its_reply_gets_no_second_one(hasty):
    def send_late(body):
        hasty.request("GET", "/livez", headers={"content-length": "2"})
        hasty.getresponse().read()
        hasty.sock.sendall(body)

    send_late(b"ab")
    assert not select.select([hasty.sock], [], [], 0.7)[0]
    send_late(b"a")
    assert hasty.sock.recv(1) == b""


def test_wrong_routes_methods_and_models(http):
    assert "/redoc" in error_of(http.get("/redoc"), 404).message
    response = http.get(TEXT)
    assert "GET" in error_of(response, 405).message
    assert response.headers["allow"] == "POST"
    error = error_of(http.post(TEXT, json={"prompt": "a", "model": "other", "stream": True}), 404)
    assert (error.param, error.code) == ("model", "model_not_found")
