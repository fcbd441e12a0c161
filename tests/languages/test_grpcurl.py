"""Runs the grpcurl commands of the docs, as they are written there."""

import json
import re

from tests.languages.tools import ROOT, expected_answer, require, run

PAGE = (ROOT / "docs/other-languages.md").read_text()
LIST, STREAM, REFUSED = re.findall(r"```sh\n(grpcurl .*?)```", PAGE, re.DOTALL)

# grpcurl exits with 64 plus the status code.
INVALID_ARGUMENT = 64 + 3


def grpcurl(command, cell, status=0):
    require("grpcurl")
    return run("sh", "-c", command.replace("127.0.0.1:50051", cell.grpc_address), status=status)


def test_reflection_describes_the_service(cell):
    assert "rpc StreamGenerate" in grpcurl(LIST, cell).stdout


def test_stream_joins_to_the_answer(cell):
    output = grpcurl(STREAM, cell).stdout
    responses = json.loads("[" + output.replace("}\n{", "},{") + "]")
    pieces = [choice.get("text", "") for response in responses for choice in response.get("choices", [])]
    assert "".join(pieces) == expected_answer(cell)


def test_refusal_names_its_field(cell):
    assert '"field": "top_p"' in grpcurl(REFUSED, cell, status=INVALID_ARGUMENT).stderr
