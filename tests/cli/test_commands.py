"""The real command's quick failures, and its client commands against a scheduler."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path

import pytest

import tercet
import tercet_cli
from tercet_cli import errors
from tests.support.endpoints import MODEL, wait_until
from tests.support.fake_cell import EOS, fake_cell
from tests.support.fake_worker import draft_limits
from tests.support.processes import TERCET

ANY_PORTS = ("--port=0", "--grpc-port=0")


def only_error(result, code):
    assert (result.returncode, result.stdout) == (code, "")
    (line,) = result.stderr.splitlines()
    return line


def record_prompts(cell, reply):
    """Makes every reply this text, and gives the list in which their prompts appear."""
    prompts, reply_ids = [], [*cell.tokenizer.encode(reply).ids, EOS]

    def script(sequence):
        if not sequence.output:
            prompts.append(cell.tokenizer.decode(list(sequence.token_ids), skip_special_tokens=False))
        return reply_ids[min(len(sequence.output), len(reply_ids) - 1)]

    cell.worker.script = script
    return prompts


def test_version(run):
    assert run("--version").stdout == f"tercet {metadata.version('tercet')}\n"


def test_each_bad_flag_gets_a_line(run):
    result = run("serve", "m", "--frobnicate", "--dtype", "a\nb")
    assert result.returncode == errors.BAD_USAGE
    assert [line.split()[3] for line in result.stderr.splitlines()] == ["--frobnicate", "--dtype"]


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [(["worker"], "MODEL"), (["scheduler", "m"], "--worker-addresses"), (["generate"], "PROMPT")],
)
def test_what_is_required_is_named(run, arguments, missing):
    assert missing in only_error(run(*arguments), errors.BAD_USAGE)


@pytest.mark.parametrize("flag", ["--port", "--grpc-port"])
def test_serve_names_a_port_in_use(run, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = only_error(run("serve", MODEL, *ANY_PORTS, flag, port), errors.CANNOT_START)
    assert f"127.0.0.1:{port}" in line
    assert f" {flag}" in line


def test_serve_names_a_wrong_model_and_imports_no_framework(run):
    result = run("serve", "nobody/nothing", *ANY_PORTS, PYTHONPROFILEIMPORTTIME="1")
    *imports, line = result.stderr.splitlines()
    assert result.returncode == errors.CANNOT_START
    assert "'nobody/nothing' is not a folder" in line
    assert all(entry.startswith("import time:") for entry in imports)
    modules = {entry.split()[-1] for entry in imports}
    assert "huggingface_hub" in modules
    assert not modules & {"jax", "torch", "vllm"}


def test_the_base_install_runs_clients_and_names_the_extra_of_a_role(cell, tmp_path):
    for name in ("grpcio", "protobuf", "googleapis-common-protos", "tqdm", "typing-extensions", "tercet"):
        distribution = metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (tmp_path / top).exists():
                (tmp_path / top).symlink_to(distribution.locate_file(top))
    root = Path(tercet_cli.__file__).parents[2]
    path = os.pathsep.join(
        map(
            str,
            [tmp_path, root / "cli", root / "clients/python", *root.glob("libs/*"), *root.glob("services/*")],
        )
    )

    def run(*arguments):
        command = [sys.executable, "-S", "-m", "tercet_cli", *arguments]
        return subprocess.run(
            command, input='{"prompt": "a"}', capture_output=True, text=True, env={"PYTHONPATH": path}
        )

    assert (
        run("generate", "--input=/dev/stdin", "--max-tokens=1", "--address", cell.grpc_address).returncode
        == 0
    )
    for extra, command, *flags in [
        ["serve", "serve", *ANY_PORTS],
        ["serve", "self-test"],
        ["worker", "worker"],
        ["scheduler", "scheduler", "--worker-addresses=127.0.0.1:1"],
        ["drafter", "drafter", "--speculative=ngram"],
        ["worker", "drafter", "--speculative=eagle3", "--draft-model=h"],
        ["worker", "train-drafter"],
    ]:
        assert f"install 'tercet[{extra}]'" in only_error(run(command, "m", *flags), errors.CANNOT_START)
    assert "install 'tercet[drafter]'" in only_error(run("health"), errors.CANNOT_START)


@pytest.mark.parametrize("arguments", [["generate", "Hi"], ["chat"], ["status"], ["health"]])
def test_no_cell_is_one_line(run, arguments):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        line = only_error(run(*arguments, "--address", address), errors.FAILED)
    assert f"no {'role' if arguments == ['health'] else 'cell'} answers at {address}" in line


def test_generate_uses_the_chat_template_unless_raw(cell, run):
    prompts = record_prompts(cell, "한 two three")
    assert run("generate", "Hi", TERCET_ADDRESS=cell.grpc_address).stdout == "한 two three\n"
    assert run("generate", "Hi", "--raw", "--stop= th", TERCET_ADDRESS=cell.grpc_address).stdout == "한 two\n"
    assert prompts[0].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert prompts[1:] == ["Hi"]


def test_generate_as_json_and_its_refusals(cell, run):
    cell.say("one two three")
    reply = json.loads(
        run("generate", "Hi", "--json", "--seed=7", "--max-tokens=2", "--address", cell.grpc_address).stdout
    )
    assert (reply["seed"], reply["choices"][0]["text"]) == (7, "one two")
    assert "top_p" in only_error(
        run("generate", "Hi", "--top-p=2", "--address", cell.grpc_address), errors.FAILED
    )


def test_a_model_without_a_template_and_then_without_a_worker(run):
    with fake_cell(model="distilbert/distilgpt2", workers=[{"vocab_size": 50257}]) as cell:
        address = f"--address={cell.grpc_address}"
        cell.say("one two")
        assert run("generate", "Hi", "--max-tokens=2", address).stdout == "one two\n"
        assert "--chat-template" in only_error(run("chat", address), errors.FAILED)

        ready = run("status", address)
        assert ready.returncode == 0
        assert f"worker {cell.worker.address}: live on fake" in ready.stdout
        assert " for prefill and decode, 0 running" in ready.stdout
        assert run("health", address).returncode == 0
        cell.run(cell.worker.stop())
        wait_until(lambda: not cell.status().ready)
        idle = run("status", "--json", address)
        assert (idle.returncode, json.loads(idle.stdout)["ready"]) == (errors.FAILED, False)
        assert "is not serving" in only_error(run("health", address), errors.FAILED)


def test_status_shows_drafters_and_acceptance(run):
    drafting = {"workers": [{"draft_limits": draft_limits(per_row=1)}], "drafter_addresses": ("a:1", "b:2")}
    with fake_cell(**drafting) as cell:
        cell.worker.script = lambda sequence: 1000
        cell.worker.drafter = lambda sequence, most: [1000 + len(sequence.output) % 3 // 2]
        cell.worker.tamper = lambda result: result.drafters.add(drafter=0, live=True, detail="ngram")
        with tercet.Client(cell.grpc_address) as client:
            client.generate("Hi", max_tokens=20)
        cell.wait_idle()
        status = cell.status()
        live, absent, drafts = run("status", "--address", cell.grpc_address).stdout.splitlines()[2:]
    assert live == "  drafter a:1: live with ngram"
    assert absent.startswith("  drafter b:2: not live (")
    assert 0 < status.draft_tokens_accepted < status.draft_tokens
    assert drafts.startswith(f"  drafts: {status.draft_tokens_accepted} of {status.draft_tokens} accepted")


def test_status_watches_a_cell_and_outlasts_it():
    with ExitStack() as stack:
        with fake_cell() as cell:
            command = [*TERCET, "status", "--watch", "--address", cell.grpc_address]
            watcher = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(watcher.kill)
            assert ": ready" in watcher.stdout.readline()
            with tercet.Client(cell.grpc_address) as client:
                client.generate("Hi", max_tokens=200)
            next(line for line in watcher.stdout if re.fullmatch(r"  output: [1-9]\d* tokens/s\n", line))
        next(line for line in watcher.stdout if line.startswith("no answer: "))
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait() == errors.INTERRUPTED


@pytest.mark.parametrize(("ending", "code"), [("pipe", errors.BROKEN_PIPE), ("Ctrl-C", errors.INTERRUPTED)])
def test_generate_ends_quietly_and_cancels(cell, ending, code):
    cell.worker.step_seconds = 0.02
    command = [*TERCET, "generate", "Hi", "--address", cell.grpc_address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        if ending == "pipe":
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (code, b"")
    cell.wait_idle()


def test_piped_chat_keeps_history(cell, run):
    prompts = record_prompts(cell, "Yes")
    result = run("chat", "--system-prompt=Agree", "--address", cell.grpc_address, stdin="\ufeffOne\r\n\nTwo")
    assert (result.returncode, result.stdout, result.stderr) == (0, "Yes\nYes\n", "")
    turns = ["system\nAgree", "user\nOne", "assistant\nYes", "user\nTwo", "assistant\n"]
    assert prompts[-1] == "<|im_end|>\n".join(f"<|im_start|>{turn}" for turn in turns)


def test_ctrl_c_in_chat_cancels_only_the_reply(cell):
    cell.worker.step_seconds = 0.02
    keyboard, terminal = pty.openpty()
    command = [*TERCET, "chat", "--address", cell.grpc_address]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as process:
        os.write(keyboard, b"Ramble\n")
        assert process.stdout.read(3).startswith(b"> ")
        process.send_signal(signal.SIGINT)
        cell.wait_idle()
        prompts = record_prompts(cell, "Done")
        os.write(keyboard, b"Stop\n\x04")
        assert b"Done\n" in process.communicate(timeout=60)[0]
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert "Stop" in prompts[0]
    assert "Ramble" not in prompts[0]
