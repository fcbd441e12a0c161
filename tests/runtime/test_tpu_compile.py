"""The worker's and the drafter's programs, through the real TPU compiler. No TPU is needed or runs them."""

import importlib.util
import re

import pytest
from jax.experimental import topologies

from tercet_common.parallelism import Parallelism
from tercet_drafter.draft_head import programs as draft_programs
from tercet_drafter.draft_head.capacity import Capacity as DraftCapacity
from tercet_platform.meshes import device_bytes
from tercet_runtime.draft_head_checkpoint import read_eagle3_head
from tercet_runtime.execution.programs import ProgramKey, compile_programs
from tercet_runtime.kv_cache import choose_block_size, kv_cache_shapes
from tercet_runtime.platforms import create_platform
from tercet_runtime.tpu_host import set_libtpu_flags
from tercet_runtime.vllm_bridge.loader import abstract_draft_head, abstract_model
from tercet_worker.capacity import Capacity
from tercet_worker.lora.sizes import LoraSizes
from tercet_worker.programs.catalog import lower_programs
from tercet_worker.programs.forward import ForwardPass
from tercet_worker.shapes import DeviceShapes
from tests.support.checkpoints import published_checkpoint
from tests.support.endpoints import MODEL
from tests.support.published_configs import CUT_SHORT, folder_of
from tests.support.quantized_checkpoints import USUAL_CONFIGS
from tests.support.steps import assert_only_activations_are_reduced

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed"),
]

BUCKET = 16
POOL_TOKENS = 131072

# Topology and accelerator type.
CHIPS = {"v5e": ("v5e:2x2", "v5litepod-4"), "v6e": ("v6e:2x2", "v6e-4"), "v7x": ("tpu7x:2x2x1", "tpu7x-8")}

LLAMA_8B_CUT_SHORT = CUT_SHORT["Llama-3.1-8B"]
LAYER_IDS = (0, 1, 1)  # Three, as a head takes, of the layers that are left.
LLAMA_8B_HEAD = LLAMA_8B_CUT_SHORT | {
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
    "eagle_aux_hidden_state_layer_ids": LAYER_IDS,
}
# Each format in a model with experts, and the FP8 cache in each kind of attention.
QUANTIZED = {
    "W8A8": ("Qwen3-30B-A3B", "fp8_e5m2"),
    "FP8": ("Mixtral-8x7B", "auto"),
    "W4A16": ("Qwen3-30B-A3B", "auto"),
    "FP8 blocks": ("DeepSeek-V3", "fp8_e4m3"),
    "AWQ": ("Mixtral-8x7B", "auto"),
    "MXFP4": ("gpt-oss-20b", "fp8_e4m3"),
}


@pytest.fixture(params=CHIPS)
def devices(request, monkeypatch):
    topology, accelerator_type = CHIPS[request.param]
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", accelerator_type)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    set_libtpu_flags()
    return topologies.get_topology_desc(topology, "tpu").devices


@pytest.fixture
def platform(devices):
    from tercet_runtime.platforms.tpu import TpuPlatform

    return create_platform(TpuPlatform, devices[0])


def capacity_for(model, platform, **drafts):
    """The platform's defaults and the model's whole context, in a single bucket."""
    block_size = choose_block_size(
        platform, model.attention_layers, model.max_model_len, platform.default_max_num_seqs
    )
    return Capacity(
        vocab_size=model.vocab_size,
        max_model_len=model.max_model_len,
        max_num_seqs=platform.default_max_num_seqs,
        max_num_batched_tokens=BUCKET,
        token_buckets=(BUCKET,),
        block_size=block_size,
        num_blocks=POOL_TOKENS // block_size,
        staging_blocks=8,
        **drafts,
    )


def assert_pallas_updates_the_cache_in_place(forward, model, platform, capacity, *, loops=False):
    cache = kv_cache_shapes(platform, model.attention_layers, capacity.num_blocks, capacity.block_size)
    cache_type = f"bf16[{','.join(map(str, cache[0].shape))}]"
    instructions = re.findall(r" = (.+?) ([a-z-]+)\((.*)", forward.as_text())
    makers = [(opcode, rest) for result, opcode, rest in instructions if cache_type in result]
    assert sum('custom_call_target="tpu_custom_call"' in rest for _, rest in makers) >= len(cache)
    allowed = {"parameter", "custom-call", "get-tuple-element", "tuple"} | ({"while"} if loops else set())
    assert {opcode for opcode, _ in makers} <= allowed
    memory = forward.memory_analysis()
    layer_bytes = cache[0].size * cache[0].dtype.itemsize
    assert memory.alias_size_in_bytes == len(cache) * layer_bytes
    assert memory.temp_size_in_bytes < layer_bytes


def test_every_program_compiles_at_llama_8bs_shapes_with_drafts_to_verify(platform, tmp_path):
    model = abstract_model(folder_of(LLAMA_8B_CUT_SHORT, tmp_path), platform, hidden_layer_ids=LAYER_IDS)
    capacity = capacity_for(model, platform, max_drafts_per_row=3, max_drafts_per_step=12)

    programs = compile_programs(lower_programs(DeviceShapes(model, platform, capacity)))

    assert {"forward", "logits", "greedy", "full"} <= {key.name for key in programs}
    assert programs[ProgramKey("forward", BUCKET, 0)].out_info[0][0].shape == (BUCKET, 4 * model.hidden_size)
    assert_pallas_updates_the_cache_in_place(
        programs[ProgramKey("forward", BUCKET, 0)], model, platform, capacity
    )


