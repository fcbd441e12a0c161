"""`tercet plan`. Its verdicts are checked from shapes alone, and again by the TPU compiler if it is here."""

import json
import shlex
import subprocess

import jax
import pytest

from tercet_cli.flags.reader import read_values
from tercet_cli.main import main
from tercet_common.parallelism import Parallelism
from tercet_runtime.platforms import create_platform
from tercet_runtime.platforms.gpu import GpuPlatform
from tercet_runtime.vllm_bridge.loader import abstract_model
from tercet_worker.planning import devices, planner, sizes
from tercet_worker.sizing import largest_capacity
from tests.support.checkpoints import tiny_config
from tests.support.families import RECURRENT
from tests.support.processes import TERCET
from tests.support.published_configs import (
    CUT_SHORT,
    DEEPSEEK_V3,
    LLAMA_8B,
    LLAMA_70B,
    QWEN3_5_0_8B,
    folder_of,
)
from tests.support.quantized_checkpoints import USUAL_CONFIGS
from tests.support.toy_model import toy_settings

EIGHT_STREAMS = ["--max-num-seqs=8", "--max-model-len=4096"]
ONE_CHIP = ["--target=v6e-1", "--max-model-len=256", "--json"]
TWO_LAYERS = CUT_SHORT["Llama-3.1-8B"]  # Each has 41.9 million weights in attention, and 176.2 in its MLP.
# From the models' cards, at two bytes each.
LLAMA_8B_BYTES, LLAMA_70B_BYTES = 2 * 8.03e9, 2 * 70.55e9


@pytest.fixture
def no_compiler(monkeypatch):
    """It also skips the lowering, which takes seconds, and which test_plan_lowering.py covers."""
    monkeypatch.setattr(devices, "has_tpu_compiler", lambda: False)
    monkeypatch.setattr(planner, "lower_kernels", lambda *_: None)


@pytest.mark.usefixtures("no_compiler")
def test_llama_8b_fits_one_v6e_chip(plan):
    made = plan(LLAMA_8B, "--target=v6e-1", *EIGHT_STREAMS, "--json")
    assert (made["fits"], made["compiled"], made["scratch_bytes"]) == (True, False, None)
    assert made["weight_bytes"] == pytest.approx(LLAMA_8B_BYTES, rel=0.002)
    assert made["kv_cache_bytes"] == made["kv_cache_tokens"] * 32 * 8 * 128 * 2 * 2
    assert made["streams"] == made["kv_cache_tokens"] // 4096 >= 8
    assert made["weight_bytes"] + made["kv_cache_bytes"] < 0.9 * made["memory_bytes"]


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("target", "shards"), [("v6e-1", 1), ("v6e-4", 2)])
def test_recurrent_states_are_counted_and_bound_the_streams(target, shards, plan):
    flags = f"--target={target}", "--max-model-len=256", "--json"
    made = plan(QWEN3_5_0_8B, *flags)
    state_bytes, token_bytes = 18 * 4 * (16 * 128 * 128 + 3 * 3 * 16 * 128), 6 * 2 * 256 * 2 * 2
    assert made["recurrent_state_bytes"] == state_bytes // shards
    pool_bytes = made["recurrent_states"] * state_bytes + made["kv_cache_tokens"] * token_bytes
    assert made["kv_cache_bytes"] == pool_bytes // shards
    assert 0.8 < (made["weight_bytes"] + made["kv_cache_bytes"]) / made["memory_bytes"] < 0.9
    assert made["streams"] <= shards * made["recurrent_states"]  # There are as many ranks as shards.
    assert f"--recurrent-states {made['recurrent_states']}" in made["flags"]
    assert made["handover_tokens"] == 256


