"""The GPU's quantized and grouped matmuls: in the interpreter against float64, and lowered for each card."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.triton import lowering

from tercet_kernels import reference
from tercet_kernels.gpu import matmul
from tercet_kernels.gpu.cards import CARDS
from tercet_kernels.gpu.matmul_kernel import Tiles, choose_tiles
from tercet_kernels.quantized import FLOAT4, FLOAT8, INT4, INT8, Quantized
from tercet_kernels.quantizing import Scheme
from tercet_kernels.simulation.gpu_interpreter import GpuInterpreter
from tercet_kernels.simulation.simulator import Simulator
from tests.support.gpu_compiler import NO_SPILLS, compile_for, needs_compiler
from tests.support.gpu_lowering import lower_for
from tests.support.jax_interpreter import jax_own_interpreter

pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")

BF16, F16, F32 = map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32))
H100, A100 = CARDS["h100"], CARDS["a100"]
SCHEMES = {
    "int4": Scheme(INT4, 32, has_zeros=True, scale=BF16),
    "int8": Scheme(INT8),
    "mxfp4": Scheme(FLOAT4, 32, scale=BF16),
    "fp8-block": Scheme(FLOAT8, 128),
    "nvfp4": Scheme(FLOAT4, 16),
    "fp8": Scheme(FLOAT8),
    "mxfp8": Scheme(FLOAT8, 32, scale=BF16),
    "awq": Scheme(INT4, 128, has_zeros=True, scale=F16),
    "w4a16": Scheme(INT4, 128, scale=BF16),
    "w8a16": Scheme(INT8, 128, scale=BF16),
}
ODD_SCHEMES = {
    "zeros-by-row": Scheme(INT4, has_zeros=True, scale=F16),
    "groups-of-8": Scheme(INT4, 8, has_zeros=True, scale=BF16),
    "groups-of-96": Scheme(INT8, 96),
    "groups-of-384": Scheme(FLOAT8, 384),
}
ROUNDING = {BF16: 2**-8, F16: 2**-11, F32: 2**-21}


def random_codes(scheme, *shape):
    """Any code but NaN, and a scale and a zero point of its own for each group."""
    rng, blank = np.random.default_rng(0), scheme.blank(shape)
    bits = rng.integers(2 ** jax.dtypes.itemsize_bits(scheme.code), size=shape, dtype=np.uint8)
    if scheme.code == FLOAT8:
        bits[bits & 0x7F == 0x7F] = 0
    scales = (rng.uniform(0.2, 1, blank.scales.shape) / 256).astype(scheme.scale)
    zeros = rng.integers(-64, 64, scales.shape, np.int8) if scheme.has_zeros else None
    return Quantized(bits.view(scheme.code), scales, zeros)


def normal(dtype, *shape):
    return np.random.default_rng(1).standard_normal(shape).astype(dtype)


def in_float64(weight):
    return (weight.values() if isinstance(weight, Quantized) else weight).astype(np.float64)


def assert_product(actual, x, weight):
    """Each output may be off by its own rounding, and by a few of its terms', which add up at random."""
    x, rounding = x.astype(np.float64), ROUNDING[x.dtype]
    exact, terms = x @ weight.T, np.sqrt(x**2 @ weight.T**2)
    np.testing.assert_array_less(abs(actual.astype(np.float64) - exact), rounding * (abs(exact) + 4 * terms))


