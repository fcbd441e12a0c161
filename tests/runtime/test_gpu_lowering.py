"""Whole steps at published shapes for an H100: lowered, and compiled if JAX's CUDA plug-in is installed."""

import dataclasses
import math
import re

import jax
import pytest
from jax.extend.mlir import ir

from tercet_cli.flags.reader import read_values
from tercet_drafter.draft_head import programs as draft_programs
from tercet_drafter.draft_head.capacity import Capacity as DraftCapacity
from tercet_kernels import reference
from tercet_runtime.draft_head_checkpoint import read_eagle3_head
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import abstract_draft_head, abstract_model
from tercet_worker.planning import devices, planner
from tercet_worker.planning.lowering import abstract_mesh, trace_step
from tercet_worker.planning.slices import find_slice
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.shapes import DeviceShapes
from tercet_worker.sizing import largest_capacity
from tests.runtime.test_tpu_compile import LLAMA_8B_HEAD
from tests.support.gpu_compiler import needs_compiler
from tests.support.published_configs import CUT_SHORT, LLAMA_8B, LLAMA_70B, folder_of
from tests.support.toy_model import toy_settings

H100 = find_slice("h100-1")
QWEN3_30B = CUT_SHORT["Qwen3-30B-A3B"] | {"num_hidden_layers": 48}
ATTENTION = {"attention_prefill", "attention_decode", "attention_merge"}
TRITON, MOSAIC = "__gpu$xla.gpu.triton", "mosaic_gpu_v2"
NUM_BLOCKS = 20011  # A prime, by which a cache's arrays and views are known.
# These hand an array on, or give a view of it.
_PASSING = {"func.call", "func.return", "sdy.manual_computation", "sdy.return", "stablehlo.reshape"}


def step_shapes(config, platform, folder):
    model = abstract_model(folder_of(config, folder), platform, max_model_len=32768)
    capacity = largest_capacity(model, platform, toy_settings())
    return DeviceShapes(model, platform, dataclasses.replace(capacity, num_blocks=NUM_BLOCKS))


def lowered_step(shapes, tokens):
    mesh = abstract_mesh(shapes.platform, H100)
    with jax.sharding.use_abstract_mesh(mesh):
        return trace_step(shapes, mesh, tokens).lower(lowering_platforms=("cuda",))


def operations(parent):
    for region in parent.regions:
        for block in region:
            for child in block:
                yield child.operation
                yield from operations(child.operation)


def is_cache(value):
    return isinstance(value.type, ir.RankedTensorType) and any(
        size and size % NUM_BLOCKS == 0 for size in value.type.shape
    )


def misuses_of_the_cache(lowered):
    """Name each operation that takes a cache, other than a kernel that reads it or a write in place."""
    found = set()
    for operation in operations(lowered.compiler_ir().operation):
        caches = list(filter(is_cache, operation.operands))
        if not caches or operation.name in _PASSING:
            continue
        if operation.name == "stablehlo.scatter":
            # XLA would copy an array that is also read as it was before.
            is_fine = len(list(caches[0].uses)) == 1
        elif operation.name == "stablehlo.custom_call":
            is_kernel = operation.attributes["call_target_name"].value == TRITON
            is_fine = is_kernel and not any(map(is_cache, operation.results))
        else:
            is_fine = False
        found |= set() if is_fine else {operation.name}
    return found


def num_aliased_caches(lowered):
    (main_line,) = re.findall(r"func.func public @main.*", lowered.as_text())
    return len(re.findall(rf"tensor<{NUM_BLOCKS}x[^>]*> {{[^%]*tf.aliasing_output", main_line))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("config", "tokens"),
    [
        pytest.param(CUT_SHORT["Llama-3.1-8B"], 16, id="two layers"),
        pytest.param(LLAMA_8B, 8192, id="Llama-8B"),
        pytest.param(QWEN3_30B, 8192, id="Qwen3-30B-A3B"),
    ],
)
def test_the_step_holds_the_kernels_and_leaves_the_cache_in_place(config, tokens, tmp_path):
    lowered = lowered_step(step_shapes(config, simulate_platform("h100")[0], tmp_path), tokens)
    text, chunks = lowered.as_text(), {"attention_chunk"} if tokens > 16 else set()

    assert set(re.findall(r'name = "(attention_\w+)"', text)) == ATTENTION | chunks
    assert (MOSAIC in text) == (config is QWEN3_30B)
    assert "ragged_dot" not in re.findall(r"chlo\.(\w+)", text)
    assert "callback" not in text  # The simulator's.
    assert num_aliased_caches(lowered) == config["num_hidden_layers"]
    assert not misuses_of_the_cache(lowered)


