"""What a token costs the scheduler as its queue, its streams or their contexts grow tenfold.

The scheduler's own parts run in this process, with no transport, and each plan is answered at once.
Replies are not streamed, since many streams would share their messages and so look cheaper.
"""

import asyncio
import gc
import random
import time
import tracemalloc
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from benchmarks.sleeping_worker import Answers, worker_info
from benchmarks.turns import rotations
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.masks import MaskMaker
from tercet_scheduler.engine.roster import Roster
from tercet_scheduler.service import Service
from tercet_serving.garbage import tune_collector
from tercet_serving.settings import ModelSource, SchedulerSettings

_WORKER = "worker"


@dataclass(frozen=True)
class Load:
    """All requests arrive at once. Half of a context is prompt, and half is output."""

    queue: int = 128
    streams: int = 24
    context: int = 256

    @property
    def num_tokens(self) -> int:
        return (self.streams + self.queue) * self.context


async def measure_scaling(folder: Path, base: Load, vocabulary: Sequence[int], rounds: int) -> Report:
    loads = {"base": base} | {
        f"10× {name}": replace(base, **{name: 10 * n}) for name, n in asdict(base).items()
    }
    tune_collector()
    seconds: dict[str, list[float]] = {name: [] for name in loads}
    for _, order in rotations(list(loads), rounds):
        for name in order:
            seconds[name].append((await _serve(folder, loads[name], vocabulary, traced=False))[0])
    microseconds = {name: 1e6 * median(seconds[name]) / load.num_tokens for name, load in loads.items()}
    memory = {
        name: (await _serve(folder, load, vocabulary, traced=True))[1] / load.num_tokens
        for name, load in loads.items()
    }
    return Report(
        caption=f"For each prompt or output token. Time is a median of {rounds} rounds, and memory a peak.",
        header=["Load", "Queue", "Streams", "Context", "CPU µs", "To base", "Bytes", "To base"],
        rows=[
            [
                name,
                *(f"{size:,}" for size in asdict(load).values()),
                f"{microseconds[name]:.1f}",
                f"{microseconds[name] / microseconds['base']:.2f}×",
                f"{memory[name]:.0f}",
                f"{memory[name] / memory['base']:.2f}×",
            ]
            for name, load in loads.items()
        ],
        figures={"cpu_microseconds_per_token": microseconds, "bytes_per_token": memory},
    )


async def _serve(folder: Path, load: Load, vocabulary: Sequence[int], *, traced: bool) -> tuple[float, int]:
    """The CPU seconds that the load takes and, if traced, the most that it adds to Python's heap."""
    length = load.context // 2
    prompts = [
        pb.TokenIds(ids=random.choices(vocabulary, k=length)) for _ in range(load.streams + load.queue)
    ]

    async def read(prompt: pb.TokenIds) -> None:
        request = pb.GenerateRequest(
            prompts=[pb.Prompt(token_ids=prompt)], max_tokens=length, ignore_eos=True
        )
        with await service.generate(request) as generation:
            (await generation.collect()).SerializeToString()
            if generation.usage.completion_tokens != length:
                raise BenchmarkError(f"a reply had {generation.usage.completion_tokens} tokens, not {length}")

    async with _scheduler(folder, load.streams, vocabulary) as service:
        gc.collect()
        if traced:
            tracemalloc.start()
        started = time.process_time()
        await asyncio.gather(*map(read, prompts))
        seconds, (_, peak_bytes) = time.process_time() - started, tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return seconds, peak_bytes


@asynccontextmanager
async def _scheduler(folder: Path, streams: int, vocabulary: Sequence[int]) -> AsyncIterator[Service]:
    settings = SchedulerSettings(source=ModelSource(model=str(folder)), worker_addresses=())
    info = worker_info(folder, streams)
    engine = Engine(Cell(), Roster((), info.tokenizer_fingerprint), MaskMaker(), settings)
    service = Service(engine, folder, settings)
    engine.attach(_WORKER, info)

    async def answer_plans() -> None:
        answers, loop = Answers(vocabulary), asyncio.get_running_loop()
        async for request in engine.outgoing(_WORKER):
            loop.call_soon(engine.receive, _WORKER, answers.to(request.plan))

    async with asyncio.TaskGroup() as tasks:
        worker = tasks.create_task(answer_plans())
        yield service
        worker.cancel()
