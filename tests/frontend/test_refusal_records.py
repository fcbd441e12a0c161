"""Every refusal is logged and counted once, with its cause and without the user's text."""

import logging
import re
import socket

import httpx
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.errors import invalid, quoted
from tercet_scheduler.telemetry.error_cause import loggable_cause
from tests.support.raw_http import read_reply

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
LONG = "secret " * 9000


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def check_recorded(fake, caplog):
    caplog.set_level(logging.INFO, "tercet_scheduler")

    def check(send, outcome, cause):
        before = fake.sample("tercet_requests_total", outcome=outcome)
        send()
        (fields,) = [record.fields for record in caplog.records if hasattr(record, "fields")]
        assert fields["outcome"] == outcome and cause in fields["cause"]
        assert "secret" not in str(fields)
        assert fake.sample("tercet_requests_total", outcome=outcome) == before + 1

    return check


@pytest.mark.parametrize(
    ("path", "body", "outcome", "cause"),
    [
        (TEXT, ["secret"], "invalid", "must be an object"),
        (TEXT, {"prompt": "secret", "top_p": "secret"}, "invalid", "top_p: should be a valid number"),
        (TEXT, {"prompt": "secret", "top_p": 2}, "invalid", "top_p is 2.0"),
        (TEXT, {"prompt": "a", "model": "it's a secret"}, "not_found", "does not exist"),
        (TEXT, {"prompt": "a", "structured_outputs": {"regex": "secret("}}, "invalid", "cannot be enforced"),
        (CHAT, {"messages": user(LONG), "stream": True}, "invalid", "maximum context length"),
        (CHAT, {"messages": [{"role": "secret\n"}]}, "invalid", "role is"),
        (CHAT, {"messages": user([{"type": "secret"}])}, "invalid", "not supported"),
        ("/v1/responses", {"previous_response_id": "secret"}, "not_found", "was not found"),
        ("/v1/messages/count_tokens", {"messages": []}, "invalid", "messages is empty"),
        ("/detokenize", {"tokens": [-1]}, "invalid", "token id -1"),
        ("/v1/other?key=secret", {}, "not_found", "Not Found"),
    ],
)
def test_over_http(http, check_recorded, path, body, outcome, cause):
    check_recorded(lambda: http.post(path, json=body), outcome, cause)


def test_a_request_that_is_not_http(fake, check_recorded):
    def send():
        url = httpx.URL(fake.http_url)
        with socket.create_connection((url.host, url.port), timeout=30) as connection:
            connection.sendall(b"secret\r\n\r\n")
            assert read_reply(connection).status_code == 400

    check_recorded(send, "invalid", "not valid HTTP")


@pytest.mark.parametrize(
    ("method", "message", "outcome", "cause"),
    [
        ("Generate", pb.GenerateRequest(), "invalid", "prompts is empty"),
        ("Tokenize", pb.TokenizeRequest(model="secret"), "not_found", "does not exist"),
    ],
)
def test_over_grpc(fake, check_recorded, method, message, outcome, cause):
    check_recorded(lambda: getattr(fake.stub, method).future(message).code(), outcome, cause)


@pytest.mark.parametrize(
    "text", ["secret", "'secret", '"secret', "'\"secret", "\\' secret", "a: secret", "secret " * 99]
)
def test_no_quoting_lets_text_into_the_log(text):
    cause = loggable_cause(
        invalid("name", f"name is {quoted(text)}, which the model's template lacks: {text}")
    )
    assert cause.startswith("name is '...'") and "secret" not in cause


@pytest.mark.parametrize("text", [LONG, LONG * 20], ids=["tokenized", "too long to tokenize"])
def test_a_prompt_past_the_context_gets_the_words_that_clients_match(http, text):
    for path, body in [
        (TEXT, {"prompt": text}),
        (CHAT, {"messages": user(text)}),
        ("/v1/responses", {"input": text}),
    ]:
        error = http.post(path, json=body).json()["error"]
        assert error["message"].startswith("This model's maximum context length is 8192 tokens")
        assert error["code"] == "context_length_exceeded"
    message = http.post("/v1/messages", json={"messages": user(text)}).json()["error"]["message"]
    assert re.search(r"prompt is too long: .*\d+ tokens > 8191 maximum", message)
