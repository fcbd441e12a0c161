"""Experts and each kind of attention keep the promise: real replicas, under a real scheduler."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import log_softmax

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2_grpc
from tercet_common.rpc import UNLIMITED, RpcServer
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_worker.loading import load_replica
from tercet_worker.servicer import WorkerServicer
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.fake_cell import cell_of
from tests.support.families import SETTINGS
from tests.support.tiny_tokenizers import write_folder

pytestmark = pytest.mark.slow

PROMPTS = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (50, 33, 17, 64)]
OUTPUT_TOKENS = 60


class InProcess:
    """A replica that serves on the cell's own loop."""

    errors = ()

    def __init__(self, replica):
        self.replica = replica

    async def start(self):
        self._rpc, servicer = RpcServer("127.0.0.1", 0, [], max_request_bytes=UNLIMITED), WorkerServicer()
        servicer.open(self.replica)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(servicer, self._rpc.server)
        await self._rpc.start()
        self.address = self._rpc.address

    async def stop(self):
        await self._rpc.server.stop(None)


# They have windows and sinks; MLA, here on two shards; chunks; and shared caches.
@pytest.fixture(
    scope="module",
    params=[("gpt_oss", 1), ("deepseek_v3", 2), ("llama4", 1), ("gemma4", 1)],
    ids=lambda each: each[0],
)
def settings(request, tmp_path_factory):
    model_type, shards = request.param
    folder = tmp_path_factory.mktemp(model_type)
    own, sizes = SETTINGS[model_type], {"vocab_size": write_folder(folder).get_vocab_size()}
    if "text_config" in own:
        per_layer = {"vocab_size_per_layer_input": sizes["vocab_size"]}
        sizes = {"text_config": own["text_config"] | sizes | per_layer}
    tiny_checkpoint(folder, model_type, **own | sizes)
    return WorkerSettings(
        source=ModelSource(model=str(folder)),
        dtype="float32",
        language_model_only=True,
        tensor_parallel_size=shards,
        max_num_seqs=4,
        max_num_batched_tokens=24,
        kv_cache_tokens=208,  # Too few for the four requests together.
        compilation_cache_dir=str(tmp_path_factory.mktemp("compiled")),
    )


@pytest.fixture(scope="module")
def workers(settings):
    """The second starts warm."""
    return [
        InProcess(load_replica(dataclasses.replace(settings, role=role))) for role in ("prefill", "decode")
    ]


def generate(cell, prompt, logprobs=2, **options):
    options |= {
        "temperature": 1,
        "seed": 5,
        "ignore_eos": True,
        "logprobs": logprobs,
        "max_tokens": OUTPUT_TOKENS,
    }
    return cell.stub.Generate(
        pb.GenerateRequest(prompts=[{"token_ids": {"ids": prompt}}], **options), timeout=120
    )


def together(cell):
    with ThreadPoolExecutor() as clients:
        return [reply.choices for reply in clients.map(generate, [cell] * len(PROMPTS), PROMPTS)]


def assert_same_without_logprobs(cell, alone, *, in_bursts):
    before = cell.metric("tercet_steps_total")
    assert generate(cell, PROMPTS[2], None).choices[0].token_ids == alone[2][0].token_ids
    assert (cell.metric("tercet_steps_total") - before < OUTPUT_TOKENS / 2) == in_bursts

    # The prefix cache now holds what those steps wrote, and a logprob shows its every bit.
    resumed = generate(cell, PROMPTS[2], resume_token_ids=alone[2][0].token_ids[:-1])
    assert resumed.usage.cached_tokens == len(PROMPTS[2])
    assert resumed.choices[0].logprobs[-1] == alone[2][0].logprobs[-1]


@pytest.fixture(scope="module")
def alone(settings, workers):
    with cell_of(workers[1:], model=settings.source.model, enable_prefix_caching=False) as cell:
        return [generate(cell, prompt).choices for prompt in PROMPTS]


def test_alone_the_logprobs_are_transformers(settings, alone):
    ((choice,), *_), prompt = alone, PROMPTS[0]
    tokens = list(choice.token_ids)
    logits = transformers_logits(settings.source.model, prompt + tokens)[len(prompt) - 1 : -1]
    expected = log_softmax(logits, axis=1)[np.arange(OUTPUT_TOKENS), tokens]
    np.testing.assert_allclose([entry.logprob for entry in choice.logprobs], expected, atol=1e-3, rtol=0)


def test_no_program_looks_so_cheap_that_xla_would_run_it_on_the_workers_event_loop(workers):
    programs = workers[0].replica._device.compiled
    assert (
        min(each.cost_analysis()["flops"] for key, each in programs.items() if key.name != "allocate") > 1000
    )


def test_in_a_batch_that_is_preempted_and_after_a_prefix_hit(settings, workers, alone):
    with cell_of(workers[1:], model=settings.source.model) as cell:
        assert together(cell) == alone
        assert cell.metric("tercet_preemptions_total") > 0
        generate(cell, PROMPTS[0])
        again = generate(cell, PROMPTS[0])
        assert (again.choices, again.usage.cached_tokens) == (alone[0], 48)
        cell.wait_idle()


def test_in_bursts_if_it_is_on_one_device(settings, workers, alone):
    with cell_of(workers[1:], model=settings.source.model) as cell:
        assert_same_without_logprobs(cell, alone, in_bursts=settings.tensor_parallel_size == 1)


def test_after_a_hand_over(settings, workers, alone):
    with cell_of(workers, model=settings.source.model, min_handover_tokens=1) as cell:
        assert [generate(cell, prompt).choices for prompt in PROMPTS] == alone
        assert cell.metric("tercet_handovers_total") == len(PROMPTS)
        cell.wait_idle()
