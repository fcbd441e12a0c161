"""The real `tercet scheduler` with fronts in processes of their own, before a worker that only sleeps."""

import itertools
import re
import signal
import socket
import ssl
import sys
from contextlib import closing, contextmanager

import grpc
import httpx
import psutil
import pytest

from benchmarks.cluster import RoleProcess, free_ports
from tercet.v1 import inference_pb2 as pb
from tercet.v1.inference_pb2_grpc import InferenceServiceStub
from tercet_common.errors import StartupError
from tercet_common.rpc import is_serving, listen, reserve_port
from tests.engine.requests import request, tokens
from tests.support.certificates import cell_certificates
from tests.support.endpoints import MODEL, Endpoints, wait_until
from tests.support.fake_cell import FakeCell
from tests.support.processes import START_SECONDS, tercet

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


@pytest.fixture(scope="module")
def worker():
    command = (sys.executable, "-m", "benchmarks.sleeping_worker", MODEL)
    with closing(RoleProcess(command, free_ports(1)[0])) as worker:
        yield worker.address


class Cell(Endpoints):
    sample = FakeCell.sample

    def __init__(self, command):
        super().__init__(command.wait_for(r"HTTP: https?://(\S+)")[1], command.wait_for(r"gRPC: (\S+)")[1])
        self.command = command

    def sequences(self):
        return {each.pid: each.sequences for each in self.fresh().status().fronts}

    def fresh(self):
        """Its channel has a new connection, which any front may get."""
        self.channel.close()
        self.channel = grpc.insecure_channel(self.grpc_address, OWN_CONNECTION)
        self.stub = InferenceServiceStub(self.channel)
        return self

    def stream_at_each_front(self, max_tokens=8000):
        """Returns a stream that has begun, by the pid of its front."""
        streams = {}
        while len(streams) < 2:
            channel = grpc.insecure_channel(self.grpc_address, OWN_CONNECTION)
            asked = pb.StreamGenerateRequest(request=request(max_tokens=max_tokens, ignore_eos=True))
            stream = InferenceServiceStub(channel).StreamGenerate(asked, timeout=300)
            stream.own_channel, stream.first = channel, next(stream)
            counts = wait_until(
                lambda: sum((found := self.sequences()).values()) == len(streams) + 1 and found
            )
            if pid := next((pid for pid, count in counts.items() if count and pid not in streams), None):
                streams[pid] = stream
            else:
                stream.cancel()
                wait_until(lambda: sum(self.sequences().values()) == len(streams))
        return streams


@contextmanager
def scheduler(worker, *flags):
    ports = "--port=0", "--grpc-port=0", f"--worker-addresses={worker}"
    with tercet("scheduler", MODEL, "-asc", "2", *ports, *flags) as command:
        yield Cell(command)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_port_that_fronts_share_is_closed_to_another_cell_even_while_none_listens():
    with reserve_port("127.0.0.1", 0, "--grpc-port") as holder:
        port = holder.getsockname()[1]
        for take in (listen, reserve_port):
            with pytest.raises(StartupError, match="in use"):
                take("127.0.0.1", port, "--grpc-port")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    listen("127.0.0.1", port, "--grpc-port").close()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_front_costs_only_its_own_streams_and_is_replaced(worker, fault):
    with scheduler(worker, "--front-timeout=5") as cell:
        wait_until(lambda: cell.status().ready, START_SECONDS)
        (lost, broken), (kept, spared) = cell.stream_at_each_front().items()
        assert all(re.search(rf"front-\d\[{pid}\] listens at", cell.command.output) for pid in (lost, kept))
        counted = cell.sample("tercet_time_to_first_token_seconds_count")
        psutil.Process(lost).send_signal(fault)
        with pytest.raises(grpc.RpcError) as raised:
            list(broken)
        assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
        wait_until(lambda: cell.sample("tercet_fronts_lost_total") == 1)
        assert cell.sample("tercet_time_to_first_token_seconds_count") == counted >= 2
        assert cell.sample("tercet_requests_running") == cell.sample("tercet_queued_sequences") == 1
        cell.command.wait_for(r"front-\d\[\d+\] is back")
        pids = cell.sequences()
        assert len(pids) == 2 and pids[kept] == 1 and lost not in pids
        assert tokens(itertools.islice(spared, 3)) and spared.is_active()
        spared.cancel()
        cell.wait_idle()
        wait_until(lambda: not cell.sample("tercet_client_memory_bytes"))

        fronts = list(map(psutil.Process, pids))
        fronts[0].suspend()
        cell.command.process.kill()
        wait_until(lambda: all(map(is_gone, fronts)))