@pytest.mark.usefixtures("no_compiler")
def test_a_model_with_only_recurrent_layers_holds_states_and_no_tokens(plan):
    config = json.loads(tiny_config("mamba2", **RECURRENT["mamba2"]).to_json_string())
    made = plan(config, *ONE_CHIP, "--recurrent-states=10", "--max-num-seqs=9")
    assert (made["kv_cache_tokens"], made["kv_cache_bytes"]) == (0, 10 * made["recurrent_state_bytes"])
    assert (made["streams"], made["fits"]) == (8, False)
    assert "recurrent layers hold 10 states of" in plan(config, "--target=v6e-1", "--recurrent-states=10")


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    ("name", "target", "context", "block_size"),
    [
        ("Llama-3.1-8B", "v6e-1", 262144, 256),
        ("Llama-3.1-8B", "v5e-1", 131072, 128),
        ("DeepSeek-V3", "v7x-8", 163840, 512),
    ],
)
def test_only_mla_has_blocks_wider_than_the_matrix_unit(name, target, context, block_size, plan):
    made = plan(
        CUT_SHORT[name] | {"max_position_embeddings": context},
        f"--target={target}",
        f"--max-model-len={context}",
        "-tp=1",
        "--json",
    )
    assert made["block_size_tokens"] == block_size


@pytest.mark.usefixtures("no_compiler")
def test_the_pool_leaves_room_for_the_sampler(plan):
    made = plan(CUT_SHORT["gemma-3-1b"], "--target=v5e-1", "--json")
    assert made["sampler_bytes"] == 2 << 30
    with_staging = made["kv_cache_bytes"] + made["staging_bytes"]
    assert made["weight_bytes"] + with_staging + made["sampler_bytes"] <= 0.9 * made["memory_bytes"]


@pytest.mark.usefixtures("no_compiler")
def test_a_worker_that_never_transfers_has_the_staging_area_for_its_pool(plan):
    usual, without = (plan(TWO_LAYERS, *ONE_CHIP, *flags) for flags in ([], ["--kv-staging-tokens=0"]))
    assert (usual["handover_tokens"], usual["staging_bytes"]) == (
        256,
        usual["staging_tokens"] * 2 * 8 * 128 * 2 * 2,
    )
    assert (without["handover_tokens"], without["staging_bytes"]) == (0, 0)
    assert without["kv_cache_tokens"] >= usual["kv_cache_tokens"]
    assert "--kv-staging-tokens 0" in without["flags"]

    tiered = plan(TWO_LAYERS, *ONE_CHIP, "--kv-offloading-size=64")
    assert tiered == usual | {"flags": [*usual["flags"], "--kv-offloading-size 64"]}


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler")
def test_llama_70b_on_eight_v6e_chips_hands_over_its_whole_context(plan):
    made = plan(LLAMA_70B, "--target=v6e-8", "--json")
    assert made["handover_tokens"] == made["context_tokens"] == 131072
    assert made["staging_tokens"] == 8 * 2048
    assert made["staging_bytes"] == made["staging_tokens"] * 80 * 128 * 2 * 2  # One head of each layer.


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler")
def test_llama_70b_fits_eight_v6e_chips_with_flags_that_serve_takes(plan):
    made = plan(LLAMA_70B, "--target=v6e-8", *EIGHT_STREAMS, "--json")
    assert made["fits"]
    assert made["weight_bytes"] == pytest.approx(LLAMA_70B_BYTES / 8, rel=0.002)
    assert read_values("serve", "", " ".join(made["flags"]).split(), {}) == {
        "tensor_parallel_size": 8,
        "max_model_len": 4096,
        "max_num_seqs": 8,
        "kv_cache_tokens": made["kv_cache_tokens"],
    }


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("W8A8", 8),
        ("FP8", 8),
        ("W4A16", 4 + 16 / 128),
        ("FP8 blocks", 8 + 32 / 128),
        ("AWQ", 4 + 24 / 128),
        ("GPTQ", 4 + 16 / 128),
        ("NVFP4", 4 + 32 / 16),
    ],
)
def test_a_quantized_checkpoint_is_weighed_by_its_config(name, bits, plan):
    made = plan(TWO_LAYERS | {"quantization_config": USUAL_CONFIGS[name]}, *ONE_CHIP)
    assert made["weight_bytes"] == pytest.approx(2 * 218.1e6 * bits / 8 + 2 * 2 * 128256 * 4096, rel=0.001)


