"""The programs that copy blocks, at a real model's shapes."""

import dataclasses
import importlib.util
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

from tercet_common.parallelism import Parallelism
from tercet_runtime.execution.programs import ProgramKey, ordering_counter
from tercet_runtime.model import AttentionSpec
from tercet_runtime.platforms import create_platform
from tercet_runtime.platforms.cpu import CpuPlatform
from tercet_worker.capacity import Capacity
from tercet_worker.kv_transfer.pieces import split
from tercet_worker.programs.block_copies import lower_copies
from tercet_worker.shapes import DeviceShapes
from tests.runtime.accelerators import tpu
from tests.support.haste import unoptimized
from tests.support.toy_model import toy_model

NEEDS_LIBTPU = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")
V7X = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice("TPU7x", 1, "tpu"))


@pytest.fixture(params=["cpu", pytest.param("v6e", marks=[pytest.mark.slow, NEEDS_LIBTPU])])
def platform(request, monkeypatch):
    if request.param == "cpu":
        return create_platform(CpuPlatform, jax.devices()[0])
    from tercet_runtime.platforms.tpu import TpuPlatform

    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-4")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    return create_platform(TpuPlatform, topologies.get_topology_desc("v6e:2x2", "tpu").devices[0])


def capacity_for(model, **pool):
    return Capacity(
        vocab_size=model.vocab_size,
        max_model_len=8192,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        token_buckets=(16,),
        **pool,
    )


def test_neither_program_copies_the_cache(platform):
    layers = (AttentionSpec(32, 8, 128), AttentionSpec(9, 3, 64), AttentionSpec(32, 8, 128))
    model = dataclasses.replace(toy_model(), attention_layers=layers)
    capacity = capacity_for(model, block_size=platform.block_size, num_blocks=1024)
    shapes = DeviceShapes(model, platform, capacity)
    layer_bytes = [layer.size * layer.dtype.itemsize for layer in shapes.cache(0)]
    for key, lowered in lower_copies(shapes, 0):
        program = lowered.compile()
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes == (sum(layer_bytes) if key.name.startswith("write") else 0)
        assert memory.temp_size_in_bytes < min(layer_bytes)
        assert not re.search(r"\[1024,[\d,]+\]\S* copy\(", program.as_text())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("head_dim", [64, 256])
def test_a_tpus_fp8_blocks_move_between_tensor_sizes(head_dim):
    """Its kernel pads a lone head, and interleaves wide ones. Blocks are laid out here by its own code."""
    whole = unoptimized(tpu("TPU_7X", kv_cache_dtype="fp8"))
    from tokamax._src.ops.batched_rpa.kernel.wrapper import prepare_inputs

    k, v = np.random.default_rng(0).standard_normal((2, 8, 2, head_dim)).astype(whole.kv_cache_dtype)

    def block(heads):
        queries = np.zeros(k[:, heads].shape, jnp.bfloat16)
        with jax.sharding.use_abstract_mesh(V7X):
            return jax.jit(lambda *qkv: prepare_inputs(*qkv, queries.dtype, k.dtype)[1][None])(
                queries, k[:, heads], v[:, heads]
            )

    def run(name, shards, blocks, *arguments):
        platform = whole.across(jax.devices()[:shards], Parallelism(shards=shards))
        model = dataclasses.replace(toy_model(), attention_layers=(AttentionSpec(2, 2 // shards, head_dim),))
        capacity = capacity_for(model, block_size=8, num_blocks=1)
        programs = dict(lower_copies(DeviceShapes(model, platform, capacity), 0))
        program = programs[ProgramKey(name, capacity.piece_sizes[0], 0)].compile()
        (arrays, _), _ = program([blocks], *arguments, ordering_counter(platform.meshes))
        return jax.device_get(arrays)

    by_shards = {1: np.asarray(block(slice(2))), 2: np.concatenate([block(slice(1)), block(slice(1, 2))])}
    heads = run("gather", 1, by_shards[1], np.zeros(4, np.int32))
    (of_shards,) = run("gather", 2, by_shards[2], np.zeros(4, np.int32))
    assert np.concatenate(heads).tobytes() == of_shards.tobytes()
    for target, piece in ((1, heads), (2, [of_shards])):
        (block_ids,) = split([0], [4], -1)
        (written,) = run("write", target, np.ones_like(by_shards[target]), np.int32(0), block_ids, piece)
        assert written.tobytes() == by_shards[target].tobytes()


def test_no_device_sends_another_anything():
    parallelism = Parallelism(dp_ranks=2, shards=4)
    platform = create_platform(CpuPlatform, jax.devices()[0]).across(jax.devices()[:8], parallelism)
    model = dataclasses.replace(toy_model(), attention_layers=(AttentionSpec(2, 1, 32, kv_copies=2),) * 2)
    shapes = DeviceShapes(model, platform, capacity_for(model, block_size=16, num_blocks=64))
    programs = dict(lower_copies(shapes, 0))
    assert len(programs) == 8
    for program in programs.values():
        assert not re.search("all_gather|all_reduce|all_to_all|collective", program.as_text())


@pytest.mark.parametrize(
    ("count", "lengths"), [(1, [4]), (4, [4]), (5, [4, 4]), (29, [32]), (32, [32]), (65, [32, 32, 4])]
)
def test_pieces_keep_the_order_and_pad_only_to_the_small_size(count, lengths):
    pieces = split(range(count), (4, 32), -1)
    assert [len(piece) for piece in pieces] == lengths
    assert [each for piece in pieces for each in piece] == [*range(count), *[-1] * (sum(lengths) - count)]
