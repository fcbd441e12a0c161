"""How `tercet.LLM` starts and ends its cell."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

import tercet
from tercet.utils.argparse_utils import FlexibleArgumentParser
from tercet_cli.cell import private
from tercet_cli.cell.private import to_arguments
from tercet_cli.flags.reader import read_values
from tests.pooling.conftest import MINI_LM
from tests.support.endpoints import wait_until
from tests.support.processes import TERCET

# It starts the cell on a thread that then ends, and its fork holds the cell's pipe open.
OWNER = """
import os, sys, threading, tercet
made = []
thread = threading.Thread(target=lambda: made.append(tercet.LLM(sys.argv[1])))
thread.start()
thread.join()
if not os.fork():
    sys.stdin.read()
    os._exit(0)
print(made[0]._cell.url, made[0].embed("Hello")[0].outputs.hidden_size, flush=True)
sys.stdin.read()
"""


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def cell_of(pid):
    everything = psutil.Process(pid).children(recursive=True)
    return [each for each in everything if any(word.startswith("tercet_cli") for word in each.cmdline())]


def test_keywords_are_read_as_the_command_line_is():
    keywords = {
        "model": "m",
        "max_model_len": "8K",
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
        "served_model_name": ["a", "-b"],
        "limit_mm_per_prompt": {"image": 3},
    }
    assert read_values("serve", "", to_arguments(keywords), {}) == keywords | {
        "max_model_len": 8192,
        "served_model_name": ("a", "-b"),
        "limit_mm_per_prompt": 3,
    }


def test_no_shared_key_opens_a_private_cell(tmp_path, monkeypatch):
    """An admin key passes for an API key, and a trainer's environment has one."""
    (config := tmp_path / "serve.yaml").write_text("api-key: [shared]\nadmin-key: shared\nhost: 0.0.0.0")
    monkeypatch.setenv("TERCET_ADMIN_KEY", "shared")
    monkeypatch.setattr(private, "_stop_with_parent", lambda _: None)
    monkeypatch.setattr(
        private, "main", lambda arguments: read_values("serve", "", arguments[1:], os.environ)
    )
    keywords = {"model": "m", "config": str(config)}
    values = private.serve({"parent": 0, "api_key": "own", "keywords": keywords, "arguments": []})
    assert (values["api_key"], values["admin_key"], values["host"]) == (("own",), "own", "127.0.0.1")


def test_a_script_takes_the_cells_flags_beside_its_own():
    parser = tercet.EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model="m")
    parser.add_argument("--my_own")
    parser.add_argument("--port", type=int)
    args = parser.parse_args(
        ["--max_model_len=512", "-tp", "2", "--no-enable-prefix-caching", "--my_own", "a_b"]
    )
    given = {
        key: value for key, value in vars(tercet.EngineArgs.from_cli_args(args)).items() if value is not None
    }
    assert given == {
        "model": "m",
        "max_model_len": 512,
        "tensor_parallel_size": 2,
        "enable_prefix_caching": False,
    }
    assert args.my_own == "a_b" and "--gpu-memory-utilization" in parser.format_help()


@pytest.mark.parametrize(
    ("keywords", "kind", "cause"),
    [
        (
            {"max_model_lem": 1, "dtype": "int3"},
            ValueError,
            r"^--max-model-lem .* --max-model-len\?\n--dtype",
        ),
        ({"host": "0.0.0.0"}, ValueError, "^host cannot be set for a private cell"),
        ({"hf_overrides": abs}, ValueError, "^hf_overrides must be plain data"),
        ({}, tercet.CellError, r"^\S+ has no config.json, so it is not a Hugging Face checkpoint$"),
    ],
)
def test_a_failure_to_start_has_the_cells_own_message(tmp_path, keywords, kind, cause):
    before = cell_of(None)
    with pytest.raises(kind, match=cause):
        tercet.LLM(tmp_path, **keywords)
    assert cell_of(None) == before


@contextmanager
def owner():
    command = [sys.executable, "-c", OWNER, MINI_LM]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_a_real_cell_is_private_and_ends_when_its_owner_is_killed(monkeypatch):
    monkeypatch.setenv(
        "TERCET_HOST", "192.0.2.1"
    )  # Not an address of this host, so it could not listen there.
    with owner() as process:
        url, size = process.stdout.readline().split()
        assert size == "384" and url.startswith("http://127.0.0.1:")
        assert httpx.post(f"{url}/v1/embeddings", json={"input": "a"}, trust_env=False).status_code == 401
        processes = cell_of(process.pid)
        assert len(processes) == 3 and not [each for each in processes if "-key" in " ".join(each.cmdline())]
        process.kill()
        wait_until(lambda: all(map(has_ended, processes)))


@pytest.mark.slow
def test_a_real_cell_ends_with_its_last_reference():
    before = cell_of(None)
    llm = tercet.LLM(MINI_LM)
    near, far = (each.outputs.score for each in llm.score("A cat sleeps", ["A kitten naps", "Taxes rose"]))
    assert near > far + 0.3 and len(cell_of(None)) == len(before) + 3
    with llm.connect() as client:
        client.reset_prefix_cache()  # An admin's call.
    assert not [each for each in cell_of(None) if llm._cell.api_key in " ".join(each.cmdline())]
    del llm
    assert cell_of(None) == before


@pytest.mark.slow
def test_run_batch_on_a_real_cell_of_its_own(tmp_path):
    line = {
        "custom_id": "a",
        "method": "POST",
        "url": "/v1/embeddings",
        "body": {"model": "m", "input": "Hi"},
    }
    Path(tmp_path, "in").write_text(json.dumps(line))
    flags = "-i", "in", "-o", "out", "--model", MINI_LM, "--served-model-name", "m"
    subprocess.run([*TERCET, "run-batch", *flags], cwd=tmp_path, check=True)
    result = json.loads(Path(tmp_path, "out").read_text())
    assert len(result["response"]["body"]["data"][0]["embedding"]) == 384