@pytest.mark.usefixtures("no_compiler")
def test_mxfp4_is_weighed_in_the_experts_alone(plan):
    config = CUT_SHORT["gpt-oss-20b"]
    plain, made = (
        plan(config | stated, *ONE_CHIP) for stated in ({}, {"quantization_config": USUAL_CONFIGS["MXFP4"]})
    )
    in_experts = 2 * 32 * 3 * 2880 * 2880
    assert plain["weight_bytes"] - made["weight_bytes"] == in_experts * (16 - 4 - 16 / 32) / 8


@pytest.mark.usefixtures("no_compiler")
def test_the_flags_for_quantization_are_weighed_and_passed_on(plan):
    asked = ["--quantization=int8", r"--quantization-rules=.*\.mlp\..*=none", "--kv-cache-dtype=fp8"]
    made = plan(TWO_LAYERS, *ONE_CHIP, *asked)
    assert made["weight_bytes"] == pytest.approx(2 * (41.9e6 + 2 * 176.2e6) + 2 * 128256 * 4096, rel=0.002)
    assert made["kv_cache_bytes"] == made["kv_cache_tokens"] * 2 * 8 * 128 * 2
    given = read_values("serve", "", shlex.split(" ".join(made["flags"])), {})
    assert given.items() > read_values("serve", "", asked, {}).items()


@pytest.mark.usefixtures("no_compiler")
def test_the_slots_for_adapters_are_weighed_and_their_flags_passed_on(plan):
    asked = ["--enable-lora", "--max-loras=8", "--max-lora-rank=512", "--lora-dtype=float32"]
    made = plan(TWO_LAYERS, *ONE_CHIP, *asked)
    # The inputs and outputs of q and o, of k and v, and of the MLP's three.
    widths = 2 * 2 * 4096 + 2 * (4096 + 1024) + 3 * (4096 + 14336)
    slot_bytes = made["weight_bytes"] - 2 * (2 * 218.1e6 + 2 * 128256 * 4096)
    assert slot_bytes == pytest.approx(8 * 2 * 512 * widths * 4, rel=0.001)
    given = read_values("serve", "", " ".join(made["flags"]).split(), {})
    assert given.items() > read_values("serve", "", asked, {}).items()


@pytest.mark.slow
def test_llama_70b_does_not_fit_four_v5e_chips_and_is_told_what_would(plan):
    report = plan(LLAMA_70B, "--target=v5litepod-4", *EIGHT_STREAMS)
    assert "does not fit a v5e-4" in report
    assert "v5e-16, v6e-8, v7x-8" in report


@pytest.mark.usefixtures("no_compiler")
def test_the_context_that_is_advised_fits(plan):
    small = LLAMA_8B | {"num_hidden_layers": 2}
    flags = "--target=v5e-4", "-tp=2", "-dp=2", "--max-num-seqs=255", "--json"
    refused = plan(small, *flags)
    assert (refused["fits"], refused["flags"]) == (False, [])
    advised = plan(small, *flags, f"--max-model-len={refused['longest_context_tokens']}")
    assert advised["fits"]
    assert advised["streams"] < 1.1 * 255
    assert "--max-num-seqs 128" in advised["flags"]