def simulated(function, card, **options):
    simulator = Simulator(interpreter := GpuInterpreter(card))
    jitted = jax.jit(functools.partial(function, card=card, launch=simulator, **options))
    return lambda *arrays: np.asarray(jitted(*arrays)), simulator, interpreter


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, BF16) for name in SCHEMES | ODD_SCHEMES]
    + [(name, dtype) for name in ("int8", "awq", "nvfp4", "fp8-block") for dtype in (F16, F32)],
)
def test_a_quantized_weight_multiplies_and_embeds_as_its_values_do(name, dtype):
    depth = 768 if name in ODD_SCHEMES else 1120 if name in ("int4", "int8", "nvfp4") else 1152
    weight, x = random_codes((SCHEMES | ODD_SCHEMES)[name], 70, depth), normal(dtype, 24, depth)
    packed, exact = matmul.pack_weight(weight), in_float64(weight)
    x[3, 5], x[4, -1], x[21:] = np.nan, np.inf, np.nan
    multiply, simulator, _ = simulated(matmul.matmul, H100)
    product = multiply(x, packed, np.int32(21))

    assert simulator.executed == {"quantized_matmul": 1} and product.dtype == dtype
    good = np.r_[:3, 5:21]
    assert_product(product[good], x[good], exact)
    assert np.isnan(product[3]).all() and not product[21:].any()
    token_ids = np.array([69, 0, 0, 33])
    np.testing.assert_array_equal(jax.jit(matmul.embed)(packed, token_ids), exact[token_ids].astype(F32))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("code", [FLOAT4, FLOAT8, INT4, INT8])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_code_is_decoded_exactly_at_every_place_in_a_word(code, dtype):
    count = 2 ** jax.dtypes.itemsize_bits(code)
    codes = ((np.arange(count)[:, None] + 3 * np.arange(128)) % count).astype(np.uint8).view(code)
    codes[np.isnan(codes.astype(F32))] = 0
    weight = Quantized(codes, np.ones((count, 4), dtype))
    multiply, *_ = simulated(matmul.matmul, A100)
    product = multiply(np.eye(128, dtype=dtype), matmul.pack_weight(weight), np.int32(128))
    np.testing.assert_array_equal(product.T.astype(F32), weight.values())


def test_a_weight_is_read_once_and_tiles_of_padding_read_nothing():
    weight, x = random_codes(SCHEMES["int4"], 128, 768), normal(BF16, 64, 768)
    packed = matmul.pack_weight(weight)
    multiply, _, interpreter = simulated(matmul.matmul, H100, tiles=Tiles(16, 64, 2, 4, 4))
    assert_product(multiply(x, packed, np.int32(9))[:9], x[:9], in_float64(weight))
    assert interpreter.bytes_read[packed.words.shape] == weight.codes.size // 2 == packed.words.nbytes


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("card", "name", "dtype", "kernel"),
    [
        ("h100", None, BF16, "ragged_dot_sm90"),
        ("l4", None, BF16, "ragged_dot_sm80"),
        ("h100", "mxfp4", BF16, "grouped_matmul"),
        ("h100", "w4a16", BF16, "ragged_dot_quant_sm90"),
        ("h100", "w8a16", BF16, "ragged_dot_quant_sm90"),
        ("a100", None, F16, "ragged_dot_sm80"),
        ("h100", None, F32, "grouped_matmul"),
        ("h100", "w4a16", F16, "grouped_matmul"),
        ("a100", "w4a16", BF16, "grouped_matmul"),
        ("h100", "int8", BF16, "grouped_matmul"),
        ("l4", "int4", BF16, "grouped_matmul"),
    ],
)
def test_each_group_of_rows_is_multiplied_by_its_own_expert(card, name, dtype, kernel):
    shape = (4, 128, 256) if name in ("w4a16", "w8a16") else (4, 72, 160)
    stack = random_codes(SCHEMES[name], *shape) if name else normal(dtype, *shape)
    exact, packed = in_float64(stack), matmul.pack_stack(stack, CARDS[card], dtype)
    multiply, simulator, _ = simulated(matmul.grouped_matmul, CARDS[card])
    # An idle expert and padding; a group that overflows a tile; a device with no rows.
    for sizes in ((9, 0, 20, 1), (1, 70, 3, 6), (0, 0, 0, 0)):
        x = normal(dtype, 80, shape[2])
        x[sum(sizes) :] = x[10, 7] = np.nan
        product = multiply(x, packed, np.array(sizes, np.int32))
        assert (product.shape, product.dtype) == ((80, shape[1]), dtype)
        for row, expert in enumerate(np.repeat(range(4), sizes)):
            if row == 10:
                assert np.isnan(product[row]).all()
            else:
                assert_product(product[row], x[row], exact[expert])
    assert simulator.executed == {kernel: 3}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("int4", BF16), ("nvfp4", F16), ("fp8", BF16)])
