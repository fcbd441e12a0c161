"""The two APIs are bound by the same memory budget and deadlines as the others."""

import socket

import httpx
import pytest

from tercet_scheduler.limits import MAX_REQUEST_BYTES
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_device import count_up
from tests.support.raw_http import read_reply

MIB = 2**20


@pytest.fixture(scope="module")
def small():
    with fake_cell(max_client_memory=8 * MIB, client_timeout=1.0) as cell:
        yield cell


def connect(cell):
    url, connection = httpx.URL(cell.http_url), socket.socket()
    connection.settimeout(30)
    connection.connect((url.host, url.port))
    return connection


@pytest.mark.parametrize(
    ("path", "length", "status", "kind"),
    [
        (b"/v1/responses", MAX_REQUEST_BYTES + 1, 413, "invalid_request_error"),
        (b"/v1/messages", MAX_REQUEST_BYTES + 1, 413, "request_too_large"),
        (b"/v1/messages", 10, 408, "timeout_error"),
    ],
)
def test_a_body_that_is_too_large_or_never_comes(small, path, length, status, kind):
    with connect(small) as connection:
        connection.sendall(b"POST %b HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % (path, length))
        reply = read_reply(connection)
    assert (reply.status_code, reply.json()["error"]["type"]) == (status, kind)


def test_what_a_response_repeats_is_charged_until_it_ends(small):
    body = {"input": "Hi", "max_output_tokens": 2, "stream": True, "metadata": {"a": "b" * MIB}}
    small.worker.paused = True
    with httpx.Client(base_url=small.http_url, trust_env=False, verify=False, timeout=30) as http:
        with http.stream("POST", "/v1/responses", json=body) as waiting:
            assert small.sample("tercet_client_memory_bytes", use="histories") > 2 * MIB
            larger = http.post("/v1/responses", json=body | {"metadata": {"a": "b" * 2 * MIB}})
            assert (larger.status_code, larger.headers["retry-after"]) == (429, "1")
            small.worker.paused = False
            assert b"response.incomplete" in waiting.read()
        wait_until(lambda: not small.sample("tercet_client_memory_bytes"))
        assert small.sample("tercet_stored_responses_bytes") > MIB


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/responses", {"input": "Hi"}), ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}]})],
)
def test_output_that_a_stream_keeps_after_sending_it_stays_charged(small, path, body):
    def script(sequence):
        small.worker.paused = len(sequence.output) >= 1000
        return 500

    small.worker.script, text = script, small.tokenizer.decode([500]).encode()
    with httpx.Client(base_url=small.http_url, trust_env=False, verify=False, timeout=30) as http:
        with http.stream("POST", path, json=body | {"stream": True}) as response:
            chunks, received = response.iter_bytes(), b""
            while received.count(text) < 990:
                received += next(chunks)
            assert small.sample("tercet_client_memory_bytes", use="replies") >= 990 * 32
        wait_until(lambda: not small.sample("tercet_client_memory_bytes"))
    # A step that is still in flight must not pause the worker again, in this test or the next.
    small.worker.script, small.worker.paused = count_up, False
    small.wait_idle()
