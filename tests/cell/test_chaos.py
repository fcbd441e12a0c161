"""The short form of `python -m benchmarks chaos`: real processes and transfers, with the toy model."""

import sys

from benchmarks.chaos import Load, run_chaos
from benchmarks.cluster import TERCET, run_cluster
from tercet_serving import checkpoint
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder


async def test_each_signal_to_each_role_changes_no_reply_and_leaks_no_block():
    worker = [sys.executable, "-m", "tests.support.toy_model", "--speculative=ngram", "--vocab-size=49152"]
    worker += ["--max-model-len=256", "--max-num-seqs=8", "--max-num-batched-tokens=32"]
    worker += [f"--tokenizer-fingerprint={checkpoint.tokenizer_fingerprint(text_folder(MODEL))}"]
    async with run_cluster(
        [
            *TERCET,
            "scheduler",
            MODEL,
            "--heartbeat-timeout=2",
            "--transfer-timeout=1",
            "--worker-wait-timeout=300",
        ],
        {role: [*worker, f"--role={role}"] for role in ("prefill", "decode")},
        [*TERCET, "drafter", MODEL, "--speculative=ngram", "--prompt-lookup-min=1"],
    ) as cluster:
        load = Load(prompt_lengths=range(70, 200), output_tokens=40, logprobs=False, freeze_seconds=3)
        report = await run_chaos(cluster, load, 9, range(1000, 2000), seed=0)
    assert report.figures["Replies, all equal to their undisturbed ones"] >= 9
