"""A part of `make models`, against the table that it wrote."""

import subprocess
import sys
import textwrap

import pytest

from tests.survey.registry import Architecture, architectures
from tests.survey.table import PAGE, row
from tests.survey.trial import DIFFERS, MATCHES, REFUSED, Outcome, try_architecture

MATCHING = (
    "gemma",
    "granite",
    "phi",
    "olmo2",
    "gpt_neox",
    "apertus",  # Its activation asks for bfloat16 parameters.
    "hy_v3",  # It tells attention the shape of its output.
    "laguna",  # Its routing bias is stored among the experts.
    "longcat_flash",  # Some of its experts are the identity.
    "mixtral",  # With few experts, XLA's exponentials round by the size of the batch.
    "kolibri1",  # Its router adds the bias to the logits.
    "llava_next",  # vLLM leaves a parameter of its tower behind.
    "phimoe",  # vLLM's class loads a bias for the LM head, and does not pass it on.
)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("model_type", "verdict"),
    [*((each, MATCHES) for each in MATCHING), ("cohere2", DIFFERS), ("hrm_text", REFUSED)],
)
def test_a_row_of_the_table_is_true(model_type, verdict, tmp_path):
    (architecture,) = (each for each in architectures() if each.model_type == model_type)
    outcome = try_architecture(architecture, tmp_path)
    assert outcome == Outcome(MATCHES) if verdict == MATCHES else outcome.verdict == verdict
    assert row(architecture, outcome) in PAGE.read_text().splitlines()


def test_the_table_has_every_architecture():
    tables = PAGE.read_text().partition("| Architecture |")[2].splitlines()[1:]
    names = [line.split()[1] for line in tables if line.startswith("| ") and "| Result |" not in line]
    assert names == [each.name for each in architectures()]


def test_architectures_that_share_code_in_either_library_are_aliases():
    assert set(architectures()) >= {
        Architecture("LlamaForCausalLM", "llama"),
        Architecture("InternLM3ForCausalLM", "internlm3", alias_of="LlamaForCausalLM"),
        Architecture("Ministral3ForCausalLM", "ministral3", alias_of="MistralForCausalLM"),
        Architecture("PhiMoEForCausalLM", "phimoe"),
    }


@pytest.mark.slow
def test_a_trial_that_crashes_hangs_or_swells_loses_only_its_own_result():
    script = """
        import os, time
        from tests.survey.isolation import map_isolated
        trials = {
            "crashes": lambda: os._exit(3),
            "hangs": lambda: time.sleep(60),
            "swells": lambda: (b"x" * 2**27, time.sleep(60)),
            "ends": lambda: "well",
        }
        limits = {"at_once": 3, "max_seconds": 2, "max_bytes": 2**26}
        print(*sorted(map_isolated(lambda name: trials[name](), trials, **limits)), sep="\\n")
    """
    # This process has threads, and so must not fork.
    command = [sys.executable, "-c", textwrap.dedent(script)]
    output = subprocess.check_output(command, cwd=PAGE.parents[1], text=True)
    assert output.splitlines() == [
        "('crashes', Lost(reason='Its process ended with status 3.'))",
        "('ends', 'well')",
        "('hangs', Lost(reason='It took more than 2 seconds.'))",
        "('swells', Lost(reason='It took more than 64 MiB of memory.'))",
    ]
