"""Restored blocks give the bits of a cell without tiers: real replicas, under the real scheduler."""

import asyncio
import contextlib
import dataclasses
import shutil

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime import compilation_counter
from tercet_worker.kv_tiers.block_format import PAGE_BYTES
from tercet_worker.loading import load_replica
from tests.support.checkpoints import tiny_checkpoint
from tests.support.endpoints import wait_until
from tests.support.fake_cell import cell_of
from tests.support.families import RECURRENT, SETTINGS, SPARSE
from tests.support.tiny_tokenizers import write_folder
from tests.worker.test_families_in_a_cell import InProcess
from tests.worker.test_kv_tiers import flip
from tests.worker.test_same_bits_by_state import PROMPTS, Run

# They have full attention; windows; chunks; MLA and a sparse index; and recurrent state.
MODELS = {
    "llama": {},
    "gpt_oss": {"kv_cache_dtype": "fp8_e4m3", "data_parallel_size": 2},
    "llama4": {"kv_cache_dtype": "bfloat16", "language_model_only": True},
    "deepseek_v32": {"tensor_parallel_size": 2},
    "qwen3_5_text": {"kv_cache_dtype": "float16", "tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
HOST = {"kv_offloading_size": 1 / 64}
NO_HAND_OVER = {"min_handover_tokens": 1000}  # So a decode worker gets every request.
LAST_TOKENS = 2  # Each reply has a saved recurrent state shortly before these.


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    made = {}

    def settings_of(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            own = (SETTINGS | RECURRENT | SPARSE)[model_type]
            sizes = {"vocab_size": write_folder(folder).get_vocab_size()}
            if "text_config" in own:
                sizes = {"text_config": own["text_config"] | sizes}
            made[model_type] = WorkerSettings(
                source=ModelSource(model=str(tiny_checkpoint(folder, model_type, **own | sizes))),
                dtype="float32",
                max_model_len=128,
                max_num_seqs=4,
                max_num_batched_tokens=4,  # So there is one step to compile.
                max_burst_tokens=1,
                kv_cache_tokens=144,  # Little more than the longest request.
                recurrent_states=6,
                mamba_block_size=16,
                compilation_cache_dir=str(tmp_path_factory.mktemp("compiled")),
                **MODELS[model_type],
            )
        return made[model_type]

    return settings_of


@pytest.fixture
def start():
    def start(settings, **changes):
        replica = load_replica(dataclasses.replace(settings, **changes))
        stack.callback(replica.close)
        return replica

    with contextlib.ExitStack() as stack:
        yield start


async def assert_next_turns(run, alone, source):
    """Asks for the end of each reply again, so that the prompt has the rest of it."""
    totals, before = run.cell.tier_totals, compilation_counter.count()
    for token_ids, logprobs in alone:
        reply = await run.reply(token_ids[:-LAST_TOKENS], max_tokens=LAST_TOKENS)
        assert reply == (token_ids, logprobs[-LAST_TOKENS:])
        assert run.sequences[-1].num_cached_tokens > len(token_ids) / 2
    assert totals.restores.keys() == {source}
    assert totals.restored_tokens[source] >= 96
    assert (totals.failed_restores.total(), totals.failed_saves) == (0, 0)
    assert compilation_counter.count() == before


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", MODELS)
async def test_after_every_kind_of_restore(model_type, settings_of, start, tmp_path):
    settings, disk = settings_of(model_type), {"kv_offloading_dir": str(tmp_path / "kv")}
    plain = start(settings)
    async with Run(prefix_caching=False) as run:
        await run.join("plain", plain)
        alone = [await run.reply(prompt) for prompt in PROMPTS]

    tiered = start(settings, **HOST, **disk)
    async with Run() as run:
        await run.join("tiered", tiered)
        assert await run.together() == alone
        assert run.cell.totals.preemptions > 0
        assert run.cell.tier_totals.restores["host"] > 0
    async with Run() as run:
        await run.join("tiered", tiered)
        await assert_next_turns(run, alone, "host")
    await asyncio.to_thread(tiered.close)

    async with Run() as run:
        await run.join("restarted", start(settings, **HOST, **disk))
        await assert_next_turns(run, alone, "disk")

    for source in (tiered, start(settings, **disk)):  # From its host memory, and from its disk.
        async with Run(**NO_HAND_OVER) as run:
            await run.join("source", source, "WORKER_ROLE_PREFILL")
            await run.join("plain", plain)
            await assert_next_turns(run, alone, "p2p")

    async with Run(**NO_HAND_OVER) as run:  # From its device.
        await run.join("source", start(settings), "WORKER_ROLE_PREFILL")
        assert await run.reply(PROMPTS[3]) == alone[3]
        await run.join("plain", plain)
        await assert_next_turns(run, alone[3:], "p2p")


@pytest.mark.slow
def test_a_restarted_cell_hits_the_disk_only_for_the_same_key_weights_and_sound_files(
    settings_of, start, tmp_path
):
    settings, folder = settings_of("llama"), tmp_path / "kv"
    options = {"temperature": 1, "seed": 5, "ignore_eos": True, "logprobs": 2, "max_tokens": 8}
    request = pb.GenerateRequest(prompts=[{"token_ids": {"ids": PROMPTS[3]}}], **options)

    def served(settings=settings, keys=("one", "two")):
        """Gives the reply of a new cell to the first of the keys, and how many of its tokens were cached."""
        replica = start(settings, kv_offloading_dir=str(folder))
        with cell_of([InProcess(replica)], model=settings.source.model, api_key=keys) as cell:
            wait_until(lambda: not cell.status().workers[0].listing_tiers)
            reply = cell.stub.Generate(request, metadata=[("authorization", f"Bearer {keys[0]}")], timeout=60)
            wait_until(lambda: cell.sample("tercet_kv_tier_blocks", tier="host") == 4)
        replica.close()
        return reply.choices, reply.usage.cached_tokens

    expected, num_cached = served()
    assert num_cached == 0
    assert served(keys=("one", "three")) == (expected, 64)
    assert served(keys=("two", "one")) == (expected, 0)

    trained = shutil.copytree(settings.source.model, tmp_path / "trained")
    flip(trained / "model.safetensors", -2)
    assert served(dataclasses.replace(settings, source=ModelSource(model=str(trained))))[1] == 0

    for path in folder.iterdir():
        flip(path, PAGE_BYTES + 1)
    assert served() == (expected, 0)
    assert served() == (expected, 64)
