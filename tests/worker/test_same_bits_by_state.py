"""Gated delta, Mamba and sparse models keep the promise, bit for bit: real replicas, under the real core."""

import asyncio
import dataclasses
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from tercet_common.settings import ModelSource, WorkerSettings
from tercet_runtime.config_file import read_config
from tercet_scheduler.core.sequence import Sequence
from tercet_worker.loading import load_replica
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.core_cell import CoreCell
from tests.support.families import RECURRENT, SPARSE
from tests.support.tiny_tokenizers import write_folder

pytestmark = pytest.mark.slow

PROMPTS = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (50, 33, 17, 70)]
OUTPUT_TOKENS, INTERVAL = 50, 32
SAMPLING = {"temperature": 1, "seed": 5}
MODELS = {
    "qwen3_5_text": {"speculative": "ngram"},
    "nemotron_h": {"speculative": "eagle3", "pipeline_parallel_size": 2},
    "glm_moe_dsa": {"speculative": "ngram", "pipeline_parallel_size": 3},  # A stage reuses another's choice.
    "deepseek_v4": {"speculative": "ngram"},
}


@pytest.fixture(scope="module", params=MODELS)
def settings(request, tmp_path_factory):
    folder, model_type = tmp_path_factory.mktemp(request.param), request.param
    tiny_checkpoint(
        folder,
        model_type,
        vocab_size=write_folder(folder).get_vocab_size(),
        **(RECURRENT | SPARSE)[model_type],
    )
    return WorkerSettings(
        source=ModelSource(model=str(folder)),
        dtype="float32",
        max_model_len=128,
        max_num_seqs=4,
        max_num_batched_tokens=24,
        kv_cache_tokens=256,  # Too few for the four requests together.
        recurrent_states=10,
        mamba_block_size=INTERVAL,
        num_speculative_tokens=3,
        draft_timeout_ms=9000,
        compilation_cache_dir=str(tmp_path_factory.mktemp("compiled")),
        **MODELS[model_type],
    )


@pytest.fixture(scope="module")
def replicas(settings):
    """The second starts warm."""
    return [load_replica(dataclasses.replace(settings, role=role)) for role in ("prefill", "decode")]


def is_recurrent(settings):
    return read_config(Path(settings.source.model))["model_type"] in RECURRENT


class Run(CoreCell):
    def __init__(self, logprobs=0, **options):
        super().__init__(**SAMPLING, logprobs=logprobs, **options)
        self.sequences = []

    def add(self, prompt, max_tokens=OUTPUT_TOKENS, **options):
        options |= {"max_tokens": max_tokens, "needs_host_per_token": self.sampling.HasField("logprobs")}
        self.sequences.append(sequence := Sequence(len(self.sequences) + 1, prompt, **options))
        self.cell.add(sequence)
        return sequence

    async def reply(self, prompt, **options):
        sequence = self.add(prompt, **options)
        await self.run()
        return self.result(sequence)

    async def together(self):
        sequences = list(map(self.add, PROMPTS))
        await self.run()
        return list(map(self.result, sequences))

    def result(self, sequence):
        return sequence.token_ids.tolist(), self.logprobs[sequence.id]


@pytest.fixture(scope="module")
def alone(replicas):
    async def each_alone():
        async with Run(prefix_caching=False) as run:
            await run.join("a", replicas[1])
            return [await run.reply(prompt) for prompt in PROMPTS]

    return asyncio.run(each_alone())


def test_alone_the_logprobs_are_transformers(settings, alone):
    token_ids, logprobs = alone[0]
    logits = transformers_logits(settings.source.model, token_ids)[-OUTPUT_TOKENS - 1 : -1]
    expected = log_softmax(logits, axis=1)[np.arange(OUTPUT_TOKENS), token_ids[-OUTPUT_TOKENS:]]
    np.testing.assert_allclose(logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("chunk", [24, 13, 5])
async def test_in_a_batch_that_is_preempted(replicas, alone, chunk):
    async with Run() as run:
        await run.join("a", replicas[1], max_num_batched_tokens=chunk)
        assert await run.together() == alone
        assert run.cell.totals.preemptions > 0


async def test_after_a_hit_in_the_prompt_in_the_reply_and_between_saved_states(settings, replicas, alone):
    (token_ids, logprobs), prompt = alone[3], PROMPTS[3]
    async with Run() as run:
        await run.join("a", replicas[1])
        assert [await run.reply(prompt) for _ in range(2)] == [alone[3]] * 2
        for length in (len(token_ids) - 1, 90, 96):
            rest = len(token_ids) - length
            assert await run.reply(token_ids[:length], max_tokens=rest) == (token_ids, logprobs[-rest:])
    hits = [0, 64, 96, 64, 64] if is_recurrent(settings) else [0, 64, 112, 80, 80]
    assert [each.num_cached_tokens for each in run.sequences] == hits


async def test_with_rejected_drafts_and_when_a_draining_worker_moves_them(replicas, alone, drafter):
    def script(told, most):
        drafts = [token + (position % 9 in (2, 7)) for position, token in enumerate(alone[told.id - 1][0])]
        return drafts[len(told.token_ids) :][:most]

    drafter.script, drafter.needs_hidden_states = script, bool(replicas[0]._target.hidden_layer_ids)
    async with Run(drafter_addresses=[drafter.address]) as run:
        await run.join("a", replicas[0], "WORKER_ROLE_BOTH")
        sequences, totals = list(map(run.add, PROMPTS[:2])), run.cell.totals
        await run.run(until=lambda: sequences[1].num_output_tokens > 12)
        await run.join("b", replicas[1])
        run.cell.drain_worker("a")
        await run.run()
    assert list(map(run.result, sequences)) == alone[:2]
    assert totals.draft_tokens > totals.accepted_draft_tokens > 20
    assert (totals.handovers, totals.failed_transfers) == (2, 0)


async def test_in_bursts_if_it_is_on_one_device(settings, replicas, alone):
    (token_ids, logprobs), prompt = alone[2], PROMPTS[2]
    async with Run(logprobs=None) as run:
        await run.join("a", replicas[1])
        assert await run.reply(prompt) == (token_ids, [])
        assert (run.cell.totals.steps < OUTPUT_TOKENS / 2) == (settings.parallelism.num_devices == 1)

        run.sampling.logprobs = 0  # A logprob shows every bit of the state that those steps saved.
        assert await run.reply(token_ids[:-1], max_tokens=1) == (token_ids, logprobs[-1:])
        assert run.sequences[1].num_cached_tokens == 64


async def test_after_a_hand_over(replicas, alone):
    async with Run() as run:
        await run.join("a", replicas[0])
        await run.join("b", replicas[1])
        assert await run.together() == alone
        assert run.cell.totals.handovers >= len(PROMPTS)


async def test_after_a_worker_is_killed(replicas, alone):
    async with Run() as run:
        await run.join("a", replicas[1])
        sequences = list(map(run.add, PROMPTS))
        await run.run(until=lambda: sequences[1].num_output_tokens > 20)
        await run.join("b", replicas[0])
        run.kill("a")
        await run.run()
    assert list(map(run.result, sequences)) == alone
    assert run.cell.totals.migrations > 1
