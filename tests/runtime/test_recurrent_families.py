"""The families with recurrent layers against transformers, through chunked prefill and then decoding."""

import functools
import math

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.state.recurrent import RecurrentSpec, ScanSpec
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tercet_scheduler.core.sequence import Sequence
from tercet_worker.replica import Replica
from tests.runtime.accelerators import gpu
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.runtime.test_lora_layers import logits_beside_pefts
from tests.runtime.test_quantization import error
from tests.support.checkpoints import tiny_checkpoint, tiny_config, transformers_logits
from tests.support.core_cell import CoreCell
from tests.support.families import PUBLISHED, RECURRENT, RECURRENT_MULTIMODAL, SETTINGS
from tests.support.haste import unoptimized
from tests.support.published_configs import LFM2_350M, QWEN3_5_0_8B, folder_of
from tests.support.toy_model import toy_settings

TOLERANCE = 5e-4
# Those that `PUBLISHED` names run in two shards in test_model_families.py.
_PUBLISHED_TYPES = {each.model_type for each in PUBLISHED.values()}
OTHERS_IN_SHARDS = [
    name for name in RECURRENT | RECURRENT_MULTIMODAL if name not in {"zaya", *_PUBLISHED_TYPES}
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type, **changes):
        settings = SETTINGS[model_type] | changes
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **settings)
        return folder, transformers_logits(folder, TOKENS)

    return make


def platform_of(**parallelism):
    return unoptimized(select_platform(dtype="float32", parallelism=Parallelism(**parallelism)))


def logits_of(folder, platform):
    model = load_model(folder, platform, language_model_only=True)
    return Stepper(model, platform).run(TOKENS, CHUNKS, BUCKET)[1]


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("model_type", RECURRENT | RECURRENT_MULTIMODAL)
def test_one_device_matches_unless_a_state_is_dropped_or_stale(model_type, checkpoint):
    (folder, expected), platform, plans = checkpoint(model_type), platform_of(), []
    model = load_model(
        folder, platform, language_model_only=True, on_load_plan=lambda _, plan: plans.append(plan)
    )
    assert plans  # So a warm start needs no vLLM.
    stepper = Stepper(model, platform)
    stepper.reset(np.nan)
    np.testing.assert_allclose(stepper.run(TOKENS, CHUNKS, BUCKET)[1], expected, atol=TOLERANCE, rtol=0)

    arrays = [index for index, layer in enumerate(model.attention_layers) if isinstance(layer, RecurrentSpec)]
    assert arrays
    for index in arrays:
        stepper.run(TOKENS[:18], [18], BUCKET)
        stale = np.array(stepper.cache[index])
        for wrong in (stale, np.zeros_like(stale)):
            stepper.run(TOKENS[:19], [19], BUCKET)
            stepper.cache[index] = jax.device_put(wrong, stepper.cache[index].sharding)
            _, logits = stepper.step({0: TOKENS[19:]}, BUCKET)[0]
            assert np.abs(logits - expected[19:]).max() > 5e-3


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", OTHERS_IN_SHARDS)
def test_two_tensor_shards_match(model_type, checkpoint):
    folder, expected = checkpoint(model_type)
    np.testing.assert_allclose(logits_of(folder, platform_of(shards=2)), expected, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "changes", "parallelism"),
    [
        ("falcon_h1", {"mamba_rms_norm": False, "mamba_n_groups": 2}, {"shards": 2}),
        (
            "falcon_h1",
            {"mamba_norm_before_gate": True, "mamba_proj_bias": True, "projectors_bias": True},
            {"shards": 4},
        ),
        ("nemotron_h", {"moe_latent_size": None}, {"shards": 2, "by_expert": True}),
        ("zamba2", {"num_mem_blocks": 2, "time_step_min": 0.05}, {}),
        ("zaya", {"cca_time0": 3, "cca_time1": 3, "attention_bias": False}, {}),
    ],
)
def test_other_settings_match(model_type, changes, parallelism, checkpoint):
    folder, expected = checkpoint(model_type, **changes)
    np.testing.assert_allclose(
        logits_of(folder, platform_of(**parallelism)), expected, atol=TOLERANCE, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "parallelism"),
    [
        ("zaya", {"stages": 2}),
        ("kimi_linear", {"stages": 2, "shards": 2}),
        ("qwen3_next", {"stages": 2, "dp_ranks": 2}),
    ],
)
async def test_pipeline_stages_match(model_type, parallelism, checkpoint):
    (folder, _), platform = checkpoint(model_type), platform_of(**parallelism)
    platform.token_buckets = lambda _: (BUCKET,)
    settings = toy_settings(max_num_seqs=2, max_num_batched_tokens=BUCKET, kv_staging_tokens=0)
    replica = Replica(
        load_model(folder, platform), platform, settings, weights_fingerprint="w", tokenizer_fingerprint="t"
    )
    async with CoreCell(logprobs=0) as run:
        await run.join("a", replica)
        run.cell.add(sequence := Sequence(0, TOKENS.tolist(), max_tokens=6, needs_host_per_token=True))
        await run.run()
    token_ids = sequence.token_ids.tolist()
    expected = log_softmax(transformers_logits(folder, token_ids)[-7:-1], axis=1)[
        np.arange(6), token_ids[-6:]
    ]
    np.testing.assert_allclose(run.logprobs[0], expected, atol=TOLERANCE, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "platform", "most"),
    [
        ("qwen3_next", lambda: select_platform(quantization="int8"), 0.15),
        ("nemotron_h", lambda: select_platform(quantization="int4"), 0.5),
        ("falcon_h1", gpu, 0.03),  # In bfloat16, on the kernels that it has for any accelerator.
    ],
)
def test_with_fewer_bits_logits_stay_near(model_type, platform, most, checkpoint):
    """Tiny random models magnify an error. Unrelated logits would be off by 1.4."""
    folder, expected = checkpoint(model_type)
    assert 0.002 < error(logits_of(folder, unoptimized(platform())), expected) < most


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("model_type", "shards", "targets"),
    [
        ("qwen3_next", 1, ["in_proj_qkvz", "in_proj_ba", "out_proj"]),  # Its rows are put in another order.
        ("qwen3_5_text", 2, "all-linear"),
        ("olmo_hybrid", 2, "all-linear"),
        ("granitemoehybrid", 2, ["in_proj", "out_proj"]),  # Each shard has a copy of its one group.
        ("nemotron_h", 1, ["in_proj"]),
        ("lfm2", 1, "all-linear"),
    ],
)
def test_adapters_give_pefts_logits(model_type, shards, targets, checkpoint):
    own, expected = logits_beside_pefts(checkpoint(model_type)[0], platform_of(shards=shards), targets)
    np.testing.assert_allclose(own, expected, atol=1e-3, rtol=0)
    assert np.abs(expected[1:] - expected[0]).max((1, 2)).min() > 0.1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", ["mamba2", "qwen3_5_text", "kimi_linear"])
