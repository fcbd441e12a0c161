"""`tercet run-batch`, on the real scheduler with a fake worker."""

import fcntl
import json
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import tercet
from tercet_cli.errors import CommandError, UsageError
from tercet_cli.flags.reader import read_values
from tercet_cli.run_batch.command import run_batch
from tercet_cli.run_batch.http_cell import HttpCell
from tercet_cli.run_batch.settings import RunningCellSettings
from tests.pooling.conftest import pooling_cell
from tests.support.certificates import cell_certificates
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_pooling import EMBEDDER
from tests.support.processes import TERCET

NUM_LINES = int(os.environ.get("TERCET_TEST_BATCH_LINES", 600))


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": "Café \u2028", "max_tokens": 2}
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def results_in(path="out"):
    with Path(path).open("rb") as file:
        return [json.loads(each) for each in file if each.strip()]


def run(*arguments):
    return run_batch(read_values("run-batch", "", ["-i", "in", "-o", "out", *arguments], {}))


def run_on(cell, *lines):
    if lines:
        Path("in").write_bytes(b"\n".join(each.encode(errors="surrogateescape") for each in lines))
    assert run("--url", cell.http_url, "--api-key", "key") == 0
    return results_in()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_route_that_generates(cell):
    cell.say("Blue")
    results = run_on(
        cell,
        line("a", "/v1/chat/completions", model="fake", messages=[{"role": "user", "content": "Hi"}]),
        line("b", prompt="Hi"),
        line("c", "/v1/responses", input="Hi"),
    )
    assert [(each["custom_id"], each["error"], each["response"]["status_code"]) for each in results] == [
        (name, None, 200) for name in "abc"
    ]
    chat, completion, response = (each["response"]["body"] for each in results)
    assert chat["choices"][0]["message"]["content"] == completion["choices"][0]["text"] == "Blue"
    assert response["output"][0]["content"][0]["text"] == "Blue"


def test_each_route_that_pools():
    with pooling_cell(EMBEDDER) as cell:
        bodies = {
            "/v1/embeddings": {"input": ["a", "b"]},
            "/v1/score": {"text_1": "a", "text_2": ["b", "a"]},
            "/rerank": {"query": "a", "documents": ["b", "a"]},
        }
        results = run_on(cell, *(line(url, url, **body) for url, body in bodies.items()))
        for result, (url, body), key in zip(
            results, bodies.items(), ("data", "data", "results"), strict=True
        ):
            assert result["response"]["body"][key] == cell.http.post(url, json=body).json()[key]


