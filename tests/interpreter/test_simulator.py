"""The simulator itself, on small kernels: it catches their faults, and computes what XLA computes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tercet_kernels.simulation.simulator import Simulator
from tercet_kernels.simulation.tpu_interpreter import TpuInterpreter

X = np.random.default_rng(0).normal(size=(16, 128)).astype(jnp.bfloat16)


def simulate(function, *arrays):
    return jax.device_get(Simulator(TpuInterpreter("TPU v6 lite"))(function, *arrays))


def kernel_of(body):
    """`body` takes a number that is known only at run time, X and the output in HBM, and two slots for X."""
    in_hbm = pl.BlockSpec(memory_space=pltpu.HBM)
    return pl.pallas_call(
        lambda number, *refs: body(number[0], *refs),
        out_shape=jax.ShapeDtypeStruct(X.shape, X.dtype),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), in_hbm],
        out_specs=in_hbm,
        scratch_shapes=[pltpu.VMEM((2, *X.shape), X.dtype), pltpu.SemaphoreType.DMA],
        name="small",
    )


def run(body, number):
    return simulate(kernel_of(body), np.int32([number]), X)


def copy_from(row, x, out, slots, _):
    pltpu.sync_copy(x.at[pl.ds(row, 8)], out.at[:8])


def copy_to(row, x, out, slots, _):
    pltpu.sync_copy(x.at[:8], out.at[pl.ds(row, 8)])


def store_in_first_slot(row, x, out, slots, _):
    slots.reshape(32, 128).at[:16][pl.ds(row, 8)] = jnp.zeros((8, 128), X.dtype)


def load_words(row, x, out, slots, _):
    slots.bitcast(jnp.uint32)[1, :4] = slots.bitcast(jnp.uint32)[0, pl.ds(row, 4)]


def wait_for(rows, x, out, slots, semaphore):
    pltpu.make_async_copy(x.at[:8], out.at[:8], semaphore).start()
    pltpu.make_async_copy(x.at[pl.ds(0, rows)], out.at[pl.ds(0, rows)], semaphore).wait()


def leave_a_copy(rows, x, out, slots, semaphore):
    pltpu.make_async_copy(x.at[pl.ds(0, rows)], out.at[pl.ds(0, rows)], semaphore).start()


def promise_alignment(row, x, out, slots, _):
    copy_from(pl.multiple_of(row, 8), x, out, slots, _)


@pytest.mark.parametrize(
    ("body", "good", "bad", "fault"),
    [
        (copy_from, 8, 9, "a read out of bounds .* 9:17 on an axis of 16"),
        (copy_from, 0, -1, "a read out of bounds"),
        (copy_to, 8, 9, "a write out of bounds"),
        (store_in_first_slot, 8, 9, r"a write out of bounds at test_simulator.py:\d+"),
        (load_words, 4, 5, "a read out of bounds"),
        (wait_for, 8, 9, "an endless wait .* for 2304 bytes, of which 2048 come"),
        (wait_for, 8, 7, "a semaphore is not zero"),
        (leave_a_copy, 0, 8, r"nothing waits for the copy at test_simulator.py:\d+"),
        (promise_alignment, 8, 4, "4 is promised to be a multiple of 8"),
    ],
)
def test_a_fault_is_raised_with_its_kernel_and_the_next_kernel_runs(body, good, bad, fault):
    with pytest.raises(Exception, match=f"In the kernel small, {fault}"):
        run(body, bad)
    run(body, good)


def test_memory_is_nan_until_it_is_written_and_a_copy_lands_only_when_it_is_awaited():
    def body(_, x, out, slots, semaphore):
        copy = pltpu.make_async_copy(x, slots.at[0], semaphore)
        copy.start()
        slots[1, :4] = slots[0, :4]
        copy.wait()
        slots[1, 4:8] = slots[0, 4:8]
        pltpu.sync_copy(slots.at[1, :12], out.at[:12])

    expected = np.full(X.shape, np.nan, np.float32)
    expected[4:8] = X[4:8]
    np.testing.assert_array_equal(np.float32(run(body, 0)), expected)


def test_a_view_of_words_holds_what_pallas_own_bitcast_gives():
    def body(_, x, out, slots, semaphore):
        pltpu.sync_copy(x, slots.at[0])
        words = slots.bitcast(jnp.uint32).reshape(16, 128)
        words[pl.ds(8, 4, 2)] = words[:4] >> 16
        words[pl.ds(9, 4, 2)] = words[pl.ds(5, 4, 0)]
        pltpu.sync_copy(slots.at[1], out)

    @jax.jit
    def by_xla(x):
        words = pltpu.bitcast(x, jnp.uint32)
        rows = jnp.stack([words[:4] >> 16, jnp.tile(words[5], (4, 1))], axis=1)
        return pltpu.bitcast(rows.reshape(8, 128), x.dtype)

    assert run(body, 0).tobytes() == np.asarray(by_xla(X)).tobytes()


def on_integers(n, m):
    shifts = n << (m & 7), n >> (m & 7), lax.shift_right_logical(n, m & 7), lax.clamp(-3, n, 3)
    order = (
        n < m,
        n <= m,
        n > m,
        n >= m,
        n == m,
        n != m,
        (n > 90).any(1),
        jnp.maximum(n, m),
        jnp.minimum(n, m),
    )
    chosen = lax.select_n(n % 3, n, m, -n), jnp.where(n > 0, n, m), n.astype(jnp.uint32).astype(jnp.uint8)
    return n // m, lax.div(n, m), lax.rem(n, m), n * m - n, abs(n), ~n ^ (n | m), shifts, order, chosen


def on_shapes(n, m):
    cut = n[1:7:2, 3], lax.dynamic_slice(n, (m[0, 0], m[0, 1]), (3, 5)), jnp.split(n, [2, 3]), jnp.unstack(n)
    joined = jnp.stack([n, m], 1), jnp.concatenate([n, m], 1), jnp.tile(n, 2), jnp.pad(n, ((1, 2), (0, 3)))
    spread = lax.broadcast_in_dim(n, (8, 3, 16), (0, 2)), lax.broadcasted_iota(jnp.int32, (2, 3, 4), 1)
    packed = pltpu.bitcast(n, jnp.int8), pltpu.bitcast(n.astype(jnp.int16), jnp.uint32)
    return cut, joined, spread, packed, pltpu.roll(n, m[0, 0], 1), n.reshape(2, 4, 16).transpose(2, 0, 1)


def on_floats(n, m):
    x, y = (each.astype(jnp.bfloat16).reshape(2, 4, 16) / 32 for each in (n, m))
    products = jnp.einsum("bik,bjk->bij", x, y, preferred_element_type=jnp.float32), x[0].T @ y[1]
    wide = x.astype(jnp.float32)
    curves = jnp.exp(wide), jnp.tanh(wide), jnp.log(abs(wide)), pltpu.reciprocal(wide)
    gates = jax.nn.sigmoid(wide), jnp.log1p(abs(wide)), jnp.sqrt(abs(wide)), lax.rsqrt(abs(wide))
    return products, curves, gates, x.sum(-1), x.max(1), x.astype(jnp.float8_e4m3fn)


def on_indices(n, m):
    some = m[0] // 8  # Some are out of bounds, and some repeat.
    found = n[some], n[:, some.reshape(4, 4)], n.at[some, m[1]].get(mode="fill", fill_value=7)
    batched = jnp.take_along_axis(n, m // 8, 1), jax.vmap(lambda row, at: row.at[at].add(1))(n, m // 8)
    changed = n.at[:, some].add(m), n.at[some].add(1, mode="clip"), n.at[jnp.arange(5, 13)].set(m)
    placed = lax.dynamic_update_slice(n, m[:3, :5], (m[0, 0], some[1]))
    running = jnp.cumsum(n, 1), lax.cummax(n, 0, reverse=True), jnp.maximum.accumulate(n[0])
    return found, batched, changed, placed, running, lax.pad(n[::-1] ** 2, 7, [(1, 0, 2), (0, 3, 1)])


def in_loops(n, m):
    counted = lax.fori_loop(0, 5, lambda index, total: total * 2 + index + m, n)
    halved = lax.while_loop(lambda x: x.max() > m.max(), lambda x: x // 2, n * 99)
    scanned = lax.scan(lambda total, row: (total * 2 + row, total), m[0], n, reverse=True)
    return (
        counted,
        halved,
        scanned,
        [lax.switch(n[0, i] % 3, [jnp.negative, jnp.abs, jnp.sign], m) for i in range(6)],
    )


@pytest.mark.parametrize("function", [on_integers, on_shapes, on_floats, on_indices, in_loops])
def test_numpy_computes_what_xla_does(function):
    rng = np.random.default_rng(0)
    n, m = (rng.integers(1, 100, (2, 8, 16)) * rng.choice([-1, 1], (2, 8, 16))).astype(np.int32)
    results = map(jax.tree.leaves, (simulate(function, n, m), jax.jit(function)(n, m)))
    for ours, theirs in zip(*results, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(np.float64(ours), np.float64(theirs), 1e-6 if function is on_floats else 0)


def test_a_primitive_that_it_lacks_is_named():
    with pytest.raises(NotImplementedError, match="lacks the primitive 'erf'"):
        simulate(lax.erf, X)
