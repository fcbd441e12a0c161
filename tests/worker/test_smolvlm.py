"""SmolVLM with its published weights, in a real cell, against transformers."""

import json
import random

import pytest

from benchmarks.images import draw_picture
from tercet.v1 import inference_pb2 as pb
from tercet_common import model_files
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_worker.loading import load_replica
from tests.support.fake_cell import cell_of
from tests.support.tiny_processors import SMOLVLM
from tests.support.vision_models import assert_is_transformers, chat
from tests.worker.test_families_in_a_cell import InProcess

pytestmark = pytest.mark.slow

# Ten pictures, by message. A tile is costly, so most are scaled to fewer than the processor's default gives.
MESSAGES = {
    "one tile": (
        {"size": {"longest_edge": 512}},
        [[(640, 480)], [(33, 47)], [(512, 512), (3000, 2000), (90, 700)]],
    ),
    "a few tiles": (
        {"size": {"longest_edge": 1024}},
        [[(800, 600)], [(1001, 333), (240, 500)], [(2500, 97)]],
    ),
    "the default": ({}, [[(1600, 400)]]),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return str(tmp_path_factory.mktemp("compiled"))


@pytest.mark.parametrize(("options", "messages"), MESSAGES.values(), ids=MESSAGES)
def test_it_gives_transformers_text_and_logprobs(options, messages, compiled):
    folder, rng = model_files.fetch(ModelSource(model=SMOLVLM), weights=True), random.Random(0)
    flags = {"mm_processor_kwargs": json.dumps(options)}
    settings = WorkerSettings(
        source=ModelSource(model=str(folder)),
        dtype="float32",
        max_model_len=1024,
        max_num_seqs=1,
        max_burst_tokens=1,
        kv_staging_tokens=0,
        compilation_cache_dir=compiled,
        **flags,
    )
    with cell_of([InProcess(load_replica(settings))], model=str(folder), **flags) as cell:
        for sizes in messages:
            parts = [*(draw_picture(*size, rng) for size in sizes), "Describe what you see."]
            request = pb.GenerateRequest(
                prompts=[chat(*parts)], temperature=0, max_tokens=16, logprobs=0, ignore_eos=True
            )
            reply = cell.stub.Generate(request, timeout=300)
            assert_is_transformers(reply, folder, parts, **options)
