"""Runs other languages' tools, and checks what their examples have in common."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tercet.v1 import inference_pb2

ROOT = Path(__file__).parents[2]


def give_up(reason):
    """Skips the test, or fails it where the tools are promised, as in CI."""
    if os.environ.get("TERCET_TEST_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        give_up(f"not on PATH: {', '.join(missing)}")


def run(*command, cwd=None, status=0, **variables):
    """The generators find buf and protoc in the Python environment, so it leads PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def read_tree(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.rglob("*") if path.is_file()}


def expected_answer(cell):
    """What the Python stubs get for the request that every example streams."""
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = inference_pb2.GenerateRequest(
        prompts=[{"chat": {"messages": messages}}], temperature=0, max_tokens=16
    )
    return cell.stub.Generate(request).choices[0].text


def check_example(output, cell):
    answer, cancellation, refusal = output.removesuffix("\n").rsplit("\n", 2)
    assert answer == expected_answer(cell), output
    assert cancellation == "cancelled", output
    assert refusal.startswith("refused top_p: "), output
    cell.wait_idle()
