"""Whether the scheduler keeps a fast device busy, while it detokenizes and streams to many clients."""

import asyncio
import json
import random
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from statistics import median, quantiles
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.cluster import Cluster
from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from benchmarks.sleeping_worker import STEP_SECONDS
from tercet.v1 import inference_pb2 as pb
from tercet_common.garbage_collection import tune_gc

PROMPT_TOKENS = 128
_NUMBERS_IN_A_MESSAGE = 17  # With a chat template, about as many tokens as that.
OUTPUT_TOKENS = range(256, 769)  # Of all lengths, so that requests keep ending and arriving.
_COUNTERS = ("tercet_steps_total", "tercet_generation_tokens_total")

# Streams a reply to a prompt, and yields for each message how many tokens it accounts for.
type Api = Callable[[list[int], int], AsyncIterator[int]]


class _ChatApi(NamedTuple):
    """A route that takes a conversation. Only the end of its stream says how many tokens it had."""

    path: str
    body: Callable[[str, int], dict[str, Any]]  # For a text and a length.
    count: Callable[[dict[str, Any]], int]  # From the last event that has a usage.


def _user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


_CHAT_APIS = {
    "Chat": _ChatApi(
        "/v1/chat/completions",
        lambda text, length: {
            "messages": _user(text),
            "max_tokens": length,
            "stream_options": {"include_usage": True},
        },
        lambda event: event["usage"]["completion_tokens"],
    ),
    "Responses": _ChatApi(
        "/v1/responses",
        lambda text, length: {"input": text, "max_output_tokens": length},
        lambda event: event["response"]["usage"]["output_tokens"],
    ),
    "Messages": _ChatApi(
        "/v1/messages",
        lambda text, length: {"messages": _user(text), "max_tokens": length},
        lambda event: event["usage"]["output_tokens"],
    ),
}


class _Round(NamedTuple):
    busy_share: float
    tokens_per_second: float
    median_gap_ms: float
    p99_gap_ms: float
    scheduler_cores: float


async def measure_control(
    cluster: Cluster, stream_counts: Sequence[int], vocabulary: Sequence[int], rounds: int, seconds: float = 6
) -> Report:
    """The cluster's one worker is a sleeping one."""

    async def over_grpc(prompt: list[int], length: int) -> AsyncIterator[int]:
        prompts = [pb.Prompt(token_ids=pb.TokenIds(ids=prompt))]
        request = pb.GenerateRequest(prompts=prompts, max_tokens=length, ignore_eos=True)
        async for response in cluster.stub.StreamGenerate(pb.StreamGenerateRequest(request=request)):
            yield len(response.choices[0].token_ids)

    async def over_http(prompt: list[int], length: int) -> AsyncIterator[int]:
        body = {"prompt": prompt, "max_tokens": length, "ignore_eos": True, "return_token_ids": True}
        async with session.post("/v1/completions", json=body | {"stream": True}) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    yield len(json.loads(line[6:])["choices"][0]["token_ids"])

    async def over_chat_api(api: _ChatApi, prompt: list[int], length: int) -> AsyncIterator[int]:
        text = " ".join(map(str, prompt[:_NUMBERS_IN_A_MESSAGE]))
        body = api.body(text, length) | {"ignore_eos": True, "stream": True}
        with_usage = b""
        async with session.post(api.path, json=body) as response:
            response.raise_for_status()
            async for line in response.content:
                if b'"usage":{' in line:
                    with_usage = line
                elif line.startswith(b"data: {") and b'"delta":' in line:
                    yield 0
        yield api.count(json.loads(with_usage.removeprefix(b"data: ")))

    apis: dict[str, Api] = {"gRPC": over_grpc, "HTTP": over_http}
    apis |= {name: partial(over_chat_api, api) for name, api in _CHAT_APIS.items()}
    tune_gc()  # Or a full collection in this client would count as a gap of 100 ms in every stream.
    results: dict[tuple[str, int], list[_Round]] = {}
    async with aiohttp.ClientSession(cluster.url, connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(rounds):
            for name, api in apis.items():
                for streams in stream_counts:
                    result = await _run(cluster, api, streams, vocabulary, seconds)
                    results.setdefault((name, streams), []).append(result)
                    print(f"{name}, {streams} streams: {result}", file=sys.stderr)

    medians = {key: _Round._make(map(median, zip(*each, strict=True))) for key, each in results.items()}
    return Report(
        caption=f"Medians of {rounds} rounds of {seconds:g} s, with steps of {STEP_SECONDS * 1000:g} ms.",
        header=[
            "API",
            "Streams",
            "Worker busy",
            "Tokens/s",
            "Median gap, ms",
            "p99 gap, ms",
            "Scheduler's cores",
        ],
        rows=[
            [name, str(streams), f"{busy:.1%}", f"{rate:,.0f}", f"{gap:.0f}", f"{p99:.0f}", f"{cores:.2f}"]
            for (name, streams), (busy, rate, gap, p99, cores) in medians.items()
        ],
        figures={
            f"{name}-{streams}": [each._asdict() for each in own] for (name, streams), own in results.items()
        },
    )


async def _run(cluster: Cluster, api: Api, streams: int, vocabulary: Sequence[int], seconds: float) -> _Round:
    gaps: list[float] = []

    async def keep_asking() -> None:
        length = random.randrange(1, OUTPUT_TOKENS.stop)  # As if it had begun earlier.
        while True:
            received, last = 0, None
            async for count in api(random.choices(vocabulary, k=PROMPT_TOKENS), length):
                now = time.perf_counter()
                if last is not None:
                    gaps.append(1000 * (now - last))
                received, last = received + count, now
            if received != length:
                raise BenchmarkError(f"a reply had {received} tokens, not {length}")
            length = random.choice(OUTPUT_TOKENS)

    scheduler = psutil.Process(cluster.members["scheduler"].process.pid)

    async def read_totals() -> list[float]:
        return [*await cluster.counters(*_COUNTERS), sum(scheduler.cpu_times()[:2]), time.perf_counter()]

    clients = [asyncio.create_task(keep_asking()) for _ in range(streams)]
    try:
        await asyncio.sleep(seconds / 3)
        before = await read_totals()
        gaps.clear()
        await asyncio.sleep(seconds)
        after = await read_totals()
    finally:
        for client in clients:
            client.cancel()
        outcomes = await asyncio.gather(*clients, return_exceptions=True)
    if errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]:
        raise BenchmarkError(f"a stream failed: {errors[0]!r}")
    steps, tokens, cpu_seconds, elapsed = (now - then for now, then in zip(after, before, strict=True))
    p99 = quantiles(gaps, n=100, method="inclusive")[-1]
    return _Round(steps * STEP_SECONDS / elapsed, tokens / elapsed, median(gaps), p99, cpu_seconds / elapsed)
