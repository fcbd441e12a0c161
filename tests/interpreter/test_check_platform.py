"""`tercet check-platform --simulate`."""

import re

import pytest

from tercet_cli.check_platform import check_platform
from tercet_cli.errors import CommandError, UsageError
from tercet_cli.flags.reader import read_values
from tercet_common.parallelism import Parallelism
from tercet_kernels import sampling, tpu_attention
from tercet_runtime import conformance
from tercet_runtime.conformance import NonconformanceError, attention, checks_for
from tercet_runtime.conformance.pool import lengths_for, mixed_steps
from tercet_runtime.platforms.selection import simulate_platform
from tercet_worker.conformance import check_worker
from tests.runtime.accelerators import gpu


def run_checks(flags):
    return check_platform(read_values("check-platform", "", flags.split(), {}))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["v5e", "v6e", "v7x"])
def test_every_check_passes_on_the_real_kernels(chip, capsys):
    assert run_checks(f"--simulate {chip}") == 0
    output = capsys.readouterr().out
    _, with_fp8 = re.split(r"simulated\): bfloat16 arithmetic, float8_\w+ cache", output)
    for name in ("a window", "a soft cap", "sinks"):
        assert f"passed  attention with {name}\n" in with_fp8
    assert "passed  worker\n" in output
    kernels = set(re.findall(r"\d+ of (\w+)", output.splitlines()[-1]))
    assert {"RPAd", "RPAm", "gmm_v2", "splash_mha_fwd_segmented_no_residuals"} <= kernels
    assert ({"MLAd", "MLAm"} <= kernels) == ("StreamIdxFusedTC" in kernels) == (chip == "v7x")
    assert {"ragged_causal_conv1d_kernel", "ssd_chunk_state_pallas", "ssd_chunk_scan_pallas"} <= kernels
    delta_rules = {
        f"fused_conv1d_{rule}_{mode}" for rule in ("gdn", "kda") for mode in ("batched", "per_seq")
    }
    assert delta_rules & kernels == (set() if chip == "v5e" else delta_rules)


@pytest.mark.slow
def test_every_check_passes_on_a_gpus_real_kernels(capsys):
    assert run_checks("--simulate h100") == 0
    output = capsys.readouterr().out
    _, with_fp8 = re.split(r"H100 80GB HBM3, simulated\): bfloat16 arithmetic, float8_e4m3fn cache", output)
    assert "passed  latent attention\n" in with_fp8
    assert "passed  worker\n" in output
    kernels = set(re.findall(r"\d+ of (\w+)", output.splitlines()[-1]))
    assert {"attention_prefill", "attention_decode", "encoder_attention"} <= kernels


@pytest.fixture
def blocks_of_512(monkeypatch):
    """For 32 heads on 8, a v6e's tile has 768 keys. The command is cut down to the check of that shape."""
    monkeypatch.setattr(attention, "choose_block_size", lambda *_: 512)
    name = "attention at a published shape"
    monkeypatch.setattr(conformance, "checks_for", lambda platform: {name: checks_for(platform)[name]})
    monkeypatch.setattr("tercet_worker.conformance.check_worker", lambda platform: None)
    tpu_attention.ragged_paged_attention.clear_cache()
    yield
    tpu_attention.ragged_paged_attention.clear_cache()


@pytest.mark.slow
@pytest.mark.usefixtures("blocks_of_512")
def test_tiles_that_are_not_whole_blocks_fail(monkeypatch, capsys):
    monkeypatch.setattr(tpu_attention, "_in_whole_blocks", lambda tile, block_size: tile)
    with pytest.raises(CommandError, match="1 of 2 checks failed"):
        run_checks("--simulate v6e --kv-cache-dtype bfloat16")
    fault = "In the kernel RPAd-snh-p512-b8-q1-k768-full, a write out of bounds"
    assert re.search(f"FAILED  attention at a published shape: .*{fault}", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.usefixtures("blocks_of_512")
def test_the_same_blocks_pass_once_tiles_are_rounded_to_them():
    assert run_checks("--simulate v6e --kv-cache-dtype bfloat16") == 0


@pytest.mark.slow
def test_each_tensor_shard_of_a_worker_runs_its_own_kernels():
    platform, simulator = simulate_platform("v5e", parallelism=Parallelism(shards=2))
    check_worker(platform)
    assert simulator.executed["rpa_metadata_schedule"] % (2 * 2 * 2) == 0 < simulator.executed.total()


@pytest.mark.slow
def test_a_worker_whose_greedy_program_picks_another_token_fails(monkeypatch):
    greedy = sampling.sample_greedy
    monkeypatch.setattr(
        sampling, "sample_greedy", lambda logits, *rest, **more: greedy(-logits, *rest, **more)
    )
    with pytest.raises(NonconformanceError, match="the tokens sampled for a prompt of 150 tokens"):
        check_worker(gpu(dtype="float32"))


@pytest.mark.parametrize(("block_size", "bucket"), [(16, 64), (128, 64), (256, 128)])
def test_the_steps_are_of_decodes_of_chunks_and_of_both(block_size, bucket):
    steps = mixed_steps(lengths_for(block_size), bucket)
    assert len({frozenset(each.stop - each.start == 1 for each in step.values()) for step in steps}) == 3


def test_another_platform_is_refused():
    with pytest.raises(UsageError, match="--simulate v6e is a TPU, but --platform is cpu"):
        run_checks("--simulate v6e --platform cpu")
    with pytest.raises(UsageError, match="--simulate l4 is a GPU, but --platform is tpu"):
        run_checks("--simulate l4 --platform tpu")
