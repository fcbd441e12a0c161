"""`tercet self-test`: its verdicts, and the report of a real run."""

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_cli.cell.child_commands import command_spec
from tercet_cli.errors import CommandError
from tercet_cli.self_test.promise import compare_replies
from tests.cli.test_flags import read, read_launch
from tests.support.chat_model import chat_model


def reply(*steps):
    """Each step is the sampled token, and the logprob of each likely token."""
    return [
        pb.TokenLogprob(
            token_id=token_id,
            logprob=top[token_id],
            top=[pb.TokenLogprob(token_id=each, logprob=logprob) for each, logprob in top.items()],
        )
        for token_id, top in steps
    ]


FIRST, CLOSE_CALL = (1, {1: -0.5, 2: -1.0}), {3: -0.625, 4: -0.75}
EXPECTED = reply(FIRST, (3, CLOSE_CALL), (5, {5: -0.125}))
ROUNDED = reply(FIRST, (4, {3: -0.75, 4: -0.625}), (9, {9: -7.0}))


def test_only_an_accelerator_may_round_its_way_to_another_token():
    assert "identical" in compare_replies(EXPECTED, EXPECTED, must_be_exact=True)
    verdict = compare_replies(EXPECTED, ROUNDED, must_be_exact=False)
    assert "the first 1 of 3 tokens agree, and logprobs differ by up to 0.125" in verdict
    with pytest.raises(CommandError, match="the first 1 of 3 tokens agree"):
        compare_replies(EXPECTED, ROUNDED, must_be_exact=True)


@pytest.mark.parametrize(
    "broken",
    [
        reply(FIRST, (3, CLOSE_CALL), (5, {5: -2.0})),
        reply(FIRST, (4, {3: -9.0, 4: -0.1}), (5, {5: -0.125})),
        reply((7, {7: -0.5, 8: -1.0}), (3, CLOSE_CALL), (5, {5: -0.125})),
        reply(FIRST, (3, CLOSE_CALL)),
    ],
    ids=["far logprob", "no close call", "nothing in common", "cut short"],
)
def test_more_than_rounding_fails_anywhere(broken):
    with pytest.raises(CommandError):
        compare_replies(EXPECTED, broken, must_be_exact=False)


def test_its_cell_uses_the_compilation_cache_that_the_environment_names():
    environ = {"TERCET_COMPILATION_CACHE_DIR": "/models/compiled"}
    cell = command_spec("serve", read("self-test m", **environ), environ)
    assert read_launch(cell)["compilation_cache_dir"] == "/models/compiled"


@pytest.mark.slow
def test_a_run_on_the_cpu_passes_and_its_report_holds_no_secret(run, tmp_path):
    path = tmp_path / "report.md"
    result = run("self-test", chat_model(), "--report", path, "--max-model-len=256", HF_TOKEN="hf_secret")
    report = path.read_text()
    assert result.returncode == 0, report
    assert report.count("tokens and their logprobs are identical") == 4
    for expected in ("passed  attention", "output tokens/s", "was ended by signal 9", "Everything passed"):
        assert expected in report
    assert "hf_secret" not in report


@pytest.mark.slow
def test_a_run_that_cannot_start_still_writes_why(run, tmp_path):
    path = tmp_path / "report.md"
    result = run("self-test", chat_model(), "--report", path, "--platform=absent")
    report = path.read_text()
    assert result.returncode == 1
    assert "Failed: conformance, the cell" in report
    assert "absent" in report.partition("## The cell's log")[2]
