"""Holds Tercet's lists of vLLM's flags and metrics against the installed vLLM."""

import argparse
import inspect

import pytest

from tercet_cli.commands import COMMANDS
from tercet_cli.flags.spellings import respell
from tercet_common.config_overrides import with_overrides
from tercet_common.dataclass_flags import Arity
from tercet_runtime.vllm_bridge import plugin
from tercet_scheduler.telemetry import vllm_buckets, vllm_metrics

pytestmark = pytest.mark.usefixtures("vllm")


@pytest.fixture
def vllm():
    plugin.activate()


def test_every_flag_of_vllm_serve_is_in_a_list_and_takes_as_many_values():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
    ours = {name: flag for flag in COMMANDS["serve"].flags.values() for name in flag.spellings}
    theirs = {
        name: action
        for name, action in parser._option_string_actions.items()
        if not isinstance(action, argparse._HelpAction)
    }
    assert len(theirs) > 300
    assert respell(list(theirs), ours).unknown_flags == []
    arities = {name: ours[respell([name], ours).known[0]].arity for name in theirs}
    assert arities == {
        name: {0: Arity.SWITCH, "+": Arity.MANY}.get(action.nargs, Arity.ONE)
        for name, action in theirs.items()
    }


def test_the_metrics_have_vllms_names_and_buckets():
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading import metrics as offloading
    from vllm.v1.metrics import buckets, loggers
    from vllm.v1.spec_decode import metrics

    source = "".join(map(inspect.getsource, (loggers, metrics, offloading)))
    assert [
        name for name in (*vllm_metrics._GAUGES, *vllm_metrics._COUNTERS) if f'"vllm:{name}"' not in source
    ] == []
    assert vllm_buckets.REQUEST_SECONDS == buckets.REQUEST_LATENCY_BUCKETS
    assert vllm_buckets.FIRST_TOKEN_SECONDS == buckets.TIME_TO_FIRST_TOKEN_BUCKETS
    assert vllm_buckets.TOKEN_SECONDS == buckets.INTER_TOKEN_LATENCY_BUCKETS
    assert vllm_buckets.PREEMPTIONS == buckets.REQUEST_NUM_PREEMPTIONS_BUCKETS
    assert list(vllm_buckets.TOKENS) == buckets.build_1_2_5_buckets(vllm_buckets.TOKENS[-1])


def test_overrides_give_the_config_that_vllm_makes_of_them():
    from transformers import Qwen3_5Config
    from vllm.config import ModelConfig

    rope = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 64}
    overrides = {"text_config": {"rope_parameters": rope, "rms_norm_eps": 0.5}, "vision_config": {"depth": 3}}
    theirs = Qwen3_5Config()
    ours = Qwen3_5Config.from_dict(with_overrides(theirs.to_dict(), overrides))
    ModelConfig._apply_dict_overrides(theirs, overrides)
    assert ours.to_dict() == theirs.to_dict() != Qwen3_5Config().to_dict()