@pytest.mark.slow
def test_sigterm_drains_one_front_or_the_whole_cell(worker):
    (probe_port,) = free_ports(1)
    with scheduler(worker, f"--probe-port={probe_port}", "--shutdown-timeout=300") as cell:
        wait_until(lambda: is_serving(f"127.0.0.1:{probe_port}"), START_SECONDS)
        (leaving, finishing), (_, other) = cell.stream_at_each_front().items()
        psutil.Process(leaving).terminate()
        cell.command.wait_for(rf"front-\d\[{leaving}\] stopping")
        body = {"prompt": [1], "max_tokens": 1}
        assert {
            httpx.post(f"{cell.http_url}/v1/completions", json=body, trust_env=False).status_code
            for _ in range(8)
        } == {200}
        assert finishing.is_active()
        finishing.cancel()
        other.cancel()
        cell.command.wait_for(r"front-\d\[\d+\] is back")
        cell.fresh().wait_idle()

        streams = cell.stream_at_each_front(max_tokens=1000).values()
        cell.command.process.terminate()
        wait_until(lambda: not is_serving(f"127.0.0.1:{probe_port}"))
        assert [len(tokens([each.first, *each])) for each in streams] == [1000, 1000]
        assert cell.command.process.wait(60) == 0
        assert "was lost" not in cell.command.output and "Traceback" not in cell.command.output


@pytest.mark.slow
def test_fronts_speak_tls_and_a_second_cell_cannot_take_their_ports(worker, tmp_path):
    folder = cell_certificates(tmp_path)
    with scheduler(worker, f"--ssl-certfile={folder}/front.crt", f"--ssl-keyfile={folder}/front.key") as cell:
        url, trusting = (
            cell.http_url.replace("http:", "https:"),
            ssl.create_default_context(cafile=folder / "ca.crt"),
        )
        wait_until(
            lambda: httpx.get(f"{url}/health", verify=trusting, trust_env=False).is_success, START_SECONDS
        )
        credentials = grpc.ssl_channel_credentials((folder / "ca.crt").read_bytes())
        with grpc.secure_channel(cell.grpc_address, credentials) as channel:
            assert len(InferenceServiceStub(channel).GetStatus(pb.GetStatusRequest(), timeout=60).fronts) == 2
        taken = f"--grpc-port={cell.grpc_address.rpartition(':')[2]}"
        with tercet(
            "scheduler", MODEL, "-asc", "2", "--port=0", taken, f"--worker-addresses={worker}"
        ) as second:
            assert second.process.wait(START_SECONDS) == 3
            assert "Choose another --host or --grpc-port" in second.output


@pytest.mark.slow
def test_a_scheduler_with_no_front_serves_through_one_that_joins(worker, monkeypatch):
    monkeypatch.setenv("TERCET_SERVED_MODEL_NAME", "shared")
    monkeypatch.setenv("TERCET_CELL_KEY", "secret")
    (port,) = free_ports(1)
    with (
        tercet("front", MODEL, "--port=0", "--grpc-port=0", f"--scheduler-address=127.0.0.1:{port}") as front,
        tercet(
            "scheduler", MODEL, "-asc", "0", f"--front-port={port}", f"--worker-addresses={worker}"
        ) as engine,
    ):
        cell = Cell(front)
        wait_until(lambda: is_serving(cell.grpc_address), START_SECONDS)
        assert cell.stub.Generate(request(max_tokens=3)).model == "shared"
        assert "HTTP:" not in engine.output
        engine.process.kill()
        wait_until(lambda: not is_serving(cell.grpc_address))
        front.process.terminate()
        assert front.process.wait(60) == 0


@pytest.mark.slow
def test_ctrl_c_while_the_fronts_start_leaves_no_process(worker):
    flags = "--port=0", "--grpc-port=0", f"--worker-addresses={worker}"
    with tercet("scheduler", MODEL, "-asc", "2", *flags) as command:
        children = psutil.Process(command.process.pid).children
        fronts = wait_until(lambda: len(found := children()) == 2 and found, START_SECONDS)
        command.process.send_signal(signal.SIGINT)
        assert command.process.wait(60) == 0
        assert all(map(is_gone, fronts)) and "Traceback" not in command.output


@pytest.mark.slow
def test_a_front_that_cannot_start_stops_its_scheduler(worker, tmp_path):
    flags = "--port=0", "--grpc-port=0", f"--worker-addresses={worker}", f"--ssl-certfile={tmp_path}/missing"
    with tercet("scheduler", MODEL, "-asc", "2", *flags) as command:
        assert command.process.wait(START_SECONDS) == 3
        assert "cannot use the certificate" in command.output and "Traceback" not in command.output