def test_jax_own_interpreter_gives_the_products_too(name, dtype):
    """Not FP4 in bfloat16: its 0.5 passes through a subnormal, which XLA flushes to zero on a CPU."""
    stack, x = random_codes(SCHEMES[name], 3, 128, 1024), normal(dtype, 64, 1024)
    first, sizes = matmul.pack_weight(stack.map(lambda each: each[0])), np.int32([20, 0, 9])
    with jax_own_interpreter() as (launch, names):
        dense = matmul.matmul(x, first, 21, card=A100, launch=launch)
        grouped = matmul.grouped_matmul(
            x, matmul.pack_stack(stack, A100, dtype), sizes, card=A100, launch=launch
        )
    assert names == ["quantized_matmul", "grouped_matmul"]
    for product, rows, expert in (dense, slice(21), 0), (grouped, slice(20), 0), (grouped, slice(20, 29), 2):
        assert_product(np.asarray(product)[rows], x[rows], in_float64(stack)[expert])


def test_only_the_chosen_experts_are_read():
    packed = matmul.pack_stack(random_codes(SCHEMES["mxfp4"], 16, 128, 128), H100, BF16)
    multiply, _, interpreter = simulated(matmul.grouped_matmul, H100)
    multiply(normal(BF16, 32, 128), packed, np.bincount([2, 2, 9, 15]).astype(np.int32))
    assert interpreter.bytes_read[packed.words.shape] == 3 * packed.words[0].nbytes


def test_heads_are_multiplied_by_a_padded_stack():
    stack, x = normal(BF16, 3, 40, 24), normal(BF16, 5, 3, 24)
    product = np.asarray(jax.jit(matmul.matmul_by_head)(x, matmul.pack_stack(stack, A100, BF16), 5))
    for head in range(3):
        assert_product(product[:, head], x[:, head], in_float64(stack[head]))


# Lowering, at published shapes. They are [N, K] for a dense layer, and [experts, N, K] with the top-k.

LLAMA = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
QWEN = [((128, 1536, 2048), 8), ((128, 2048, 768), 8)]
GPT_OSS = [((128, 5760, 2880), 4), ((128, 2880, 2880), 4)]


@functools.cache
def abstract_weight(name, shape, card, dtype=BF16):
    """Pack only one expert."""
    one = (1, *shape[-2:])
    blank = SCHEMES[name].blank(one) if name else np.zeros(one, dtype)
    if len(shape) == 2:
        packed, count = matmul.pack_weight(blank.map(lambda each: each[0])), 1
    else:
        packed, count = matmul.pack_stack(blank, card, dtype), shape[0]
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct((count, *each.shape[1:]), each.dtype), packed)


def lowered(function, card, *arrays):
    return lower_for(card, function, *arrays).as_text()


def lowered_product(name, shape, num_rows, card):
    def launch(kernel, *arrays, **options):
        return kernel(*arrays, **options)

    function = matmul.matmul if len(shape) == 2 else matmul.grouped_matmul
    x, sizes = jax.ShapeDtypeStruct((num_rows, shape[-1]), BF16), jax.ShapeDtypeStruct(shape[:-2], jnp.int32)
    arrays = x, abstract_weight(name, shape, card), sizes
    return lowered(functools.partial(function, card=card, launch=launch), card, *arrays)


def largest_wide_result(text):
    """The most elements in any tensor of 16 bits or more that an operation makes."""
    results = re.findall(r"= stablehlo\..*tensor<([\dx]+)x(?:bf16|f16|f32|i16|i32)>\)?$", text, re.MULTILINE)
    return max(math.prod(map(int, each.split("x"))) for each in results)


def test_the_plain_matmul_is_seen_to_expand_its_weight():
    weight = SCHEMES["int4"].blank((256, 512))
    assert (
        largest_wide_result(lowered(reference.matmul, H100, normal(BF16, 16, 512), weight, 16)) == 256 * 512
    )


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("card", "name", "shapes"),
    [("h100", "int4", LLAMA[3:4])]
    + [("h100", name, LLAMA[1:2]) for name in SCHEMES]
    + [(card, name, LLAMA[:4]) for card, name in (("a100", "fp8-block"), ("l4", "awq"), ("h200", "nvfp4"))]
    + [("a100", "int8", LLAMA[4:])],
)
def test_llamas_layers_lower_with_no_expanded_weight(card, name, shapes):
    for shape in shapes:
        for num_rows in (16, 512):
            text = lowered_product(name, shape, num_rows, CARDS[card])
            assert text.count("__gpu$xla.gpu.triton") == 1 and "stablehlo.dot_general" not in text
            assert largest_wide_result(text) <= math.prod(shape) // 4
        held = jax.tree.leaves(abstract_weight(name, shape, CARDS[card]))
        assert sum(each.size * each.dtype.itemsize for each in held) == SCHEMES[name].num_bytes(shape)


