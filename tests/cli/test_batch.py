"""`tercet generate --input`."""

import io
import json
import signal
import socket
import subprocess

import pytest

import tercet
from tercet_cli import errors
from tercet_cli.client_commands.request_file import MAX_LINE_BYTES, numbered_lines, parse_request
from tests.support.endpoints import wait_until
from tests.support.processes import TERCET


def lines_in(content):
    return numbered_lines(io.BufferedReader(io.BytesIO(content)))


def requests_in(content):
    return [(number, parse_request(line)) for number, line in lines_in(content)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_file_as_windows_saves_it(encoding):
    content = '\ufeff\r\n{"prompt": "a\u2028b\x85c"}\r\n \t\r\n{"messages": [], "prompt": null}'
    assert requests_in(content.encode(encoding)) == [(2, {"prompt": "a\u2028b\x85c"}), (4, {"messages": []})]
    assert requests_in('\ufeff{"prompt": "é"}\n'.encode(encoding)) == [(1, {"prompt": "é"})]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        pytest.param('{"prompt": "é"}'.encode("cp1252"), "not UTF-8", id="cp1252"),
        pytest.param('{"prompt": "a"}'.encode("utf-16")[:-1], "not UTF-8 or UTF-16", id="cut-utf-16"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b'{"prompt": "a",}', "column 1[56]"),
        (b'["a"]', "must be a JSON object"),
        (b'{"max_tokens": 1}', "either prompt or messages"),
        (b'{"prompt": "a", "messages": []}', "either prompt or messages"),
        (b'{"prompt": "a", "self": 1, "timeout": 1}', "not supported: self, timeout"),
    ],
)
def test_a_bad_line_says_why(content, reason):
    with pytest.raises(tercet.TercetError, match=reason):
        requests_in(content)


def test_a_line_past_the_limit_costs_only_itself():
    (_, long), last = lines_in(b" " * (MAX_LINE_BYTES + 9) + b"x\n{}\n")
    assert last == (2, b"{}\n")
    with pytest.raises(tercet.TercetError, match="longer than 32 MiB"):
        parse_request(long)


def test_results_are_in_order_with_failures_in_place(cell, run, tmp_path):
    lines = [
        '{"prompt": [100], "max_tokens": 40}',
        "oops",
        "",
        '{"prompt": "a", "top_p": 2}',
        '{"messages": [{"role": "user", "content": "Hi"}], "request_id": "chat"}',
        *(f'{{"prompt": [{start}]}}' for start in range(200, 240)),
    ]
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("\n".join(lines))
    flags = ["--max-tokens=1", "--concurrency=2", "--address", cell.grpc_address]
    result = run("generate", "--input", source, "--output", target, *flags)

    slow, broken, refused, chat, *rest = results = list(map(json.loads, target.read_text().splitlines()))
    assert [entry["line"] for entry in results] == [1, 2, *range(4, 46)]
    assert slow["choices"][0]["token_ids"] == list(range(101, 141))
    assert broken["error"]["code"] == "INVALID_ARGUMENT"
    assert (refused["error"]["field"], chat["request_id"]) == ("top_p", "chat")
    assert [entry["choices"][0]["token_ids"] for entry in rest] == [[start + 1] for start in range(200, 240)]
    assert (result.returncode, result.stdout) == (errors.FAILED, "")
    for expected in ("line 2: ", "line 4: ", "44/44", "2 of 44 requests failed"):
        assert expected in result.stderr


def test_no_more_than_concurrency_run_at_once(cell, tmp_path):
    (tmp_path / "in").write_text('{"prompt": [100], "max_tokens": 2}\n' * 12)
    command = [
        *TERCET,
        "generate",
        "--input",
        tmp_path / "in",
        "--concurrency=3",
        "--address",
        cell.grpc_address,
    ]

    def held():
        status = cell.status()
        return status.requests_running + status.requests_waiting

    cell.worker.paused = True
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            wait_until(lambda: held() >= 3)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.3)
            assert held() == 3
        finally:
            cell.worker.paused = False
        assert len(process.communicate(timeout=60)[0].splitlines()) == 12
    assert process.returncode == 0


def test_ctrl_c_cancels_what_runs_and_what_waits(cell, tmp_path):
    (tmp_path / "in").write_text('{"prompt": [100], "max_tokens": 8000}\n' * 50)
    cell.worker.step_seconds = 0.02
    command = [
        *TERCET,
        "generate",
        "--input",
        tmp_path / "in",
        "--concurrency=3",
        "--address",
        cell.grpc_address,
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        wait_until(lambda: cell.status().requests_running == 3)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == errors.INTERRUPTED
    cell.wait_idle()


def test_no_file_is_lost_to_a_mistake(run, tmp_path):
    source, link, older = tmp_path / "in", tmp_path / "link", tmp_path / "older"
    source.write_text('{"prompt": "a"}\n')
    link.hardlink_to(source)
    older.write_text("results")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        generate = ["generate", f"--address=127.0.0.1:{deaf.getsockname()[1]}"]
        assert "the file that --input reads" in run(*generate, "--input", source, "--output", link).stderr
        assert "holds no requests" in run(*generate, "--input=/dev/null", "--output", older).stderr
        assert "no cell answers" in run(*generate, "--input", source, "--output", older).stderr
        assert (
            "absent: No such file" in run(*generate, "--input", tmp_path / "absent", "--output", older).stderr
        )
    assert (source.read_text(), older.read_text()) == ('{"prompt": "a"}\n', "results")