def test_the_plain_references_gather_the_cache(tmp_path):
    platform, _ = simulate_platform("h100")
    platform.paged_attention = reference.paged_attention
    lowered = lowered_step(step_shapes(CUT_SHORT["Llama-3.1-8B"], platform, tmp_path), 16)
    assert "stablehlo.gather" in misuses_of_the_cache(lowered)


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3-30B-A3B", "DeepSeek-V3"])
def test_the_compiler_copies_no_cache_in_a_workers_own_step(name, tmp_path):
    platform, _ = devices.open_slice(H100, toy_settings())
    shapes = step_shapes(CUT_SHORT[name], platform, tmp_path)
    ((_, lowered),) = ForwardPass(shapes).lower(16)
    compiled = lowered.compile()

    sizes = [math.prod(layer.shape) * layer.dtype.itemsize for layer in shapes.cache(0)]
    assert compiled.memory_analysis().alias_size_in_bytes == sum(sizes)
    assert compiled.memory_analysis().temp_size_in_bytes < min(sizes) / 2
    assert " while(" not in compiled.as_text()  # What a scatter becomes if XLA cannot make it deterministic.


@pytest.mark.slow
@needs_compiler
def test_the_compiler_copies_no_cache_in_the_loop_of_a_draft_heads_step(tmp_path):
    platform, _ = devices.open_slice(H100, toy_settings())
    target = folder_of(CUT_SHORT["Llama-3.1-8B"], tmp_path)
    stored = read_eagle3_head(folder_of(LLAMA_8B_HEAD, tmp_path / "head"), target, with_weights=False)
    head = abstract_draft_head(stored, platform)
    capacity = DraftCapacity(
        state_size=head.target.state_size,
        max_model_len=head.max_model_len,
        max_num_seqs=16,
        token_buckets=(16,),
        block_size=platform.block_size,
        num_blocks=NUM_BLOCKS,
    )
    memory = draft_programs.lower_step(head, platform, capacity, 16)[1].compile().memory_analysis()
    cache_bytes = NUM_BLOCKS * platform.block_size * 8 * 2 * 128 * 2
    assert memory.temp_size_in_bytes < cache_bytes / 8 and memory.alias_size_in_bytes >= cache_bytes


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(devices, "has_compiler", lambda _: False)


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler")
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("Qwen3-8B", "--target=h100-4 -tp=2 -pp=2 --enable-lora --kv-cache-dtype=fp8"),
        ("DeepSeek-V3", "--target=h200-8 -dp=8 --enable-expert-parallel --quantization=fp8"),
        ("gpt-oss-20b", "--target=a100-2"),
        ("gemma-2-9b", "--target=l4-1 --quantization=int4"),
    ],
)
def test_plan_lowers_for_every_card_and_layout(name, flags, plan):
    assert set(plan(CUT_SHORT[name], *flags.split(), "--json")["kernels"]) >= ATTENTION


@pytest.mark.usefixtures("no_compiler")
def test_plan_keeps_all_within_the_share_of_the_card(plan, monkeypatch):
    monkeypatch.setattr(planner, "lower_kernels", lambda *_: None)
    made = plan(LLAMA_8B, "--target=l4-1", "--max-model-len=4096", "--gpu-memory-utilization=0.95", "--json")
    assert (made["fits"], made["block_size_tokens"]) == (True, 64)
    assert made["memory_bytes"] == pytest.approx(24e9, rel=0.03)
    assert made["kv_cache_bytes"] == made["kv_cache_tokens"] * 32 * 8 * 128 * 2 * 2
    held = sum(made[f"{part}_bytes"] for part in ("weight", "kv_cache", "sampler", "staging"))
    assert 0.88 < held / made["memory_bytes"] <= 0.95 - 0.05  # The rest is for a step.
    assert read_values("serve", "", " ".join(made["flags"]).split(), {})["gpu_memory_utilization"] == 0.95


@pytest.mark.slow
@pytest.mark.usefixtures("no_compiler")
def test_llama_70b_does_not_fit_one_h100_and_is_told_what_would(plan):
    report = plan(LLAMA_70B, "--target=h100-1", "--max-num-seqs=8", "--max-model-len=4096")
    assert "does not fit an h100-1" in report
    assert "h100-4, h200-2, a100-4, l4-8" in report


@pytest.mark.slow
@needs_compiler
def test_plan_compiles_experts_for_a_card_before_hopper(plan):
    made = plan(CUT_SHORT["Qwen3-30B-A3B"], "--target=a100-1", "--max-num-batched-tokens=16", "--json")
    assert made["compiled"]
    assert "ragged_dot_sm80" in made["kernels"]


@pytest.mark.slow
@needs_compiler
def test_plan_compiles_with_the_plugin(plan):
    made = plan(CUT_SHORT["Llama-3.1-8B"], "--target=h100-2", "--max-model-len=4096", "--json")
    assert (made["fits"], made["compiled"]) == (True, True)
    assert made["weight_bytes"] == pytest.approx(2 * (2 * 218.1e6 + 2 * 128256 * 4096) / 2, rel=0.01)
    assert 8192 * 14336 * 2 < made["scratch_bytes"] < 4 * 2**30  # At least a shard's gate and up projections.
