"""How long a stream pauses when its worker is killed and a spare is up."""

import random
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from tercet.v1 import inference_pb2 as pb

WORKERS = ("first", "second")
PROMPT_TOKENS = 128
TOKENS_BEFORE = 256
_TOKENS_AFTER = 64


async def measure_failover(cluster: Cluster, vocabulary: Sequence[int], rounds: int) -> Report:
    pauses = [await _pause(cluster, vocabulary) for _ in range(rounds)]
    return Report(
        caption=f"A stream with a prompt of {PROMPT_TOKENS} tokens, whose worker gets SIGKILL after "
        f"{TOKENS_BEFORE} more. The median of {rounds} rounds, with the shortest and the longest.",
        header=["Measure", "Seconds"],
        rows=[["Longest gap between tokens", f"{median(pauses):.2f} ({min(pauses):.2f}–{max(pauses):.2f})"]],
        figures={"pause_seconds": {"median": median(pauses), "rounds": pauses}},
    )


async def _pause(cluster: Cluster, vocabulary: Sequence[int]) -> float:
    await cluster.wait_live(*WORKERS)
    (migrations,) = await cluster.counters("tercet_migrations_total")
    prompt = pb.Prompt(token_ids=pb.TokenIds(ids=random.choices(vocabulary, k=PROMPT_TOKENS)))
    length = TOKENS_BEFORE + _TOKENS_AFTER
    request = pb.GenerateRequest(prompts=[prompt], max_tokens=length, ignore_eos=True, temperature=0)
    times: list[float] = []
    token_ids: list[int] = []
    victim = None
    async for response in cluster.stub.StreamGenerate(pb.StreamGenerateRequest(request=request)):
        token_ids += [token_id for piece in response.choices for token_id in piece.token_ids]
        times += [time.perf_counter()] * (len(token_ids) - len(times))
        if victim is None and len(times) >= TOKENS_BEFORE:
            busy = [worker.address for worker in (await cluster.status()).workers if worker.requests_running]
            victim = next(member for member in cluster.members.values() if member.address in busy)
            victim.process.kill()
    if victim is None or await cluster.counters("tercet_migrations_total") != [migrations + 1]:
        raise BenchmarkError("the stream did not move")
    request.cache_salt = "undisturbed"
    if token_ids != (await cluster.stub.Generate(request)).choices[0].token_ids:
        raise BenchmarkError("the stream's tokens differ from those of an undisturbed one")
    victim.restart()
    return max(later - earlier for earlier, later in pairwise(times))
