"""Chunks, shared caches, narrow values, ALiBi and LongRoPE: against transformers, and bit for bit."""

import functools

import jax
import numpy as np
import pytest

from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_runtime.conformance.pool import mixed_steps
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tests.runtime.accelerators import gpu, tpu
from tests.runtime.test_logits import BUCKET, CHUNKS, TOKENS
from tests.support.checkpoints import UNGROUPED, tiny_checkpoint, tiny_config, transformers_logits
from tests.support.families import CHUNK, GEMMA4_E, LLAMA4, MIMO_V2
from tests.support.haste import unoptimized

VARIANTS = {
    "bloom": UNGROUPED | {"num_attention_heads": 8},
    "llama4_text": LLAMA4,
    "gemma4_text": GEMMA4_E,
    "mimo_v2_flash": MIMO_V2,
}
FALCON = UNGROUPED | {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.1] * 8, "long_factor": [1.0, 2.0, 3.0, 4.0] * 2}
ORIGINAL = 32


def cpu(**parallelism):
    return select_platform(dtype="float32", parallelism=Parallelism(**parallelism))


def logits_of(folder, platform, tokens=TOKENS, chunks=CHUNKS, **options):
    return Stepper(load_model(folder, platform, **options), platform).run(tokens, chunks, BUCKET)[1]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(model_type):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(model_type), model_type, **VARIANTS[model_type])
        return folder, transformers_logits(folder, TOKENS)

    return make


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", VARIANTS)
def test_a_row_has_the_same_bits_alone_and_in_any_company(model_type, checkpoint):
    (folder, expected), platform = checkpoint(model_type), cpu()
    stepper = Stepper(load_model(folder, platform), platform)
    stepper.reset(np.nan)
    _, alone = stepper.run(TOKENS, [1] * len(TOKENS), 1)
    np.testing.assert_allclose(alone, expected, atol=1e-4, rtol=0)

    stepper.reset(np.nan)
    for step in mixed_steps([len(TOKENS), 35, 2 * CHUNK, 1], 48):
        results = stepper.step({seq: TOKENS[rows] for seq, rows in step.items()}, 48)
        for seq, rows in step.items():
            np.testing.assert_array_equal(results[seq][1], alone[rows])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", VARIANTS)
def test_the_reference_kernels_match(model_type, checkpoint):
    folder, expected = checkpoint(model_type)
    platform = unoptimized(gpu(dtype="float32"))
    np.testing.assert_allclose(logits_of(folder, platform), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_each_tensor_shard_has_its_own_alibi_slopes(tmp_path):
    folder = tiny_checkpoint(tmp_path, "falcon", **FALCON)
    expected = transformers_logits(folder, TOKENS)
    np.testing.assert_allclose(logits_of(folder, cpu(shards=2)), expected, atol=1e-4, rtol=0)


def test_a_tpu_refuses_alibi_and_chunks_that_are_not_whole_blocks(tmp_path):
    for model_type, cause in (("bloom", "ALiBi, which the tpu"), ("llama4_text", "chunks of 16 tokens")):
        tiny_config(model_type, **VARIANTS[model_type]).save_pretrained(tmp_path)
        with pytest.raises(StartupError, match=cause):
            abstract_model(tmp_path, tpu())


def test_a_chunk_that_covers_the_context_is_full_attention(tmp_path):
    tiny_config("llama4_text", **LLAMA4).save_pretrained(tmp_path)
    for context, kind in ((CHUNK, "full_attention"), (CHUNK + 1, "chunked_attention")):
        layers = abstract_model(tmp_path, cpu(), max_model_len=context).attention_layers
        assert [layer.state.kind for layer in layers] == [kind, "full_attention"]


def test_layers_that_share_a_cache_have_no_array_and_stay_on_its_stage(tmp_path):
    kinds = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    settings = GEMMA4_E | {"num_hidden_layers": 6, "layer_types": kinds, "num_kv_shared_layers": 3}
    tiny_config("gemma4_text", **settings).save_pretrained(tmp_path)
    assert [layer.stage for layer in abstract_model(tmp_path, cpu(stages=2)).attention_layers] == [0, 1, 1]
    with pytest.raises(StartupError, match="2 layers that stages can divide"):
        abstract_model(tmp_path, cpu(stages=3))


def test_a_mean_along_a_row_is_not_left_to_xla():
    import torchax
    from torchax.interop import jax_view, torch_view

    from tercet_runtime.vllm_bridge.row_means import order_means
    from tercet_runtime.vllm_bridge.trace_context import TraceContext, current_trace

    def mean(x):
        token = current_trace.set(TraceContext(cpu(), {}, len(x), np.int32(len(x))))
        with torchax.default_env():
            result = jax_view(torch_view(x)[1:].mean(dim=-1, keepdim=True))
        current_trace.reset(token)
        return result

    order_means(torchax.default_env())
    x = np.random.default_rng(0).standard_normal((5, 100), np.float32)
    assert "reduce_sum" not in str(jax.make_jaxpr(mean)(x))
    np.testing.assert_allclose(jax.jit(mean)(x), x[1:].mean(-1, keepdims=True), atol=1e-6)


# vLLM runs the first through transformers' rotary embedding, and has its own for the second.
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", ["phi3", "qwen3"])
def test_longrope_takes_its_factors_from_the_context_once(model_type, tmp_path):
    original = {"original_max_position_embeddings": ORIGINAL}
    stated = original if model_type == "phi3" else {}
    folder = tiny_checkpoint(tmp_path, model_type, rope_parameters=LONGROPE | original, **stated)
    # transformers chooses by each call's length.
    short, long = (transformers_logits(folder, tokens) for tokens in (TOKENS[:ORIGINAL], TOKENS))
    assert np.abs(short - long[:ORIGINAL]).max() > 0.1

    platform = unoptimized(cpu())
    assert abstract_model(folder, platform).max_model_len == ORIGINAL
    np.testing.assert_allclose(logits_of(folder, platform, TOKENS[:ORIGINAL], [20, 12]), short, atol=1e-4)
    np.testing.assert_allclose(logits_of(folder, platform, max_model_len=64), long, atol=1e-4)
    with pytest.raises(StartupError, match="this model's context, 128"):
        abstract_model(folder, platform, max_model_len=129)
