"""The native library on its host: instruction sets, threads, memory, and how it is built."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tercet_kernels
from tercet_kernels import cpu
from tercet_kernels.cores import usable_cores
from tercet_kernels.cpu import library

ROOT = Path(__file__).parents[2]

# Small products make subnormal sums, which show any thread that has another floating-point mode.
DIGEST = """
import hashlib, os, jax.numpy as jnp, numpy as np
from tercet_kernels import cpu
from tercet_kernels.cpu import encoder_ops, recurrent
from tercet_kernels.layout import StateBlocks, TokenLayout
from tercet_kernels.quantized import INT4, INT8
from tercet_kernels.quantizing import Scheme
from tercet_kernels.recurrent import Columns, Conv, Decay
from tests.support import attention_cases as cases

x = np.random.default_rng(0).standard_normal((700, 512), np.float32)
packed = cpu.pack_weight(x * 1e-20)
results = [cpu.matmul(x, packed, 700), cpu.matmul(x * 1e-19, packed, 700), cpu.rms_norm(x, x[0], 0.1, 700)]
for scheme in (Scheme(INT8), Scheme(INT4, 32, has_zeros=True)):
    results.append(cpu.matmul(x, cpu.pack_weight(scheme.quantize(x), integer_products=[scheme.code]), 700))
for weight in (x.astype(jnp.bfloat16), Scheme(INT8).quantize(x))[: 2 * (os.environ["PAIRED"] == "1")]:
    results.append(cpu.matmul(x, cpu.pack_weight(weight, paired=True), 700))
narrow, is_paired = x.astype(jnp.bfloat16), os.environ["PAIRED"] == "1"
few_rows_weights = [cpu.pack_weight(narrow[:640], compact=True, paired=pairs) for pairs in (False, is_paired)]
for codes in ([], [INT8]):
    few_rows_weights.append(cpu.pack_weight(Scheme(INT8).quantize(x[:640]), integer_products=codes))
for weight in few_rows_weights:
    results += [cpu.matmul(x[:30], weight, rows, gated=True)[:rows] for rows in (1, 2, 4, 8, 11, 30)]
sequences = cases.random_sequences([600], 9, 3, 64)
steps = [[(0, 0, 500)], [(0, 500, 570)], [(0, 570, 599)], [(0, 599, 600)]]
results += cases.run_steps(cpu, sequences, steps, 512, np.float16)[0]
heads, starts = x.reshape(700, 8, 64)[:, :1], np.int32([0, 9, 700])
results.append(encoder_ops.encoder_attention(heads, -heads, heads, starts, scale=0.1, window=300))
starts, reads, writes = np.int32([0, 1, 50]), np.int32([1, -1]), np.int32([1, *[-1] * 48, 0])
layout = TokenLayout(None, starts, *[None] * 5, state_blocks=StateBlocks(reads, writes, 1))
inputs, conv = Columns.split(x.reshape(-1, 1024)[:50], 600, 2, 2), Conv(x.reshape(-1)[:2400].reshape(4, 600))
states = np.ones((2, 3, 600), np.float32), np.ones((2, 2, 100, 200), np.float32)
out, states = recurrent.gated_delta_rule(*inputs, conv, Decay(x[0, :2], x[1, :2]), states, layout)
results += [out, *states]
print(cpu.num_threads(), hashlib.sha256(b"".join(np.asarray(r).tobytes() for r in results)).hexdigest())
"""


def python(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, cwd=cwd, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*library.supported_instruction_sets()} - {cpu.instruction_set()}))
def test_the_kernel_tests_pass_on_each_other_instruction_set(name):
    # VNNI, Arm's dot product and i8mm change only the integer products. AMX replaces other kernels too.
    is_tested_already = "-" in name or (name == cpu.instruction_set().partition("-")[0] and not cpu.has_amx())
    parts = [
        "quantized",
        *([] if is_tested_already else ["rows", "encoders", "attention", "lora", "recurrent", "sparse"]),
    ]
    files = [Path(__file__).with_name(f"test_cpu_{part}.py") for part in parts]
    options = ["-q", "--noconftest", "-p", "no:cacheprovider", "-o", "addopts=", "-k", "not refused"]
    result = python("-m", "pytest", *options, *files, TERCET_CPU_ISA=name, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_a_dot_product_instruction_changes_no_bit():
    base, _, extension = cpu.instruction_set().partition("-")
    if not extension:
        pytest.skip("the processor has no dot product of bytes")
    with_it, without = (python("-c", DIGEST, PAIRED="0", TERCET_CPU_ISA=each) for each in ("", base))
    assert with_it.stdout == without.stdout != ""


def test_bits_do_not_depend_on_the_number_of_threads():
    one, five = (python("-c", DIGEST, PAIRED="1", TERCET_CPU_THREADS=count).stdout.split() for count in "15")
    assert (one[0], five[0]) == ("1", "5")
    assert one[1] == five[1]


def test_bits_do_not_depend_on_how_far_ahead_weights_are_read():
    near, far = (python("-c", DIGEST, PAIRED="1", TERCET_CPU_PREFETCH=each) for each in ("near", "far"))
    assert near.stdout == far.stdout != ""


def test_callers_on_several_threads_get_their_own_results():
    inputs = np.random.default_rng(0).standard_normal((4, 40, 256), np.float32)
    packed = jax.device_put(cpu.pack_weight(inputs.reshape(-1, 256)))
    multiply = jax.jit(lambda x, packed: cpu.matmul(x, packed, 40))

    def distinct_results(x, repeats=300):
        return {np.asarray(multiply(x, packed)).tobytes() for _ in range(repeats)}

    expected = [distinct_results(x, repeats=1) for x in inputs]
    with ThreadPoolExecutor(len(inputs)) as pool:
        assert list(pool.map(distinct_results, inputs)) == expected


def test_jax_adopts_a_packed_weight_without_a_copy():
    for shape in [(3, 5), (64, 33)]:
        panels = cpu.pack_weight(np.ones(shape, jnp.bfloat16)).panels
        assert jax.device_put(panels).unsafe_buffer_pointer() == panels.ctypes.data


def test_the_environment_chooses_the_instruction_set():
    program = "from tercet_kernels import cpu; print(cpu.instruction_set())"
    assert python("-c", program, TERCET_CPU_ISA="portable").stdout == "portable\n"


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("name", "value"), [("TERCET_CPU_ISA", "sse9"), ("TERCET_CPU_THREADS", "0"), ("TERCET_CPU_PREFETCH", "1")]
)
def test_a_bad_setting_is_refused_by_name(name, value):
    result = python("-c", "from tercet_kernels import cpu; cpu.num_threads()", **{name: value})
    assert f"KernelsUnavailableError: {name} is '{value}'" in result.stderr


def test_a_missing_library_says_what_to_install(tmp_path):
    package = Path(tercet_kernels.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("*.so"))
    result = python("-c", "from tercet_kernels import cpu; cpu.num_threads()", cwd=tmp_path)
    assert "KernelsUnavailableError" in result.stderr
    assert "C++ compiler" in result.stderr


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("2:cpu,cpuacct:/host/path", {"cpu/cpu.cfs_quota_us": "5000", "cpu/cpu.cfs_period_us": "5000"}, 1),
        ("2:cpu:/\n1:cpuset:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, membership, files, limit):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    cores = len(os.sched_getaffinity(0))
    assert usable_cores(tmp_path) == min(cores, limit or cores)
