"""A cell whose roles are this process's own children, so that it can signal and restart them."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress

import grpc

from benchmarks.errors import BenchmarkError
from benchmarks.metrics import read_counters
from tercet.v1 import inference_pb2 as pb
from tercet.v1.inference_pb2_grpc import InferenceServiceStub
from tercet_common.rpc import is_serving, open_channel

TERCET = (sys.executable, "-m", "tercet_cli")

_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 900
_EXIT_SECONDS = 120
_SETTLE_POLLS = 240
_HELD = (
    "tercet_kv_blocks_used",
    "tercet_kv_staging_blocks_used",
    "tercet_queued_sequences",
    "tercet_client_memory_bytes",
    "tercet_requests_running",
    "tercet_requests_waiting",
)


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def bearer(api_key: str) -> tuple[tuple[str, str], ...]:
    """As HTTP headers or gRPC metadata."""
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


async def poll(is_done: Callable[[], Awaitable[bool]], failure: str, interval: float = _POLL_SECONDS) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not await is_done():
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{failure} within {_PATIENCE_SECONDS} s")
        await asyncio.sleep(interval)


class RoleProcess:
    def __init__(self, command: Sequence[str], port: int) -> None:
        self.address = f"127.0.0.1:{port}"
        self._command = [*command, f"--grpc-port={port}"]
        self.process = subprocess.Popen(self._command, stdout=sys.stderr)

    def restart(self) -> None:
        self.close()
        self.process = subprocess.Popen(self._command, stdout=sys.stderr)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(
        self, members: dict[str, RoleProcess], channel: grpc.aio.Channel, url: str, api_key: str = ""
    ) -> None:
        self.members = members
        self.channel = channel
        self.stub = InferenceServiceStub(channel)
        self.url = url
        self._authorization = bearer(api_key)

    async def status(self) -> pb.GetStatusResponse:
        return await self.stub.GetStatus(pb.GetStatusRequest(), metadata=self._authorization)

    async def counters(self, *names: str) -> list[int]:
        return await read_counters(self.url, *names, headers=self._authorization)

    async def wait_live(self, *names: str) -> None:
        """Until those members serve, and the scheduler has those of them that are workers."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for name in ("scheduler", *names):
            while not await self._is_live(name):
                if (code := self.members[name].process.poll()) is not None:
                    raise BenchmarkError(f"{name} exited with status {code}")
                if time.monotonic() > deadline:
                    raise BenchmarkError(f"{name} was not live within {_PATIENCE_SECONDS} s")
                await asyncio.sleep(_POLL_SECONDS)

    async def restart(self, name: str, number: signal.Signals) -> None:
        member = self.members[name]
        member.process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(member.process.wait, _EXIT_SECONDS)
        if number is signal.SIGTERM and (code := member.process.poll()) != 0:
            raise BenchmarkError(f"after SIGTERM, the exit status of {name} was {code}")
        member.restart()

    async def wait_until_nothing_is_held(self) -> None:
        """Fails unless every KV block, all staging room, every place in the queue and all memory return."""
        for _ in range(_SETTLE_POLLS):
            values = await self.counters(*_HELD)
            if not (held := {name: value for name, value in zip(_HELD, values, strict=True) if value}):
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise BenchmarkError(f"after the last reply, these stayed above 0: {held}")

    async def _is_live(self, name: str) -> bool:
        address = self.members[name].address
        with suppress(grpc.aio.AioRpcError):
            workers = {worker.address: worker for worker in (await self.status()).workers}
            is_joined = address not in workers or (workers[address].live and not workers[address].draining)
            return name == "scheduler" or (is_joined and await asyncio.to_thread(is_serving, address))
        return False


@asynccontextmanager
async def run_cluster(
    scheduler: Sequence[str],
    workers: Mapping[str, Sequence[str]],
    drafter: Sequence[str] = (),
    api_keys: Sequence[str] = (),
) -> AsyncIterator[Cluster]:
    """Takes each role's command, less its ports and addresses, and yields once all are live."""
    commands = {**workers, "drafter": drafter} if drafter else workers
    http_port, grpc_port, *ports = free_ports(2 + len(commands))
    with ExitStack() as stack:
        members = {
            name: stack.enter_context(closing(RoleProcess(command, port)))
            for (name, command), port in zip(commands.items(), ports, strict=True)
        }
        flags = [f"--port={http_port}", "--worker-addresses", *(members[name].address for name in workers)]
        if drafter:
            flags.append(f"--drafter-addresses={members['drafter'].address}")
        flags += [f"--api-key={key}" for key in api_keys]
        members["scheduler"] = stack.enter_context(closing(RoleProcess([*scheduler, *flags], grpc_port)))
        async with open_channel(members["scheduler"].address) as channel:
            cluster = Cluster(members, channel, f"http://127.0.0.1:{http_port}", *api_keys[:1])
            await cluster.wait_live(*commands)
            yield cluster
