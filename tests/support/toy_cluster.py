"""A prefill worker, a decode worker, a drafter and a scheduler: real processes, with the toy model."""

import sys

from benchmarks.cluster import TERCET, run_cluster
from tercet_common import model_files
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder


def toy_cluster(*of_scheduler, of_all=(), of_worker=lambda role: ()):
    worker = [sys.executable, "-m", "tests.support.toy_model", "--speculative=ngram", "--vocab-size=49152"]
    worker += ["--max-model-len=384", "--max-num-seqs=8", "--max-num-batched-tokens=32", *of_all]
    worker += [f"--tokenizer-fingerprint={model_files.tokenizer_fingerprint(text_folder(MODEL))}"]
    return run_cluster(
        [*TERCET, "scheduler", MODEL, "--worker-wait-timeout=300", *of_scheduler, *of_all],
        {role: [*worker, f"--role={role}", *of_worker(role)] for role in ("prefill", "decode")},
        [*TERCET, "drafter", MODEL, "--speculative=ngram", "--prompt-lookup-min=1", *of_all],
    )