@pytest.mark.usefixtures("no_compiler")
def test_layers_with_a_window_leave_their_memory_to_the_others(plan):
    full = LLAMA_8B | {"num_hidden_layers": 4}
    hybrid = full | {"sliding_window": 4096, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
    plain, made = (plan(config, "--target=v6e-1", "--json") for config in (full, hybrid))
    assert made["streams"] > 3 * plain["streams"]
    assert made["kv_cache_tokens"] >= made["streams"] * made["context_tokens"]
    layer_tokens = made["kv_cache_tokens"] + 3 * made["window_cache_tokens"]["4096"]
    assert made["kv_cache_bytes"] == layer_tokens * 8 * 128 * 2 * 2
    assert f"--max-num-seqs {made['streams']}" in made["flags"]


@pytest.mark.usefixtures("no_compiler")
def test_expert_parallelism_is_kept_when_the_sizes_are_chosen(plan):
    made = plan(CUT_SHORT["Mixtral-8x7B"], "--target=v6e-4", "-ep", "--json")
    assert made["flags"][:2] == ["--tensor-parallel-size 4", "--enable-expert-parallel"]


@pytest.mark.slow
def test_deepseek_v3_on_a_v7x_slice_holds_over_four_times_what_tensor_shards_would(tmp_path):
    """In a process of its own, which can have sixteen virtual devices."""
    command = [*TERCET, "plan", folder_of(DEEPSEEK_V3, tmp_path), "--target=v7x-16", "--json"]
    made = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert made["flags"][:3] == ["--data-parallel-size 16", "--enable-expert-parallel", "--nnodes 2"]
    assert made["slice_cache_tokens"] == 16 * made["kv_cache_tokens"]
    # With --tensor-parallel-size 16 it holds 573,440 tokens, or three streams.
    assert made["slice_cache_tokens"] >= 4 * 573_440
    assert made["streams"] >= 4 * 3
    # A sixteenth of the 654 billion weights of its experts, and all of the other 17 billion.
    assert 654e9 / 16 + 17e9 < made["weight_bytes"] < 1.1 * (654e9 / 16 + 17e9)


@pytest.mark.usefixtures("no_compiler")
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "flags", "chosen"),
    [
        ("DeepSeek-V3", [], {"data_parallel_size": 8, "enable_expert_parallel": True}),
        ("DeepSeek-V3", ["--no-enable-expert-parallel"], {"data_parallel_size": 8}),
        (
            "Qwen3-30B-A3B",
            [],
            {"tensor_parallel_size": 4, "data_parallel_size": 2, "enable_expert_parallel": True},
        ),
        ("Mixtral-8x7B", [], {"tensor_parallel_size": 8}),
    ],
)
def test_experts_are_spread_over_ranks_where_that_holds_more(name, flags, chosen, plan):
    made = plan(CUT_SHORT[name], "--target=v7x-8", "--max-model-len=4096", "--json", *flags)
    given = read_values("serve", "", " ".join(made["flags"]).split(), {})
    assert given == chosen | {"max_model_len": 4096, "kv_cache_tokens": made["kv_cache_tokens"]}


@pytest.mark.slow
@pytest.mark.skipif(not devices.has_tpu_compiler(), reason="libtpu is not installed")
def test_the_tpu_compilers_figures_agree_with_the_shapes(plan):
    config = LLAMA_70B | {"num_hidden_layers": 2}
    made = plan(config, "--target=v6e-8", *EIGHT_STREAMS, "--max-num-batched-tokens=16", "--json")
    assert (made["fits"], made["compiled"]) == (True, True)
    assert made["weight_bytes"] == pytest.approx(2 * (2 * 855.6e6 + 2 * 128256 * 8192) / 8, rel=0.01)
    assert made["kv_cache_bytes"] == made["kv_cache_tokens"] * 2 * 128 * 2 * 2
    assert 0 < made["scratch_bytes"] < 2**30


@pytest.mark.slow
def test_a_compilers_analysis_finds_each_stages_weights_and_blocks(tmp_path):
    tiny_config("llama", intermediate_size=2048, tie_word_embeddings=False).save_pretrained(tmp_path)
    platform = create_platform(GpuPlatform, jax.devices()[0]).across(
        jax.devices()[:4], Parallelism(stages=2, shards=2)
    )
    model = abstract_model(tmp_path, platform)
    capacity = largest_capacity(model, platform, toy_settings(max_num_seqs=1, max_num_batched_tokens=16))
    expected, measured = (by(model, platform, capacity) for by in (sizes.by_shapes, sizes.by_compiler))
    assert measured.block == expected.block
    assert expected.weights <= measured.weights < 1.1 * expected.weights
    assert measured.scratch > 0


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        ([], 2, "--target is missing"),
        (["--target=v6e-3"], 3, "v6e-4"),
        (["--target=v6e-4", "-tp=8"], 3, "has 4"),
        (["--target=v6e-16", "-tp=4", "-pp=3"], 3, "can take 16"),
        (["--target=v6e-16", "-tp=2", "-pp=8"], 3, "divide the 4 devices"),
    ],
)
def test_a_bad_target_is_refused(flags, code, cause, capsys, caplog):
    assert main(["plan", "any", *flags]) == code
    assert cause in capsys.readouterr().err + caplog.text
