"""The programs that copy blocks, at a real model's shapes."""

import dataclasses
import importlib.util
import re

import pytest
from jax.experimental import topologies

from tercet_runtime.model import AttentionSpec
from tercet_runtime.platforms.cpu import CpuPlatform
from tercet_worker.capacity import Capacity
from tercet_worker.programs.copies import lower_copies
from tercet_worker.shapes import DeviceShapes
from tercet_worker.transfer.pieces import split
from tests.support.toy_model import toy_model

NEEDS_LIBTPU = pytest.mark.skipif(not importlib.util.find_spec("libtpu"), reason="libtpu is not installed")


@pytest.fixture(params=["cpu", pytest.param("v6e", marks=NEEDS_LIBTPU)])
def platform(request, monkeypatch):
    if request.param == "cpu":
        return CpuPlatform()
    from tercet_runtime.platforms.tpu import TpuPlatform

    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v6e-4")
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "localhost")
    return TpuPlatform(topologies.get_topology_desc("v6e:2x2", "tpu").devices[0])


def test_neither_program_copies_the_cache(platform):
    layers = (AttentionSpec(32, 8, 128), AttentionSpec(9, 3, 64), AttentionSpec(32, 8, 128))
    model = dataclasses.replace(toy_model(), attention_layers=layers)
    capacity = Capacity(
        vocab_size=model.vocab_size,
        max_model_len=8192,
        max_num_seqs=4,
        max_num_batched_tokens=16,
        token_buckets=(16,),
        block_size=platform.block_size(8192, 4),
        num_blocks=1024,
    )
    shapes = DeviceShapes(model, platform, capacity)
    layer_bytes = [layer.size * layer.dtype.itemsize for layer in shapes.cache(0)]
    for key, lowered in lower_copies(platform, capacity, shapes, 0):
        program = lowered.compile()
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes == (sum(layer_bytes) if key.name == "write" else 0)
        assert memory.temp_size_in_bytes < min(layer_bytes)
        assert not re.search(r"\[1024,[\d,]+\]\S* copy\(", program.as_text())


@pytest.mark.parametrize(
    ("count", "lengths"), [(1, [4]), (4, [4]), (5, [4, 4]), (29, [32]), (32, [32]), (65, [32, 32, 4])]
)
def test_pieces_keep_the_order_and_pad_only_to_the_small_size(count, lengths):
    pieces = split(range(count), (4, 32), -1)
    assert [len(piece) for piece in pieces] == lengths
    assert [each for piece in pieces for each in piece] == [*range(count), *[-1] * (sum(lengths) - count)]
