"""What was released stays. `make release-interfaces` records a release."""

import shutil

from tests.compatibility.interfaces import RELEASED, current
from tests.languages.tools import ROOT, run

BUF_FOUND_FAULTS = 100


def test_no_flag_route_metric_or_python_name_is_gone():
    released = RELEASED.read_text().splitlines()
    assert {line.split()[0] for line in released} == {"command", "flag", "route", "metric", "python"}
    assert sorted(set(released) - current()) == []


def test_the_check_in_make_lint_notices_a_renamed_field(tmp_path):
    protos = shutil.copytree(ROOT / "protos", tmp_path / "protos")
    (command,) = [line for line in (ROOT / "Makefile").read_text().splitlines() if "buf breaking" in line]
    public = protos / "tercet/v1/inference.proto"
    public.write_text(public.read_text().replace(" max_tokens = ", " most_tokens = "))
    result = run("buf", *command.split()[1:], cwd=tmp_path, status=BUF_FOUND_FAULTS)
    assert 'from "max_tokens" to "most_tokens"' in result.stdout
