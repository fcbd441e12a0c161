"""Each family that takes images, on a tiny checkpoint in a real cell, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_worker.loading import load_replica
from tests.support.fake_cell import cell_of
from tests.support.vision_models import VISION, assert_is_transformers, chat, photo, vision_checkpoint
from tests.worker.test_families_in_a_cell import InProcess

CHATS = [
    ["What is the quick brown fox?", photo(40, 24), "One two."],
    [photo(17, 50, seed=1), "and", photo(300, 16, seed=2), photo(12, 12, seed=3)],
    ["Hello world"],
]
_CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16, "pan_and_scan_max_num_crops": 2}
_OPTIONS = {"gemma3": _CROPS}
_SHARDS, _STAGES, _RANKS = ({f"{kind}_parallel_size": 2} for kind in ("tensor", "pipeline", "data"))
CASES = [
    *(
        (model_type, mesh)
        for model_type in VISION
        for mesh in ({}, _SHARDS)
        if mesh or "moe" not in model_type
    ),
    ("qwen3_vl", _STAGES),  # Its second layer, which takes features too, is on the second stage.
    ("gemma3", _STAGES | _RANKS),
]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {}

    def checkpoint(model_type):
        if model_type not in folders:
            folders[model_type] = vision_checkpoint(tmp_path_factory.mktemp(model_type), model_type)
        return folders[model_type]

    return checkpoint


def ask(cell, parts):
    request = pb.GenerateRequest(
        prompts=[chat(*parts)], temperature=0, max_tokens=6, logprobs=0, ignore_eos=True
    )
    return cell.stub.Generate(request, timeout=120)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("model_type", "mesh"), CASES, ids=["-".join([name, *mesh]) for name, mesh in CASES])
def test_it_gives_transformers_tokens_and_logprobs_alone_and_in_a_batch(
    model_type, mesh, checkpoints, tmp_path
):
    folder, options = checkpoints(model_type), _OPTIONS.get(model_type, {})
    flags = {"mm_processor_kwargs": json.dumps(options, sort_keys=True)}
    settings = WorkerSettings(
        source=ModelSource(model=str(folder)),
        dtype="float32",
        max_num_seqs=3,
        max_num_batched_tokens=72 if model_type == "gemma4" else 4,
        max_burst_tokens=1,
        kv_staging_tokens=0,
        compilation_cache_dir=str(tmp_path),
        **flags | mesh,
    )
    worker = InProcess(load_replica(settings))
    with cell_of([worker], model=str(folder), **flags) as cell:
        alone = [ask(cell, parts) for parts in CHATS]
    with cell_of([worker], model=str(folder), **flags) as cell, ThreadPoolExecutor() as clients:
        together = list(clients.map(ask, [cell] * len(CHATS), CHATS))
    for parts, reply in zip(CHATS, alone, strict=True):
        assert_is_transformers(reply, folder, parts, **options)
    assert [reply.choices for reply in together] == [reply.choices for reply in alone]
