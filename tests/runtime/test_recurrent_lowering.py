"""`tercet plan` takes recurrent layers, at published widths, to Mosaic."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from tercet_cli.main import main
from tercet_kernels.layout import StateBlocks, TokenLayout
from tercet_runtime.conformance.recurrent_layers import DeltaNet
from tercet_runtime.platforms.selection import simulate_platform
from tercet_worker.planning import devices
from tercet_worker.planning.kernel_memory import check_kernel_memory
from tests.support.published_configs import folder_of
from tests.support.tpu_chips import DEVICE_KINDS, on_chip

_BFLOAT16 = {"dtype": "bfloat16", "max_position_embeddings": 32768}
# Each is cut to two layers, one of them recurrent. The widths that are not given are the defaults.
CONFIGS = {
    "Qwen3.5-9B": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "Nemotron-H-8B": {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*",
    },
    "Kimi-Linear-48B": {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "linear_attn_config": {
            "head_dim": 128,
            "num_heads": 32,
            "short_conv_kernel_size": 4,
            "kda_layers": [1],
            "full_attn_layers": [2],
        },
    },
}
CONV, SSD, GDN, KDA = "ragged_causal_conv1d", "ssd_chunk", "fused_conv1d_gdn", "fused_conv1d_kda"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("Qwen3.5-9B", "v6e-1", {GDN}),
        ("Nemotron-H-8B", "v5e-1", {CONV, SSD}),
        ("Kimi-Linear-48B", "v5e-4", {CONV}),
        ("Kimi-Linear-48B", "v7x-8", {KDA}),
    ],
)
def test_a_hybrid_lowers_with_the_kernels_that_the_chip_has(
    name, target, expected, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(devices, "has_tpu_compiler", lambda: False)
    assert (
        main(["plan", str(folder_of(CONFIGS[name] | _BFLOAT16, tmp_path)), f"--target={target}", "--json"])
        == 0
    )
    kernels = " ".join(json.loads(capsys.readouterr().out)["kernels"])
    assert {each for each in (CONV, SSD, GDN, KDA) if each in kernels} == expected


@pytest.mark.slow
@pytest.mark.parametrize(("num_drafts", "kernel"), [(10, GDN), (11, CONV)])
def test_the_states_of_drafts_fit_vector_memory_or_stay_out_of_it(num_drafts, kernel):
    (platform, _), layer = simulate_platform("v7x"), DeltaNet(32, 16, 128, 128)  # Qwen3.5-9B's.
    tokens, seqs, shaped = 256, 256, jax.ShapeDtypeStruct
    by_token, by_seq, starts, count = (
        shaped(each, jnp.int32) for each in [(tokens,), (seqs,), (seqs + 1,), ()]
    )
    blocks = StateBlocks(by_seq, by_token, count, max_window=1 + num_drafts)
    layout = TokenLayout(by_token, starts, by_seq, None, count, count, count, state_blocks=blocks)
    rows = shaped((tokens, layer.random_rows(np.random.default_rng(0), 1, float).size), jnp.bfloat16)
    states = tuple(shaped((1024, *shape), jnp.float32) for shape in layer.state_shapes)
    with on_chip(DEVICE_KINDS["TPU_7X"]):
        step = jax.jit(functools.partial(layer.call, platform)).trace(rows, states, layout)
        check_kernel_memory(step.jaxpr.jaxpr, pltpu.get_tpu_info())
        assert kernel in step.lower(lowering_platforms=("tpu",)).as_text()
