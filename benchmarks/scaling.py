"""What a token costs the scheduler as its queue, its streams or their contexts grow tenfold.

The scheduler's own parts run in this process, with no transport, and each plan is answered at once.
Replies are not streamed, since many streams would share their messages and so look cheaper.
One scheduler serves all the loads, so that what it sets up once does not make the smallest look dear.
"""

import asyncio
import gc
import random
import time
import tracemalloc
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks.errors import BenchmarkError
from benchmarks.interleaving import rotations
from benchmarks.report import Report
from benchmarks.sleeping_worker import Answers, worker_info
from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_common.garbage_collection import tune_gc
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.memory_budget import Reservation
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.tenant_shares import ONLY_TENANT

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
    scheduler = _Scheduler(folder, vocabulary)
    await scheduler.warm_up()
    tune_gc()
    seconds: dict[str, list[float]] = {name: [] for name in loads}
    for _, order in rotations(list(loads), rounds):
        for name in order:
            seconds[name].append((await scheduler.serve(loads[name], traced=False))[0])
    microseconds = {name: 1e6 * median(seconds[name]) / load.num_tokens for name, load in loads.items()}
    memory = {
        name: (await scheduler.serve(load, traced=True))[1] / load.num_tokens for name, load in loads.items()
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


class _Scheduler:
    def __init__(self, folder: Path, vocabulary: Sequence[int]) -> None:
        settings = SchedulerSettings(source=ModelSource(model=str(folder)), worker_addresses=())
        self._info = worker_info(folder, max_num_seqs=1)
        self._vocabulary = vocabulary
        workers = WorkerRegistry((), self._info.tokenizer_fingerprint)
        workers.expect(_WORKER)
        text, adapters = TextConfig(folder, settings), AdapterRegistry(settings, workers.served_model)
        grammars = GrammarMasks(text.tokenizer, text.eos_token_ids)
        self._engine = Engine(Cell(), workers, grammars, adapters.find, settings)
        self._handler = RequestHandler(self._engine, text, adapters, settings)

    async def warm_up(self) -> None:
        """Generates every token once, since the tokenizer keeps the bytes of those that it has seen."""
        length = 128
        streams = -(-len(self._vocabulary) // length)
        await self.serve(Load(queue=0, streams=streams, context=2 * length), traced=False)

    async def serve(self, load: Load, *, traced: bool) -> tuple[float, int]:
        """The CPU seconds that the load takes and, if traced, the most that it adds to Python's heap."""
        length, count = load.context // 2, load.streams + load.queue
        prompts = [pb.TokenIds(ids=random.choices(self._vocabulary, k=length)) for _ in range(count)]
        self._info.max_num_seqs = load.streams
        capacity = self._engine.read_handshake(self._info)
        self._engine.attach(_WORKER, self._info, capacity)  # Anew, so that its prefix index is empty.
        async with asyncio.TaskGroup() as tasks:
            worker = tasks.create_task(self._answer_plans())
            gc.collect()
            if traced:
                tracemalloc.start()
            started = time.process_time()
            await asyncio.gather(*(self._read(prompt, length) for prompt in prompts))
            seconds, (_, peak_bytes) = time.process_time() - started, tracemalloc.get_traced_memory()
            tracemalloc.stop()
            self._engine.receive(
                _WORKER, worker_pb2.StepResponse(heartbeat=worker_pb2.Heartbeat(draining=True))
            )
            await worker
        self._engine.detach(_WORKER, "its load has ended", may_be_starting=False)
        return seconds, peak_bytes

    async def _read(self, prompt: pb.TokenIds, length: int) -> None:
        request = pb.GenerateRequest(
            prompts=[pb.Prompt(token_ids=prompt)], max_tokens=length, ignore_eos=True
        )
        with await self._handler.generate(
            request, Reservation(self._handler.budget, ONLY_TENANT)
        ) as generation:
            (await generation.collect()).SerializeToString()
            if generation.usage.completion_tokens != length:
                raise BenchmarkError(f"a reply had {generation.usage.completion_tokens} tokens, not {length}")

    async def _answer_plans(self) -> None:
        answers, loop = Answers(self._vocabulary), asyncio.get_running_loop()
        async for request in self._engine.outgoing(_WORKER):
            loop.call_soon(self._engine.receive, _WORKER, answers.to(request.plan))
