"""Tracing a worker while it serves."""

import asyncio
import sys

import grpc
import pytest
from jax.profiler import ProfileData

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tests.worker.cases import OPTIONS, PROMPT, expected_output, sequence_with, tokens_of


def trace(worker, duration_ms):
    request = worker_pb2.ProfileRequest(duration_ms=duration_ms)
    return worker_pb2_grpc.WorkerServiceStub(worker.channel).Profile(request)


async def test_the_command_saves_a_trace_of_steps_that_go_on_unchanged(worker, client, tmp_path):
    flags = [f"--worker-address={worker.address}", "--seconds=1", f"--output-dir={tmp_path}"]
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tercet_cli", "profile", *flags, stdout=asyncio.subprocess.PIPE
    )
    expected, epoch = expected_output(PROMPT, 4, OPTIONS[0]), 0
    while command.returncode is None:
        added, removed = [sequence_with(1, PROMPT, OPTIONS[0], epoch=epoch)], [1] if epoch else []
        first = await client.step({1: len(PROMPT)}, added=added, removed=removed)
        assert tokens_of([first, *await client.decode([1], 3)])[1] == expected
        epoch += 1
        await asyncio.sleep(0.02)

    assert command.returncode == 0
    saved = ProfileData.from_file((await command.stdout.read()).decode().strip())
    names = {event.name for plane in saved.planes for line in plane.lines for event in line.events}
    assert {"PjitFunction(jit(forward))", "PjitFunction(jit(greedy))"} <= names


@pytest.mark.parametrize("duration_ms", [0, 30_001])
async def test_a_duration_out_of_range_is_refused(worker, duration_ms):
    call = trace(worker, duration_ms)
    assert (await call.code(), "duration_ms" in await call.details()) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        True,
    )


async def test_there_is_one_trace_at_a_time_and_cancelling_ends_it(worker):
    calls = {
        asyncio.ensure_future(call.code()): call for call in (trace(worker, 30_000), trace(worker, 30_000))
    }
    (refused,), (running,) = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
    assert refused.result() == grpc.StatusCode.ALREADY_EXISTS
    calls[running].cancel()
    async with asyncio.timeout(20):
        while True:
            try:
                parts = [part.xspace async for part in trace(worker, 1)]
                break
            except grpc.aio.AioRpcError as error:
                assert error.code() == grpc.StatusCode.ALREADY_EXISTS
    assert ProfileData.from_serialized_xspace(b"".join(parts)).find_plane_with_name("/host:CPU")
