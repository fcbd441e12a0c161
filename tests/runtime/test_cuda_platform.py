"""The platform of NVIDIA's GPUs: its defaults, its memory, and what it tells the compiler and the log."""

import jax
import jax.numpy as jnp
import pytest

from tercet_common.errors import StartupError
from tercet_platform import Memory
from tercet_platform.meshes import Meshes
from tercet_runtime.compilation_cache.cache_key import open_cache
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.platforms import create_platform, missing_kernels
from tercet_runtime.platforms.cuda import CudaPlatform
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import abstract_model
from tercet_worker import step_memory
from tercet_worker.planning.lowering import abstract_mesh, trace_step
from tercet_worker.planning.slices import find_slice
from tercet_worker.shapes import DeviceShapes
from tercet_worker.sizing import choose_capacity, largest_capacity
from tests.support.checkpoints import tiny_config
from tests.support.families import RECURRENT
from tests.support.toy_model import ToyPlatform, toy_model, toy_settings

GIB = 1 << 30


class Device:
    """What JAX reports of a card."""

    platform, process_index, id = "gpu", 0, 0
    core_count, shared_memory_per_block_optin = 82, 99 * 1024

    def __init__(self, kind="NVIDIA GeForce RTX 3090", capability="8.6", total_bytes=24 * GIB):
        self.device_kind, self.compute_capability = kind, capability
        self.device_memory_bytes_limit = total_bytes


def on_card(monkeypatch, **facts):
    """The mesh is of a CPU, since JAX makes one only of real devices."""
    monkeypatch.setattr("tercet_platform.interface.Meshes", lambda _: Meshes(jax.devices()[:1]))
    return create_platform(CudaPlatform, Device(**facts))


@pytest.mark.parametrize(
    ("card", "tokens", "seqs", "doubling", "instruction_set"),
    [("h100", 8192, 512, 295, "sm_90"), ("a100", 2048, 256, 153, "sm_80"), ("l4", 2048, 128, 403, "sm_89")],
)
def test_the_defaults_follow_the_card(card, tokens, seqs, doubling, instruction_set):
    platform, _ = simulate_platform(card)
    assert (platform.default_max_num_batched_tokens, platform.default_max_num_seqs) == (tokens, seqs)
    assert (platform.doubling_tokens, platform.instruction_set) == (doubling, instruction_set)
    assert platform.token_buckets(2000) == (16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2000)


def test_each_card_has_its_own_compiled_programs(tmp_path):
    cards = "h100", "h200", "h100"
    assert len({open_cache(str(tmp_path), simulate_platform(card)[0]).key for card in cards}) == 2


def test_a_card_that_is_too_old_is_refused(monkeypatch):
    with pytest.raises(StartupError, match=r"Tesla T4 has compute capability 7\.5"):
        on_card(monkeypatch, kind="Tesla T4", capability="7.5")


def test_the_share_of_the_card_is_applied_once(monkeypatch):
    platform = on_card(monkeypatch)
    platform.memory = lambda _: Memory(total_bytes=12 * GIB, free_bytes=5 * GIB)
    by_share = {share: platform.kv_memory_bytes(share) / GIB for share in (None, 1, 0.5, 0.375, 0.25)}
    assert by_share == {None: 5, 1: 5, 0.5: 5, 0.375: 2, 0.25: 0}


def test_programs_are_deterministic_unless_the_operator_says_otherwise(monkeypatch):
    assert on_card(monkeypatch).compiler_options["xla_gpu_deterministic_ops"] is True
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=/x --xla_gpu_deterministic_ops=false")
    options = on_card(monkeypatch).compiler_options
    assert "xla_gpu_deterministic_ops" not in options
    jax.jit(jnp.negative, compiler_options=options).lower(1.0).compile()  # XLA refuses an unknown name.


def test_a_steps_temporaries_are_reserved_or_refused():
    def forward(weights, cache, token_ids, layout):
        hidden, cache = toy_model().forward(weights, cache, token_ids, layout)
        large = jnp.full((1 << 20, 8), token_ids[0]).at[token_ids].add(1)  # 32 MiB.
        return hidden + large[token_ids, :1], cache

    def num_blocks(model, memory_bytes, drafter_bytes=0):
        platform = ToyPlatform(memory_bytes)
        platform.reserves_step_memory = True
        settings = toy_settings(gpu_memory_utilization=1.0)
        return choose_capacity(model, platform, settings, drafter_bytes).num_blocks

    assert num_blocks(toy_model(), 270 << 20) == num_blocks(toy_model(forward), 400 << 20)
    for model, memory_bytes, drafter_bytes in (toy_model(forward), 270 << 20, 0), (toy_model(), 400 << 20, 1):
        with pytest.raises(StartupError, match=r"A step of 24 tokens needs .* --max-num-batched-tokens"):
            num_blocks(model, memory_bytes, drafter_bytes)


@pytest.mark.slow
def test_what_has_no_kernel_is_named_at_a_cold_start_and_at_a_warm_one(tmp_path, caplog, monkeypatch):
    tiny_config("mamba2", **RECURRENT["mamba2"]).save_pretrained(tmp_path)
    platform, cache, sizes = simulate_platform("h100")[0], CacheEntry(tmp_path / "cache"), set()
    model = abstract_model(tmp_path, platform)
    capacity = largest_capacity(model, platform, toy_settings(max_num_seqs=2, max_num_batched_tokens=16))
    for _ in range(2):
        monkeypatch.setattr(missing_kernels, "logged", [])
        caplog.clear()
        sizes.add(step_memory.measure_step(model, platform, capacity, cache))
        assert caplog.text.count("Mamba 2's scan has no GPU kernel, and runs in plain JAX") == 1
        monkeypatch.setattr(step_memory, "ForwardPass", None)  # The second start traces nothing.
    assert len(sizes) == 1


@pytest.mark.parametrize("precision", ["highest", None])
def test_a_models_own_products_in_float32_are_not_tf32(precision, tmp_path):
    platform, _ = simulate_platform("h100", dtype="float32")
    assert platform.matmul_precision == "highest"
    platform.matmul_precision = precision
    platform.matmul = lambda x, packed, _: x @ packed.T  # As torchax traces a product that no layer replaces.
    tiny_config("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    model = abstract_model(tmp_path, platform)
    shapes = DeviceShapes(model, platform, largest_capacity(model, platform, toy_settings()))
    mesh = abstract_mesh(platform, find_slice("h100-1"))
    with jax.sharding.use_abstract_mesh(mesh):
        text = trace_step(shapes, mesh, 16).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {precision == "highest"}
