"""The kernels for Arm, cross-compiled and run under QEMU. `make test-emulated` runs these."""

import functools
import subprocess
from pathlib import Path

import pytest

from libs.kernels.build_hook import build_library
from tercet_kernels.cpu import library

pytestmark = pytest.mark.slow

COMPILER = "aarch64-linux-gnu-g++"
NATIVE = Path(library.__file__).with_name("native")
FLAGS = ["-std=c++20", "-O2", "-ffp-contract=off", "-pthread", f"-I{NATIVE}"]


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    """Builds the whole library as an install does, but with its C++ names visible to the programs here."""
    folder = tmp_path_factory.mktemp("arm")
    build_library([COMPILER], folder / "libtercet_cpu.so", machine="aarch64", flags=["-fvisibility=default"])
    system = Path(run(COMPILER, "-print-file-name=libc.so.6").strip()).resolve().parents[1]

    @functools.cache
    def build(name, *options):
        program = folder / "".join([name, *options])
        source = Path(__file__).with_name(f"{name}.cc")
        run(COMPILER, *FLAGS, *options, source, folder / "libtercet_cpu.so", "-o", program)
        return program

    @functools.cache
    def lines(core, name, *options):
        return run("qemu-aarch64", "-L", system, "-cpu", core, build(name, *options)).splitlines()

    return lines


@pytest.mark.parametrize(
    ("core", "choices"),
    [
        ("cortex-a53", ["neon: neon"]),
        ("neoverse-n1", ["neon-dotprod: sdot", "neon: neon"]),
        ("max", ["neon-i8mm: smmla, pairs", "neon-dotprod: sdot, pairs", "neon: neon, pairs"]),
    ],
)
def test_a_core_is_offered_what_it_runs_and_never_pairs_by_default(emulate, core, choices):
    assert emulate(core, "choices") == [*choices, "portable: portable"]


# QEMU refuses an instruction that a core lacks, so this also shows that no build needs a newer core.
@pytest.mark.parametrize(
    ("core", "table"), [("cortex-a53", "neon"), ("neoverse-n1", "neon_dot"), ("max", "neon_i8mm")]
)
def test_integer_products_are_right_and_have_the_same_bits_in_any_batch_and_build(emulate, core, table):
    def check(core, table):
        return emulate(core, "integer_products", f"-DTERCET_TABLE=integers_{table}", "-DPANEL_WIDTH=8")

    verdict, digest = check(core, table)
    assert verdict == "0 wrong, 0 unsteady"
    assert digest == check("cortex-a53", "neon")[1]


@pytest.mark.parametrize(("core", "products"), [("cortex-a53", "in float32"), ("max", "in pairs")])
def test_bfloat16_is_right_and_has_the_same_bits_in_any_batch(emulate, core, products):
    verdicts = [f"{kernel}: 0 wrong, 0 unsteady" for kernel in ("matmul", "attention")]
    assert emulate(core, "bfloat16_products") == [products, *verdicts]


def test_recurrent_layers_are_right_and_have_the_same_bits_in_any_chunks(emulate):
    assert emulate("cortex-a53", "recurrent_layers") == ["0 wrong, 0 unsteady"]