def test_a_quantized_embedding_is_not_expanded():
    token_ids = jax.ShapeDtypeStruct((16,), jnp.int32)
    text = lowered(matmul.embed, H100, abstract_weight("int8", (4096, 4096), H100), token_ids)
    assert largest_wide_result(text) <= 16 * 4096


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("card", "name", "layers", "target"),
    [("h100", "mxfp4", GPT_OSS[1:], "triton")]
    + [(card, None, QWEN + GPT_OSS[1:], "mosaic_gpu") for card in ("h100", "a100", "l4")]
    + [("h200", name, QWEN, "mosaic_gpu") for name in ("w4a16", "w8a16")]
    + [(card, "mxfp4", GPT_OSS, "triton") for card in ("h200", "a100", "l4")]
    + [("h100", "fp8-block", QWEN, "triton"), ("a100", "w4a16", QWEN, "triton")],
)
def test_experts_lower_with_no_copy_of_their_weights(card, name, layers, target):
    for shape, top_k in layers:
        for num_tokens in (16, 1024):
            text = lowered_product(name, shape, num_tokens * top_k, CARDS[card])
            (call,) = re.findall(r"custom_call @\"?([\w$.]+)", text)
            assert target in call and "stablehlo.dot_general" not in text and "chlo.ragged_dot" not in text
            assert largest_wide_result(text) <= math.prod(shape) // 8


def test_offsets_into_a_large_stack_have_64_bits(monkeypatch):
    """DeepSeek-V3's experts have 7.5 billion weights in one array."""
    widths, compute = {}, lowering._compute_offsets_from_indices

    def record(block_info, indexer):
        offsets, mask = compute(block_info, indexer)
        widths[block_info.full_shape_dtype.size] = 64 if "i64" in str(offsets.type) else 32
        return offsets, mask

    monkeypatch.setattr(lowering, "_compute_offsets_from_indices", record)
    lowered_product("fp8-block", (320, 4096, 7168), 128, H100)
    assert {width for size, width in widths.items() if size >= 2**31} == {64}


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_a_decoding_step_has_a_program_for_every_multiprocessor(card):
    small = abstract_weight("int4", LLAMA[1], H100)
    tiles = choose_tiles(jax.ShapeDtypeStruct((16, small.depth), BF16), small, card)
    assert small.num_outputs // tiles.columns * tiles.splits >= 2 * card.multiprocessors


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("card", "name", "dtype", "num_rows"),
    [
        ("h100", "int4", BF16, 16),
        ("h100", "mxfp4", BF16, 16),
        ("h100", "fp8-block", BF16, 2048),
        ("h100", "nvfp4", F16, 64),
        ("a100", "mxfp8", BF16, 2048),
        ("l4", "nvfp4", BF16, 2048),
        ("l4", "int8", BF16, 64),
        ("l4", "awq", F32, 2048),
        ("l4", None, F32, 2048),
    ],
)
def test_the_compiled_kernel_fits_the_card_and_spills_nothing(card, name, dtype, num_rows, tmp_path):
    card, shape = CARDS[card], (4, 2880, 2880) if name is None else LLAMA[1]
    function = functools.partial(matmul.matmul if name else matmul.grouped_matmul, card=card)
    x, sizes = jax.ShapeDtypeStruct((num_rows, shape[-1]), dtype), jax.ShapeDtypeStruct(shape[:-2], jnp.int32)
    weight = abstract_weight(name, shape, card, dtype)

    compiled, launches = compile_for(card, function, x, weight, sizes, folder=tmp_path, options=NO_SPILLS)

    (kernel,) = (each for each in launches if "_matmul" in each.name)
    assert kernel.shared_memory_bytes <= card.shared_memory_bytes
    assert "cp.async" in kernel.ptx and ("mma" in kernel.ptx) == (dtype != F32)
    assert ".ftz" not in kernel.ptx  # The smallest floating-point codes are decoded through subnormals.
    assert compiled.memory_analysis().temp_size_in_bytes < math.prod(shape[-2:]) // 2


@pytest.mark.slow
@pytest.mark.parametrize("card", [H100, A100], ids=["h100", "a100"])
def test_experts_lower_with_less_than_a_tile_of_rows_and_of_depth(card):
    assert "mosaic_gpu" in lowered_product(None, (8, 40, 24), 16, card)
