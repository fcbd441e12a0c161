"""The GPU's attention at published shapes: lowered for each card, and compiled where the plug-in is."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from tercet_kernels import reference
from tercet_kernels.gpu import attention
from tercet_kernels.gpu.cards import CARDS
from tercet_kernels.layout import TokenLayout
from tests.support.gpu_compiler import NO_SPILLS, compile_for, needs_compiler
from tests.support.gpu_lowering import lower_for

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

BF16, E4M3 = jnp.bfloat16, jnp.float8_e4m3fn
TOKENS, SEQS, BLOCK_SIZE = 2048, 256, 64
BLOCKS = 24_000  # Llama-8B's cache then has between 2^31 and 2^32 elements.
PAGED = ["attention_prefill", "attention_decode", "attention_merge", "attention_chunk", "attention_merge"]
SCRATCH_BYTES = 4 * attention.SCRATCH_BYTES  # That of chunks. Decodes use the same memory.


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def layout_for(context):
    tables = ints(SEQS, context // BLOCK_SIZE)
    return TokenLayout(ints(TOKENS), ints(SEQS + 1), ints(SEQS), tables, ints(), ints(), ints())


def paged(heads, kv_heads, head_dim, cache_dtype=BF16, context=131072, has_sinks=False, **options):
    q, k = (jax.ShapeDtypeStruct((TOKENS, count, head_dim), BF16) for count in (heads, kv_heads))
    cache = jax.ShapeDtypeStruct(reference.cache_shape(BLOCKS, BLOCK_SIZE, kv_heads, head_dim), cache_dtype)

    def attend(cache, q, k, v, layout, **how):
        sinks = q[0, :, 0] if has_sinks else None
        return attention.paged_attention(q, k, v, cache, layout, scale=0.1, sinks=sinks, **options, **how)

    return attend, (cache, q, k, k, layout_for(context))


def latent(heads):
    def attend(cache, q, entries, layout, **how):
        return attention.latent_attention(q, entries, cache, layout, scale=0.1, latent_dim=512, **how)

    shapes = reference.latent_cache_shape(BLOCKS, BLOCK_SIZE, 512, 64), (TOKENS, heads, 576), (TOKENS, 576)
    return attend, (*(jax.ShapeDtypeStruct(each, BF16) for each in shapes), layout_for(131072))


def encoder(heads, head_dim):
    q = jax.ShapeDtypeStruct((TOKENS, heads, head_dim), BF16)
    return functools.partial(attention.encoder_attention, scale=0.1), (q, q, q, ints(SEQS + 1))


def lowered_grids(card, attend, shapes):
    """Each Triton kernel's name, and its number of programs."""
    directly = functools.partial(attend, card=card, launch=lambda kernel, *args, **kw: kernel(*args, **kw))
    text = lower_for(card, directly, *shapes).as_text()
    calls = re.findall(r'xla.gpu.triton.*grid_x = (\d+).*grid_y = (\d+).*name = "(\w+)", num_stages', text)
    return {name: int(x) * int(y) for x, y, name in calls}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("card", ["a100", "h100", "l4"])
def test_it_lowers_with_grids_that_do_not_grow_with_the_context(card):
    short, long = (lowered_grids(CARDS[card], *paged(32, 8, 128, E4M3, each)) for each in (4096, 2**20))
    assert set(short) == set(PAGED)
    assert short == long
    assert short["attention_decode"] >= 4 * CARDS[card].multiprocessors


MODELS = {
    "Llama-8B": paged(32, 8, 128),
    "Llama-8B in FP8": paged(32, 8, 128, E4M3),
    "Llama-8B in FP8, short": paged(32, 8, 128, E4M3, context=2048),  # FP8 chunks spill a few registers.
    "Qwen3-30B-A3B": paged(32, 4, 128),
    "Gemma-2-9B": paged(16, 8, 256, window=4096, soft_cap=50.0),
    "gpt-oss": paged(64, 8, 64, window=128, has_sinks=True),
    "Phi-3": paged(32, 32, 96),
    "DeepSeek-V3": latent(128),
    "SigLIP": encoder(16, 72),
}


@needs_compiler
@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "model"),
    [
        *(("h100", model) for model in ("Llama-8B", "Llama-8B in FP8, short", "gpt-oss", "SigLIP")),
        *(("a100", model) for model in ("Llama-8B in FP8", "Phi-3")),
        *(("l4", model) for model in ("Qwen3-30B-A3B", "Gemma-2-9B", "DeepSeek-V3")),
    ],
)
def test_it_compiles_to_tensor_cores_with_loads_that_run_ahead(card, model, tmp_path):
    attend, shapes = MODELS[model]
    compiled, launches = compile_for(
        CARDS[card],
        functools.partial(attend, card=CARDS[card]),
        *shapes,
        folder=tmp_path,
        options=NO_SPILLS if card == "h100" else {},
        donate_argnums=0,
    )
    ours = [each for each in launches if "attention" in each.name]
    paged_names = PAGED[:3] if model in ("gpt-oss", "Llama-8B in FP8, short") else PAGED  # No long prefix.
    names = [each.name.rstrip("_0123456789") for each in ours]
    assert names == (["encoder_attention"] if model == "SigLIP" else paged_names)
    for name, shared_memory_bytes, ptx in (each for each in ours if "merge" not in each.name):
        assert 0 < shared_memory_bytes <= CARDS[card].shared_memory_bytes
        assert ("wgmma.mma_async" if card == "h100" and name != "attention_decode" else "mma.sync") in ptx
        assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)  # 16 bytes at a time.
    # So the cache is written in place, and never copied.
    assert compiled.memory_analysis().temp_size_in_bytes < SCRATCH_BYTES + 2**22


@needs_compiler
@pytest.mark.slow
def test_layers_share_their_scratch_and_their_lists_of_tasks(tmp_path):
    attend, (cache, *others) = MODELS["Llama-8B"]

    def layers(caches, q, k, v, layout, launch):
        for index, each in enumerate(caches):
            q, caches[index] = attend(each, q, k, v, layout, card=CARDS["h100"], launch=launch)
        return q, caches

    counts = []
    for depth in 1, 3:
        compiled, launches = compile_for(
            CARDS["h100"], layers, [cache] * depth, *others, folder=tmp_path / str(depth), donate_argnums=0
        )
        counts.append(len(launches))
        assert compiled.memory_analysis().temp_size_in_bytes < 2 * SCRATCH_BYTES
    assert counts[1] - counts[0] <= 2 * (len(PAGED) + 2)  # A layer adds its kernels, and the cache's write.
