"""A sparse model's index and rows move between replicas whose meshes differ."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tercet_common.settings import ModelSource, WorkerSettings
from tercet_worker.loading import load_replica
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import SPARSE
from tests.support.tiny_tokenizers import write_folder
from tests.worker.test_same_bits_by_state import PROMPTS, Run

OUTPUT_TOKENS = 12


@pytest.mark.slow
async def test_heads_are_divided_and_the_index_is_whole_on_every_shard(tmp_path):
    vocab_size, settings = write_folder(tmp_path).get_vocab_size(), SPARSE["minimax_m3_vl"]
    text = settings["text_config"] | {"vocab_size": vocab_size}
    folder = tiny_checkpoint(tmp_path, "minimax_m3_vl", **settings | {"text_config": text})
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 24, "kv_cache_tokens": 256}
    meshes = {"prefill": {"tensor_parallel_size": 2}, "decode": {"pipeline_parallel_size": 2}}
    async with Run() as run:
        for role, mesh in meshes.items():
            worker = WorkerSettings(
                source=ModelSource(model=str(folder)), dtype="float32", role=role, **sizes, **mesh
            )
            await run.join(role, load_replica(worker))
        token_ids, logprobs = await run.reply(PROMPTS[3], max_tokens=OUTPUT_TOKENS)

    assert (run.cell.totals.handovers, run.cell.totals.failed_transfers) == (1, 0)
    logits = transformers_logits(folder, token_ids)[-OUTPUT_TOKENS - 1 : -1]
    expected = log_softmax(logits, axis=1)[np.arange(OUTPUT_TOKENS), token_ids[-OUTPUT_TOKENS:]]
    np.testing.assert_allclose(logprobs, expected, atol=1e-3, rtol=0)
