"""The GPU's interpreter itself, and what every GPU kernel shares, on small kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from tercet_kernels.gpu.cards import CARDS
from tercet_kernels.gpu.float8 import widen
from tercet_kernels.gpu.triton_call import triton_call
from tercet_kernels.simulation.gpu_interpreter import GpuInterpreter
from tercet_kernels.simulation.simulator import Simulator
from tests.support.gpu_lowering import lower_for

X = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)


def small(body, out_shape=X, **options):
    out_shape = jax.ShapeDtypeStruct(out_shape.shape, out_shape.dtype)
    return triton_call(body, name="small", num_warps=4, num_stages=1, out_shape=out_shape, **options)


def simulate(function, *arrays, interpreter=None):
    return np.asarray(Simulator(interpreter or GpuInterpreter(CARDS["h100"]))(function, *arrays))


def read_rows(number, x, out):
    out[:8] = x[pl.ds(number[0], 8)]


def read_columns(number, x, out):
    out[:8, :8] = x[:8, pl.ds(number[0], 8)]


def gather_under_mask(number, x, out):
    rows = jnp.arange(32)
    out[0] = plgpu.load(x.at[rows, 0], mask=rows < number[0], other=0.0)


def write_rows(number, x, out):
    out[pl.ds(number[0], 8)] = x[:8]


def write_operand(number, x, out):
    plgpu.store(x.at[0], x[1], mask=jnp.arange(32) < number[0])


def write_from_each_program(number, x, out):
    out[pl.ds(pl.program_id(0) * number[0], 8)] = x[:8]


def write_from_each_thread(number, x, out):
    out[0, jnp.arange(32) * number[0]] = x[0]


def read_what_a_later_program_writes(number, x, out):
    out[pl.program_id(0)] = out[number[0]]


@pytest.mark.parametrize(
    ("body", "programs", "good", "bad", "fault"),
    [
        (read_rows, 1, 8, 9, r"a read out of bounds on axis 0 .*test_gpu_interpreter.py:\d+"),
        (read_rows, 1, 0, -1, "a read out of bounds on axis 0"),
        (read_columns, 1, 24, 25, "a read out of bounds on axis 1"),
        (gather_under_mask, 1, 16, 17, "a read out of bounds"),
        (write_rows, 1, 8, 9, "a write out of bounds"),
        (write_operand, 1, None, 1, "a write to an operand"),
        (write_from_each_program, 2, 8, 7, "two writes to one element"),
        (write_from_each_thread, 1, 1, 0, "two writes to one element"),
        (read_what_a_later_program_writes, 2, None, 1, "a read of a result"),
    ],
)
def test_faults_are_caught(body, programs, good, bad, fault):
    kernel = small(body, grid=(programs,))
    if good is not None:
        simulate(kernel, np.int32([good]), X)
    with pytest.raises(Exception, match=f"In the kernel small, {fault}"):
        simulate(kernel, np.int32([bad]), X)


def test_jax_own_interpreter_hides_a_read_out_of_bounds():
    np.testing.assert_array_equal(small(read_rows, interpret=True)(np.int32([9]), X)[:8], X[8:])


def test_only_unmasked_bytes_count_and_what_is_unwritten_is_nan():
    interpreter = GpuInterpreter(CARDS["h100"])
    out = simulate(small(gather_under_mask), np.int32([5]), X, interpreter=interpreter)
    assert interpreter.bytes_read[X.shape] == 5 * 4
    np.testing.assert_array_equal(out[0], np.pad(X[:5, 0], (0, 27)))
    assert np.isnan(out[1:]).all()


def test_blocks_may_overhang_and_float32_products_round_unless_asked_not_to():
    def multiply(x, y, out, precision):
        out[...] = plgpu.dot(x[...], y[...], trans_b=True, precision=precision)

    x = np.stack([X[:13], -X[:13]])
    exact = x.astype(np.float64) @ X.T
    specs = {
        "grid": (2, 2),
        "in_specs": [pl.BlockSpec((None, 8, 32), lambda i, j: (i, j, 0)), pl.BlockSpec()],
        "out_specs": pl.BlockSpec((None, 8, 16), lambda i, j: (i, j, 0)),
    }
    for precision, least, most in ("highest", 0, 1e-5), (None, 1e-3, 1e-1):
        kernel = small(functools.partial(multiply, precision=precision), exact.astype(np.float32), **specs)
        assert least <= np.abs(simulate(kernel, x, X) - exact).max() < most


@pytest.mark.parametrize("card", ["a100", "h100"])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_fp8_value_is_widened_exactly(card, dtype):
    def convert(x, out):
        out[...] = widen(x[...], out.dtype, CARDS[card])

    codes = np.arange(256, dtype=np.uint8).view(dtype)
    kernel = small(convert, codes.astype(jnp.bfloat16))
    np.testing.assert_array_equal(simulate(kernel, codes).astype(np.float32), codes.astype(np.float32))
    lower_for(CARDS[card], kernel, codes)


@pytest.mark.parametrize(("rows", "bits"), [(2**26, 32), (2**26 + 1, 64)])
def test_offsets_have_64_bits_past_2_to_the_31_elements(rows, bits, capsys):
    x = jax.ShapeDtypeStruct((rows, 32), jnp.float8_e4m3fn)
    lower_for(CARDS["h100"], small(read_rows, X.astype(x.dtype), debug=True), np.int32([0]), x)
    first_pointer = next(
        line for line in capsys.readouterr().out.splitlines() if "tt.addptr" in line and "f8E4M3FN" in line
    )
    assert f"tensor<8x32xi{bits}>" in first_pointer