def test_a_bad_line_costs_only_itself(cell):
    bad = [
        ('{"custom_id": "cut', None, 400, "line 2: the line must be one whole JSON object"),
        ("[]", None, 400, "must be a JSON object"),
        ('{"custom_id": "\udce9"}', None, 400, "not UTF-8"),
        (line(7), None, 400, "custom_id is 7, but must be a string"),
        (line("first"), "first", 400, "already that of line 1"),
        (line("get").replace("POST", "GET"), "get", 400, "method is 'GET'"),
        (line("route", "/v1/unload_lora_adapter"), "route", 400, "must be one of /v1/chat/completions"),
        ('{"custom_id": "bare", "method": "POST", "url": "/score"}', "bare", 400, "body is missing"),
        (line("stream", prompt="a", stream=True), "stream", 400, "stream is not supported"),
        (line("range", prompt="a", top_p=2), "range", 400, "top_p"),
        (line("model", prompt="a", model="other"), "model", 404, "does not exist"),
        (line("large", prompt="a" * (17 << 20)), "large", 413, "body"),
    ]
    first, *failed, last = run_on(cell, line("first"), *(each[0] for each in bad), line("last"))
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "last")
    for result, (_, custom_id, status, cause) in zip(failed, bad, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
        assert cause in result["error"]["message"]
        assert result["error"]["error"] == result["response"]["body"]["error"]


def test_a_reply_that_a_pause_cuts_short_is_no_result():
    with fake_cell(admin_key="admin") as cell, ThreadPoolExecutor(1) as thread:
        cell.worker.paused = True
        results = thread.submit(run_on, cell, line("a"))
        wait_until(lambda: cell.status().requests_running)
        with tercet.Client(cell.grpc_address, api_key="admin") as trainer:
            trainer.pause()
            trainer.resume()
        cell.worker.paused = False
        assert [each["response"]["body"]["choices"][0]["finish_reason"] for each in results.result()] == [
            "length"
        ]


def test_a_full_queue_is_waited_for(cell):
    results = run_on(cell, *(line(str(number), prompt="a", n=8) for number in range(12)))
    assert [(each["custom_id"], each["error"]) for each in results] == [(str(n), None) for n in range(12)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_that_an_editor_has_saved_again_is_the_same_input(cell, encoding):
    (before,) = run_on(cell, line("é"))
    Path("in").write_bytes(f"\r\n{line('é')} \r\n\r\n{line('b')}\r\n{line('é')}\r\n".encode(encoding))
    kept, added, repeated = run_on(cell)
    assert kept == before and "line 2" in repeated["error"]["message"]
    assert added["response"]["body"]["choices"] == before["response"]["body"]["choices"]


def test_a_run_resumes_from_wherever_its_output_ends(cell):
    first, second, _ = run_on(cell, line("a"), line("b"), line("c"))
    one, two, _ = Path("out").read_bytes().splitlines(keepends=True)
    for tail in (b"", two[:1], two[:20], two[:-9], two[:-2], two[:30] + bytes(99), two[:-1], two):
        Path("out").write_bytes(one + tail)
        results = run_on(cell)
        assert [each["custom_id"] for each in results] == ["a", "b", "c"]
        assert results[0] == first and (results[1] == second) == (tail in (two[:-1], two))
    assert run("--model", "is/never/fetched") == 0


def test_no_result_and_no_other_file_is_destroyed(cell):
    run_on(cell, line("a"), line("b"))
    results = Path("out").read_bytes()
    for lines, output, cause in [
        ([line("a"), line("b", prompt="changed")], results, "its line 2 does not answer line 2"),
        ([line("a"), line("b", prompt="changed")], results[:-9], "its line 2 does not answer line 2"),
        ([line("b"), line("a")], results, "its line 1 does not answer"),
        ([line("a")], results, "its line 2 is past the input's end"),
        ([line("a"), line("b")], results[:50] + b"\n" + results, "its line 1"),
        ([line("a")], b"notes with no line end", "its line 1"),
    ]:
        Path("out").write_bytes(output)
        with pytest.raises(CommandError, match=cause):
            run_on(cell, *lines)
        assert Path("out").read_bytes() == output
    with pytest.raises(UsageError, match="the output is the file"):
        run("--url", cell.http_url, "-o", "in")
    with Path("out").open("wb") as held, pytest.raises(CommandError, match="another run is writing"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run_on(cell)


def test_what_is_no_lines_fault_stops_the_run_and_writes_no_errors(cell):
    Path("in").write_text(line("a"))
    with pytest.raises(CommandError, match="needs its --api-key"):
        run("--url", cell.http_url)
    with fake_cell() as leaving:
        http = HttpCell(RunningCellSettings(url=leaving.http_url), outage_seconds=0.1)
        http.check()
        leaving.run(leaving.worker.stop())
        with pytest.raises(CommandError, match=r"unavailable .* run this again"):
            http.post("/v1/completions", b'{"prompt": "a"}')
    assert results_in() == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give --model"),
        (
            ["--url", "http://127.0.0.1:1", "--max-model-len", "9"],
            "--max-model-len is for a cell of the run's",
        ),
        (["--model", "m", "-o", "http://127.0.0.1:1/out"], "--output-file must be a file"),
        (["--model", "m", "--workers", "0"], "must come to between 1 and"),
    ],
)
def test_bad_flags(flags, cause):
    Path("in").write_text(line("a"))
    with pytest.raises(UsageError, match=cause):
        run(*flags)


@pytest.mark.slow
def test_tls(tmp_path):
    folder = cell_certificates(tmp_path)
    Path("in").write_text(line("a"))
    files = {"ssl_certfile": str(folder / "front.crt"), "ssl_keyfile": str(folder / "front.key")}
    with fake_cell(**files, grpc_socket=str(tmp_path / "grpc")) as cell:
        url = cell.http_url.replace("http:", "https:")
        with pytest.raises(CommandError, match="certificate verify failed"):
            run("--url", url)
        run("--url", url, "--ssl-ca-certs", str(folder / "ca.crt"))
    assert results_in()[0]["error"] is None


def test_ctrl_c_cancels_what_runs(cell):
    Path("in").write_text("\n".join(line(str(number)) for number in range(40)))
    cell.worker.paused = True
    command = [*TERCET, "run-batch", "-i", "in", "-o", "out", "--url", cell.http_url, "--api-key", "key"]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        wait_until(lambda: cell.status().requests_running)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    wait_until(lambda: cell.status().requests_running + cell.status().requests_waiting == 0)


def run_until(command, num_lines):
    """Kills the run once its output has so many lines. Returns its exit code and its peak memory in MiB."""
    peak = seen = 0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, Path("out").open("rb") as output:
        while process.poll() is None and (seen := seen + output.read().count(b"\n")) < num_lines:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss / 2**20)
            time.sleep(0.01 if NUM_LINES < 10_000 else 0.2)
        process.kill()
    return process.returncode, peak


@pytest.mark.timeout(3600)
def test_a_batch_that_is_killed_twice_gives_each_line_once_in_flat_memory():
    with Path("in").open("w") as file:
        for number in range(NUM_LINES):
            print(line(f"id-{number}", prompt=[1000 + number % 40_000], max_tokens=1), file=file)
    Path("out").touch()
    peaks, kept = [], b""
    with fake_cell() as cell:
        command = [*TERCET, "run-batch", "-i", "in", "-o", "out", "--url", cell.http_url, "--max-inflight=32"]
        for share, expected in ((0.1, -signal.SIGKILL), (0.5, -signal.SIGKILL), (2, 0)):
            code, peak = run_until(command, share * NUM_LINES)
            written = Path("out").read_bytes()
            assert code == expected and written.startswith(kept)
            peaks.append(peak)
            kept = written[: written.rindex(b"\n") + 1]
        results = results_in()
        assert [each["custom_id"] for each in results] == [f"id-{number}" for number in range(NUM_LINES)]
        assert [each["response"]["body"]["choices"][0]["text"] for each in results] == [
            cell.tokenizer.decode([1001 + number % 40_000]) for number in range(NUM_LINES)
        ]
    print(f"{NUM_LINES} lines; the peak memory of each run, in MiB: {[round(each, 1) for each in peaks]}")
    assert max(peaks) < peaks[0] + 8
