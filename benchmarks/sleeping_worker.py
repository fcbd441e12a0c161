"""A worker whose device only takes time: `python -m benchmarks.sleeping_worker MODEL --grpc-port=PORT`."""

import argparse
import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import uvloop

from benchmarks.workloads import read_vocabulary
from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_common import model_files
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_common.rpc import UNLIMITED, RpcServer
from tercet_common.settings import ModelSource

STEP_SECONDS = 0.010

_STRIDE = 7919  # A prime, so that the tokens run through the whole vocabulary.


def worker_info(folder: Path, max_num_seqs: int) -> worker_pb2.WorkerInfo:
    """With a TPU worker's budget of tokens, the CPU's small blocks, and a pool that never runs short."""
    return worker_pb2.WorkerInfo(
        protocol_version=PROTOCOL_VERSION,
        tokenizer_fingerprint=model_files.tokenizer_fingerprint(folder),
        role=worker_pb2.WORKER_ROLE_BOTH,
        architecture="Sleeping",
        platform="no device",
        vocab_size=model_files.read_json(folder / "config.json")["vocab_size"],
        max_model_len=8192,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=2048,
        max_steps_in_flight=2,
        block_pools=[worker_pb2.BlockPool(num_blocks=65536)],
        cache_groups=[worker_pb2.CacheGroup(block_size_tokens=16, dtype="float16")],
    )


class Answers:
    """The results of one stream's plans, with arbitrary tokens."""

    def __init__(self, vocabulary: Sequence[int]) -> None:
        size = len(vocabulary)
        self._tokens = (vocabulary[index % size] for index in itertools.count(step=_STRIDE))
        self._epochs: dict[int, int] = {}
        self._uncomputed: dict[int, int] = {}

    def to(self, plan: worker_pb2.Plan) -> worker_pb2.StepResponse:
        for sequence_id in plan.removed_sequence_ids:
            del self._epochs[sequence_id], self._uncomputed[sequence_id]
        for added in plan.added:
            self._epochs[added.sequence_id] = added.epoch
            self._uncomputed[added.sequence_id] = len(added.token_ids) - added.num_computed_tokens
        sequence_ids, num_sampled = list(plan.sequence_ids), []
        for sequence_id, num_tokens in zip(sequence_ids, plan.num_tokens, strict=True):
            left = self._uncomputed[sequence_id] - num_tokens
            self._uncomputed[sequence_id] = left or 1
            num_sampled.append(0 if left else 1)
        result = worker_pb2.Result(
            step_id=plan.step_id,
            sequence_ids=sequence_ids,
            epochs=[self._epochs[sequence_id] for sequence_id in sequence_ids],
            num_sampled=num_sampled,
            token_ids=itertools.islice(self._tokens, sum(num_sampled)),
        )
        return worker_pb2.StepResponse(result=result)


class _Servicer(worker_pb2_grpc.WorkerServiceServicer):
    """As on an accelerator, a step begins once its plan has come and the step before it has ended."""

    def __init__(self, folder: Path) -> None:
        self._info = worker_info(folder, max_num_seqs=1024)
        self._vocabulary = read_vocabulary(folder)

    async def Step(
        self, request_iterator: AsyncIterator[worker_pb2.StepRequest], context: Any
    ) -> AsyncIterator[worker_pb2.StepResponse]:
        hello = (await anext(request_iterator)).hello
        self._info.protocol_version = hello.protocol_version  # An older scheduler can be measured too.
        yield worker_pb2.StepResponse(info=self._info)
        running: asyncio.Queue[tuple[float, worker_pb2.StepResponse]] = asyncio.Queue()

        async def start_steps() -> None:
            answers, end = Answers(self._vocabulary), 0.0
            async for request in request_iterator:
                end = max(end, time.perf_counter()) + STEP_SECONDS
                running.put_nowait((end, answers.to(request.plan)))

        reader = asyncio.create_task(start_steps())
        try:
            while not reader.done():
                try:
                    end, response = await asyncio.wait_for(running.get(), hello.heartbeat_interval_ms / 1000)
                except TimeoutError:
                    end, response = 0, worker_pb2.StepResponse(heartbeat=worker_pb2.Heartbeat())
                await asyncio.to_thread(time.sleep, max(0, end - time.perf_counter()))  # Never ends early.
                yield response
        finally:
            reader.cancel()

    def Profile(self, request: worker_pb2.ProfileRequest, context: Any) -> Any:
        raise NotImplementedError("there is no device to trace")


async def _serve(model: str, port: int) -> None:
    rpc = RpcServer("127.0.0.1", port, [], max_request_bytes=UNLIMITED)
    servicer = _Servicer(model_files.fetch(ModelSource(model=model), weights=False))
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(servicer, rpc.server)
    await rpc.start()
    await rpc.set_serving(True)
    await rpc.server.wait_for_termination()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--grpc-port", type=int, required=True)
    arguments = parser.parse_args()
    uvloop.run(_serve(arguments.model, arguments.grpc_port))
