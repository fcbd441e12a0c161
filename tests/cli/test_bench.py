"""`tercet bench`, against the real scheduler and against servers that misbehave."""

import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tercet_cli.bench.load import run_load
from tercet_cli.bench.settings import BenchSettings
from tercet_cli.bench.streams import RequestFailedError, Timing, time_request
from tercet_cli.bench.summary import summarize
from tercet_cli.main import main

TEXT = b'data: {"choices": [{"text": "a"}]}\n\n'
END = b'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\n'
USAGE = b'data:{"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}\r\n\r\ndata: [DONE]\n\n'


def server_that_sends(body, requests=None):
    async def answer(request):
        if requests is not None:
            requests.append((request.headers.get("Authorization"), await request.json()))
        return web.Response(body=body)

    app = web.Application()
    app.router.add_post("/v1/{route:.*}", answer)
    return TestServer(app, host="127.0.0.1")


def url_of(server):
    return f"http://127.0.0.1:{server.port}"


def test_its_counts_are_the_servers_own(cell, capsys):
    names = [f"tercet_{kind}_tokens_total" for kind in ("prompt", "generation", "cached")]
    before = list(map(cell.metric, names))
    sizes = ["--num-prompts=6", "--prompt-tokens=8", "--shared-prefix-tokens=32", "--max-tokens=5"]
    assert main(["bench", f"--url={cell.http_url}/v1/", "--concurrency=2", "--json", *sizes]) == 0

    figures = json.loads(capsys.readouterr().out)
    assert (figures["requests"], figures["prompt_tokens"], figures["output_tokens"]) == (6, 240, 30)
    assert [cell.metric(name) - then for name, then in zip(names, before, strict=True)] == [240, 30, 5 * 32]


def test_a_file_of_requests_with_one_that_fails(cell, run, tmp_path):
    cell.say("Hello there")
    lines = [
        {"prompt": "Hi"},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"prompt": "Hi", "top_p": 2},
    ]
    path = tmp_path / "requests.jsonl"
    path.write_text("\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    result = run("bench", "--url", cell.http_url, "--input", path, "--request-rate=1000")
    assert result.returncode == 1
    assert "2 requests in" in result.stdout
    assert "Time to first token" in result.stdout
    assert "1 of 3 requests: HTTP 400" in result.stderr
    assert "top_p" in result.stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--url=localhost:8000"], 2, "--url must be a URL"),
        (["--url=http://a:b@localhost"], 2, "--url must be a URL"),
        (["--api-key=a\nb"], 2, "--api-key must be printable"),
        (["--input=x", "--prompt-tokens=3"], 2, "not --input"),
        (["--input=/nowhere"], 1, "/nowhere: No such file"),
        ([f"--input={__file__}"], 1, "line 1: "),
    ],
)
def test_bad_input_is_named(flags, code, message, cell, run):
    result = run("bench", *flags, TERCET_URL=cell.http_url)
    assert (result.returncode, message in result.stderr) == (code, True), result.stderr


def test_a_server_that_is_not_http_is_named(cell, run):
    result = run("bench", f"--url=http://{cell.grpc_address}")
    assert (result.returncode, "cannot list the models" in result.stderr) == (1, True), result.stderr


async def test_a_seed_fixes_the_prompts_and_the_key_is_sent():
    requests = []
    async with server_that_sends(TEXT + END + USAGE, requests) as server:
        for seed in (1, 1, None):
            await run_load(
                BenchSettings(
                    url=url_of(server), served_model_name="m", api_key="k", num_prompts=1, seed=seed
                )
            )
    assert requests[0] == requests[1] != requests[2]
    assert requests[0][0] == "Bearer k"


async def test_a_message_with_only_a_role_is_no_token():
    role = b': a comment\n\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}\n\n'
    content = b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    async with (
        server_that_sends(role + content * 2 + END + USAGE) as server,
        aiohttp.ClientSession() as session,
    ):
        timing = await time_request(session, url_of(server), {"messages": []})
    assert (len(timing.message_seconds), *timing[1:]) == (2, 3, 2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (TEXT, "no finish reason"),
        (TEXT + END, "no usage"),
        (b'data: {"choices": [{"index": 1}]}\n', "one choice"),
        (TEXT + b'data: {"error": {"message": "lost"}}\n\n', "failed.*lost"),
        (b"data: <html>\n", "not in OpenAI's format"),
        (b"data: [1]\n", "not in OpenAI's format"),
    ],
)
async def test_a_broken_stream_is_a_failure(body, message):
    async with server_that_sends(body) as server, aiohttp.ClientSession() as session:
        with pytest.raises(RequestFailedError, match=message):
            await time_request(session, url_of(server), {"prompt": "a"})


def test_figures_worked_out_by_hand():
    figures = summarize([Timing([0.1, 0.2, 0.5], 10, 5), Timing([0.3], 20, 1)], num_failed=1, seconds=2)
    assert (figures["output_tokens_per_second"], figures["prompt_tokens_per_second"]) == (3, 15)
    assert figures["first_token_ms"] == pytest.approx(
        {"mean": 200, "p50": 200, "p90": 280, "p99": 298, "max": 300}
    )
    assert figures["gap_ms"]["max"] == pytest.approx(300)
    assert figures["per_token_ms"]["p99"] == pytest.approx(100)
    assert summarize([], num_failed=1, seconds=1)["gap_ms"] is None
