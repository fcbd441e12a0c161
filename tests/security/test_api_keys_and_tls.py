"""API keys and TLS, as clients meet them."""

import logging
import socket
import ssl
import subprocess

import grpc
import httpx
import openai
import pytest

import tercet
from tercet_cli.main import main
from tercet_common.errors import StartupError
from tercet_common.rpc import RpcServer, split_address
from tercet_common.tls_certificates import Certificates
from tests.security.calls import HEALTH, bearer, code_of, reflected_methods
from tests.support.fake_cell import fake_cell

KEYS = ("first-key", "second-key")
WRONG = ("", "Bearer", "Bearer ", "first-key", "Basic first-key", "Bearer first-ke", "Bearer first-keyy")


@pytest.fixture(scope="module")
def keyed():
    with fake_cell(api_key=KEYS) as cell:
        yield cell


def test_every_call_but_health_needs_a_key(keyed):
    with grpc.insecure_channel(keyed.grpc_address) as channel:
        methods = reflected_methods(channel, KEYS[0])
        assert {"Generate", "GetStatus", "ServerReflectionInfo"} < {each.split("/")[2] for each in methods}
        for method in methods:
            if method.startswith(HEALTH):
                assert code_of(channel, method) != grpc.StatusCode.UNAUTHENTICATED
                continue
            for metadata in (None, *([("authorization", each.strip())] for each in WRONG)):
                assert code_of(channel, method, metadata) == grpc.StatusCode.UNAUTHENTICATED, method
            for key in KEYS:
                assert code_of(channel, method, bearer(key)) != grpc.StatusCode.UNAUTHENTICATED, method


def test_every_route_but_health_needs_a_key(keyed):
    with httpx.Client(base_url=keyed.http_url, trust_env=False) as http:
        paths = http.get("/openapi.json", headers=bearer(KEYS[0])).json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        assert {("get", "/metrics"), ("post", "/v1/completions")} < set(routes)
        for method, path in [*routes, ("get", "/openapi.json"), ("get", "/health/"), ("post", "/health")]:
            if path == "/ping" or (method == "get" and path in ("/health", "/livez", "/version")):
                assert http.request(method, path).status_code == 200
                continue
            for headers in (None, *({"authorization": each.strip()} for each in WRONG)):
                assert http.request(method, path, headers=headers).status_code == 401, path
            assert http.request(method, path, headers=bearer(KEYS[1])).status_code != 401, path
        assert http.get("/metrics", headers={b"authorization": b"Bearer \xff"}).status_code == 401


def test_a_request_without_a_key_is_refused_before_its_body_is_sent(keyed):
    with socket.create_connection(split_address(keyed.http_url.removeprefix("http://")), 30) as connection:
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n")
        assert connection.recv(12) == b"HTTP/1.1 401"


async def test_the_clients_send_their_keys(keyed, monkeypatch, caplog):
    with pytest.raises(openai.AuthenticationError) as refused:
        openai.OpenAI(base_url=f"{keyed.http_url}/v1", api_key="wrong").models.list()
    assert refused.value.code == "invalid_api_key"
    with tercet.Client(keyed.grpc_address) as client, pytest.raises(tercet.TercetError, match="API key"):
        list(client.stream_generate([5], max_tokens=1))
    async with tercet.AsyncClient(keyed.grpc_address, api_key=KEYS[1]) as client:
        assert (await client.generate([5], max_tokens=2)).choices[0].token_ids == [6, 7]

    assert main(["status", "--address", keyed.grpc_address]) == 1
    assert "needs its --api-key" in caplog.text
    assert main(["health", "--address", keyed.grpc_address]) == 0
    monkeypatch.setenv("TERCET_API_KEY", " ".join(KEYS))
    assert main(["status", "--address", keyed.grpc_address]) == 0


def test_no_prompt_or_key_is_logged(keyed, caplog):
    caplog.set_level(logging.INFO)
    bodies = [
        {"prompt": "canary", "max_tokens": 2},
        {"prompt": "canary", "temperature": "canary"},
        {"prompt": "a", "structured_outputs": {"regex": "(canary"}},
        {"prompt": "canary " * 20_000},
    ]
    for key in ("canary", KEYS[0]):
        for body in bodies:
            httpx.post(f"{keyed.http_url}/v1/completions", json=body, headers=bearer(key), trust_env=False)
    assert "canary" not in caplog.text
    assert KEYS[0] not in caplog.text


@pytest.mark.parametrize("asks_clients", [False, True])
def test_both_fronts_speak_only_tls(asks_clients, ours, theirs, tmp_path):
    files = {"ssl_certfile": str(ours / "front.crt"), "ssl_keyfile": str(ours / "front.key")}
    if asks_clients:
        files["ssl_ca_certs"] = str(ours / "ca.crt")

    def answers(authority, own=None):
        pair = (str(own / "front.crt"), str(own / "front.key")) if own else (None, None)
        context = ssl.create_default_context(cafile=authority / "ca.crt")
        flags = ["--ssl-ca-certs", str(authority / "ca.crt")]
        if own:
            context.load_cert_chain(*pair)
            flags += ["--ssl-certfile", pair[0], "--ssl-keyfile", pair[1]]
        try:
            over_http = httpx.get(f"{url}/v1/models", verify=context, trust_env=False).is_success
        except httpx.TransportError:
            over_http = False
        assert (main(["status", "--address", cell.grpc_address, *flags]) == 0) == over_http
        return over_http

    with fake_cell(**files, grpc_socket=str(tmp_path / "grpc")) as cell:
        url = cell.http_url.replace("http:", "https:")
        assert answers(ours, ours)
        assert not answers(theirs, ours)
        assert answers(ours) == answers(ours, theirs) == (not asks_clients)
        assert main(["status", "--address", cell.grpc_address]) == 1
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{cell.http_url}/health", trust_env=False)


def test_a_bad_file_is_named_with_its_fault(ours, theirs, tmp_path):
    chain, key, locked = ours / "front.crt", ours / "front.key", tmp_path / "locked.key"
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-out", locked, "-aes128", "-passout", "pass:a"], check=True
    )
    for files, cause in [
        ((chain, theirs / "front.key", None), "front.key: they are not a pair"),
        ((chain, None, None), "front.crt: it is not PEM"),
        ((chain, locked, None), "locked.key: the key is encrypted"),
        ((tmp_path / "none", key, None), "none with .*No such file"),
        ((chain, key, key), "front.key as a certificate authority: it is not PEM"),
    ]:
        with pytest.raises(StartupError, match=cause):
            Certificates.read(*(each and str(each) for each in files))


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_one_file_may_hold_the_chain_and_the_key_as_windows_saves_it(start, ours, tmp_path):
    both = (ours / "front.crt").read_bytes() + (ours / "front.key").read_bytes()
    (tmp_path / "both.pem").write_bytes(start + both.replace(b"\n", b"\r\n"))
    with fake_cell(ssl_certfile=str(tmp_path / "both.pem"), grpc_socket=str(tmp_path / "grpc")) as cell:
        assert main(["status", "--address", cell.grpc_address, "--ssl-ca-certs", str(ours / "ca.crt")]) == 0


async def test_loopback_gives_no_warning(caplog):
    for host in ("127.0.0.1", "localhost"):
        rpc = RpcServer(host, 0, [], max_request_bytes=1)
        rpc.warn_if_exposed("--api-key")
        await rpc.start()
        await rpc.stop(0)
    assert not caplog.records
