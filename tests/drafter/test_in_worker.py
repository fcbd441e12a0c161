"""Real drafters inside real workers, against the same drafter in its own process and against none."""

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file

from tercet.v1 import inference_pb2 as pb
from tercet_common.rpc import is_serving
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_drafter.in_worker import load_drafter
from tercet_runtime import compilation_counter
from tercet_runtime.platforms.cpu import CpuPlatform
from tercet_worker.loading import load_replica
from tests.support.checkpoints import edit_tensors, tiny_checkpoint
from tests.support.endpoints import wait_until
from tests.support.fake_cell import cell_of
from tests.support.heads import TARGET_LAYERS
from tests.support.memorizing import memorizing_head
from tests.support.processes import START_SECONDS, tercet
from tests.support.step_client import StepClient, new_sequence
from tests.support.tiny_tokenizers import write_folder
from tests.worker.cases import tokens_of
from tests.worker.conftest import serving
from tests.worker.test_families_in_a_cell import InProcess

pytestmark = pytest.mark.slow

PROMPTS = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (5, 18)]
OUTPUT_TOKENS = 60
DRAFTER_SIZES = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 2, "kv_cache_tokens": 256}


def llama(folder, **sizes):
    return tiny_checkpoint(folder, "llama", vocab_size=write_folder(folder).get_vocab_size(), **sizes)


def worker_settings(model, **changes):
    """The timeout is so long that a busy machine loses no drafts."""
    return WorkerSettings(
        source=ModelSource(model=str(model)),
        compilation_cache_dir=os.environ["TERCET_COMPILATION_CACHE_DIR"],
        **DRAFTER_SIZES | {"max_num_batched_tokens": 24, "draft_timeout_ms": 5000} | changes,
    )


def generate(cell, prompts=PROMPTS, temperature=0):
    options = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "seed": 5, "logprobs": 2}
    given = [{"token_ids": {"ids": prompt}} for prompt in prompts]
    request = pb.GenerateRequest(prompts=given, temperature=temperature, **options)
    return list(cell.stub.Generate(request, timeout=120).choices)


def wait_for_drafters(cell, count):
    wait_until(lambda: [each.live for each in cell.status().drafters] == [True] * count)


def accepted(cell):
    return cell.metric("tercet_draft_tokens_accepted_total")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its logits are far apart, as a trained model's are. Otherwise a head would be too unsure to draft."""
    folder = llama(tmp_path_factory.mktemp("target"), num_hidden_layers=TARGET_LAYERS)
    edit_tensors(folder, {"lm_head.weight": 8 * load_file(folder / "model.safetensors")["lm_head.weight"]})
    return folder


@pytest.fixture(scope="module")
def verifier(target):
    """It has no drafter of its own."""
    return load_replica(worker_settings(target, speculative="eagle3"))


@pytest.fixture(scope="module")
def plain(target, verifier):
    with cell_of([InProcess(verifier)], model=str(target)) as cell:
        return generate(cell)


@pytest.fixture(scope="module")
def settings(target, plain, tmp_path_factory):
    head = memorizing_head(tmp_path_factory.mktemp("head"), target, plain)
    return worker_settings(target, speculative="eagle3", draft_model=str(head), draft_devices="worker")


@pytest.fixture(scope="module")
def drafting(settings):
    return load_replica(settings, load_drafter)


async def drafts_and_tokens(replica, drafter_addresses=()):
    """Runs a greedy sequence and a sampled one. A step that awaits masks reports its drafts."""
    async with serving(replica) as worker:
        client = await StepClient.connect(worker.channel, drafter_addresses)
        await client.wait_for_drafter()
        added = [new_sequence(key, PROMPTS[key], drafter=0, temperature=0.3 * key, seed=9) for key in (0, 1)]
        rows = {key: len(PROMPTS[key]) for key in (0, 1)}
        results, drafts = [await client.step(rows, added=added, removed=list(client.blocks))], []
        for _ in range(14):
            step_id = await client.send({0: 1, 1: 1}, max_drafts={0: 3, 1: 3}, awaits_masks=True)
            drafts.append(await client.read("drafts"))
            await client.send_masks(step_id, {})
            results.append(await client.result())
    return [(list(each.counts), list(each.token_ids)) for each in drafts], tokens_of(results)