def test_a_step_in_four_shards_has_two_all_reduces_a_layer(platform, devices, tmp_path):
    platform = platform.across(devices[:4], Parallelism(shards=4))
    model = abstract_model(folder_of(LLAMA_8B_CUT_SHORT, tmp_path), platform)
    programs = dict(lower_programs(DeviceShapes(model, platform, capacity_for(model, platform))))

    assert_only_activations_are_reduced(programs[ProgramKey("forward", BUCKET, 0)].compile(), model, BUCKET)


@pytest.mark.parametrize("devices", ["v6e"], indirect=True)
def test_a_step_with_adapters_compiles_and_a_slot_is_filled_in_place(platform, tmp_path):
    model = abstract_model(folder_of(LLAMA_8B_CUT_SHORT, tmp_path), platform)
    capacity = capacity_for(
        model, platform, lora=LoraSizes(num_lora_slots=4, max_lora_rank=16, dtype="bfloat16")
    )
    lowered = dict(lower_programs(DeviceShapes(model, platform, capacity)))

    forward, fill = (
        lowered[key].compile() for key in (ProgramKey("forward", BUCKET, 0), ProgramKey("fill", stage=0))
    )

    assert_pallas_updates_the_cache_in_place(forward, model, platform, capacity)
    assert fill.memory_analysis().temp_size_in_bytes < fill.memory_analysis().alias_size_in_bytes


@pytest.mark.parametrize("devices", ["v7x"], indirect=True)
@pytest.mark.parametrize("name", CUT_SHORT)
def test_each_familys_step_compiles_at_a_published_models_shapes(name, platform, tmp_path):
    model = abstract_model(folder_of(CUT_SHORT[name], tmp_path), platform)
    capacity = capacity_for(model, platform)
    lowered = dict(ForwardPass(DeviceShapes(model, platform, capacity)).lower(BUCKET))

    forward = lowered[ProgramKey("forward", BUCKET, 0)].compile()

    assert forward.as_text().count('custom_call_target="tpu_custom_call"') >= len(model.attention_layers)
    assert forward.memory_analysis().temp_size_in_bytes < forward.memory_analysis().alias_size_in_bytes


@pytest.mark.parametrize("devices", ["v6e", "v7x"], indirect=True)
@pytest.mark.parametrize("name", QUANTIZED)
def test_each_quantized_formats_step_compiles(name, devices, tmp_path):
    from tercet_runtime.platforms.tpu import TpuPlatform

    family, cache_dtype = QUANTIZED[name]
    platform = create_platform(TpuPlatform, devices[0], kv_cache_dtype=cache_dtype)
    config = CUT_SHORT[family] | {"quantization_config": USUAL_CONFIGS[name]}
    model = abstract_model(folder_of(config, tmp_path), platform)
    capacity = capacity_for(model, platform)
    lowered = dict(ForwardPass(DeviceShapes(model, platform, capacity)).lower(BUCKET))

    memory = lowered[ProgramKey("forward", BUCKET, 0)].compile().memory_analysis()

    assert 0 < memory.argument_size_in_bytes - memory.alias_size_in_bytes < 1.1 * device_bytes(model.weights)


def test_the_draft_step_compiles_at_the_shapes_of_a_head_for_llama_8b(platform, tmp_path):
    target = folder_of(LLAMA_8B_CUT_SHORT, tmp_path)
    stored = read_eagle3_head(folder_of(LLAMA_8B_HEAD, tmp_path / "head"), target, with_weights=False)
    head = abstract_draft_head(stored, platform)
    block_size = choose_block_size(
        platform, head.attention_layers, head.max_model_len, platform.default_max_num_seqs
    )
    capacity = DraftCapacity(
        state_size=head.target.state_size,
        max_model_len=head.max_model_len,
        max_num_seqs=platform.default_max_num_seqs,
        token_buckets=(BUCKET,),
        block_size=block_size,
        num_blocks=POOL_TOKENS // block_size,
    )

    step = draft_programs.lower_step(head, platform, capacity, BUCKET)[1].compile()
    copy = draft_programs.lower_copy(head, platform, capacity)[1].compile().memory_analysis()

    assert_pallas_updates_the_cache_in_place(step, head, platform, capacity, loops=True)
    assert copy.temp_size_in_bytes < copy.alias_size_in_bytes == step.memory_analysis().alias_size_in_bytes


def test_smollm2s_own_programs_compile(platform):
    """The samplers, which are slow to compile, know nothing of a model but the size of its vocabulary."""
    model = abstract_model(published_checkpoint(MODEL), platform)
    capacity = capacity_for(model, platform)

    programs = {
        key.name: lowered.compile()
        for key, lowered in lower_programs(DeviceShapes(model, platform, capacity))
        if key.name in ("forward", "logits")
    }

    assert programs["logits"].out_info[0].shape == (BUCKET, model.vocab_size)
    assert_pallas_updates_the_cache_in_place(programs["forward"], model, platform, capacity)