def test_with_dummy_weights_a_state_fades_over_tens_of_tokens(model_type, checkpoint):
    platform = platform_of()
    # Mamba 2 has no positions, and so no context of its own.
    context = 5000 if model_type == "mamba2" else None
    model = load_model(checkpoint(model_type)[0], platform, load_format="dummy", max_model_len=context)
    stepper, index = Stepper(model, platform), [type(each) for each in model.attention_layers].index(ScanSpec)
    stepper.run(TOKENS, CHUNKS, BUCKET)
    stepper.cache[index] = stepper.cache[index] + 100
    assert np.isfinite(stepper.step({0: TOKENS[:10]}, BUCKET)[0][1]).all()
    assert 20 < np.abs(stepper.cache[index][0]).mean() < 80


@pytest.mark.slow
@pytest.mark.parametrize(("config", "parameters"), [(QWEN3_5_0_8B, 752e6), (LFM2_350M, 354e6)])
def test_the_published_shapes_have_the_published_number_of_parameters(config, parameters, tmp_path):
    model = abstract_model(folder_of(config, tmp_path), gpu(), language_model_only=True)
    sizes = (math.prod(each.shape) for each in jax.tree.leaves(model.weights.matrices))
    assert sum(sizes) == pytest.approx(parameters, rel=0.005)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("model_type", "changes", "parallelism", "message"),
    [
        ("qwen3_5_text", {}, {"shards": 4}, "it must divide the 2 heads of its recurrent layers"),
        ("mamba2", {}, {}, "Mamba2ForCausalLM does not support LoRA"),
        ("zamba2", {}, {"stages": 2}, "--pipeline-parallel-size must be 1"),
        ("qwen4_exp_text", {}, {}, "hashed n-gram embeddings"),
        ("zaya", {}, {"shards": 2}, "does not divide its attention"),
        (
            "kimi_linear",
            {"linear_attn_config": RECURRENT["kimi_linear"]["linear_attn_config"] | {"gate_lower_bound": -5}},
            {},
            "a bounded KDA gate",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(model_type, changes, parallelism, message, tmp_path):
    tiny_config(model_type, **RECURRENT.get(model_type, {}) | changes).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=message):
        abstract_model(tmp_path, platform_of(**parallelism)).lora_layers()