async def test_a_trained_head_proposes_the_same_drafts_in_its_own_process(
    settings, verifier, drafting, plain
):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in DRAFTER_SIZES.items()]
    flags += ["--speculative=eagle3", f"--draft-model={settings.draft_model}", "--grpc-port=0"]
    with tercet("drafter", settings.source.model, *flags) as drafter:
        address = drafter.wait_for(r"127\.0\.0\.1:\d+")[0]
        wait_until(lambda: is_serving(address) or drafter.process.poll() is not None, START_SECONDS)
        apart = await drafts_and_tokens(verifier, [address])
    compilations = compilation_counter.count()
    drafts, tokens = inside = await drafts_and_tokens(drafting)

    assert inside == apart
    assert compilation_counter.count() == compilations
    assert tokens[0] == plain[0].token_ids[: len(tokens[0])]
    num_accepted = sum(len(own) - 1 - len(drafts) for own in tokens.values())
    num_drafted = sum(len(token_ids) for _, token_ids in drafts)
    print(f"In both places, {num_accepted} of {num_drafted} drafts were accepted")
    assert num_accepted >= len(drafts)


def test_a_head_that_loses_its_cache_costs_no_request_and_drafts_again(target, drafting, plain, caplog):
    with cell_of([InProcess(drafting)], model=str(target)) as cell:
        wait_for_drafters(cell, 1)
        compilations = cell.metric("tercet_compilations_total")
        drafting._own_drafter.method._device._cache[0].delete()  # As a step that failed would leave it.
        assert generate(cell) == plain
        assert "Going on without the worker's own drafter" in caplog.text
        wait_for_drafters(cell, 1)
        before = accepted(cell)
        assert generate(cell) == plain
        assert accepted(cell) > before
        assert cell.metric("tercet_compilations_total") == compilations


def test_after_a_hand_over_the_next_workers_head_drafts(target, settings, drafting, plain):
    compilations = compilation_counter.count()
    roles = [dataclasses.replace(settings, role=role) for role in ("prefill", "decode")]
    workers = [InProcess(load_replica(each, load_drafter)) for each in roles]
    with cell_of(workers, model=str(target), min_handover_tokens=1) as cell:
        wait_for_drafters(cell, 2)
        assert generate(cell) == plain
        assert cell.metric("tercet_handovers_total") == len(PROMPTS)
        assert accepted(cell) > 0
    assert compilation_counter.count() == compilations


def test_a_sharded_draft_model_runs_between_or_beside_a_pipelines_steps(tmp_path, monkeypatch, caplog):
    """The model drafts for itself. With no time to wait, steps are launched while the drafter's are."""
    monkeypatch.setattr(CpuPlatform, "token_buckets", lambda *_: (8,))  # A prompt takes several launches.
    caplog.set_level("INFO", "tercet_worker")
    model = llama(tmp_path)
    mesh = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_num_batched_tokens": 8}
    settings = worker_settings(model, speculative="draft", draft_model=str(model), **mesh)
    with cell_of([InProcess(load_replica(settings))], model=str(model)) as cell:
        expected = [generate(cell, [prompt], temperature=1) for prompt in PROMPTS]

    for timeout_ms in (5000, 0.001):
        replica = load_replica(dataclasses.replace(settings, draft_timeout_ms=timeout_ms), load_drafter)
        with cell_of([InProcess(replica)], model=str(model)) as cell, ThreadPoolExecutor() as clients:
            wait_for_drafters(cell, 1)
            replies = [clients.submit(generate, cell, [prompt], temperature=1) for prompt in PROMPTS]
            assert [reply.result() for reply in replies] == expected
            assert timeout_ms < 1 or accepted(cell) == cell.metric("tercet_draft_tokens_total") > 0
    assert "Going on without" not in caplog.text
    assert "--tensor-parallel-size 2, with a vocabulary" in caplog.text
