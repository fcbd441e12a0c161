"""Whom a worker and a drafter obey, and whom their callers believe."""

import asyncio
import contextlib
import shutil
import subprocess

import grpc
import pytest

from tercet.v1 import drafter_pb2, drafter_pb2_grpc, worker_pb2_grpc
from tercet_cli.dispatch import run_command
from tercet_common import model_files
from tercet_common.cell_credentials import CellCredentials
from tercet_common.lifecycle import bind_role_server
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_drafter.ngram import NgramMethod
from tercet_drafter.servicer import Drafter, DrafterServicer
from tercet_worker.servicer import WorkerServicer
from tercet_worker.spec_decode.remote_link import RemoteLink
from tests.security.calls import HEALTH, bearer, code_of, reflected_methods
from tests.support.endpoints import MODEL, wait_until
from tests.support.fake_cell import cell_of, text_folder
from tests.support.fake_worker import FakeWorker, worker_info
from tests.support.processes import TERCET

SERVICES = {"worker": "tercet.v1.WorkerService", "drafter": "tercet.v1.DrafterService"}


def bind(role, **settings):
    return bind_role_server(
        role, SERVICES[role], WorkerSettings(source=ModelSource(model=""), grpc_port=0, **settings)
    )


@contextlib.asynccontextmanager
async def running(role, **settings):
    rpc = bind(role, **settings)
    if role == "worker":
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(WorkerServicer(), rpc.server)
    else:
        servicer = DrafterServicer()
        servicer.open(Drafter(NgramMethod(1, 2), "t"))
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(servicer, rpc.server)
    await rpc.start()
    try:
        yield rpc.address
    finally:
        await rpc.stop(0)


def posing(cell, role, *, trusting, tmp_path):
    """A folder with one cell's certificate, and another's authority."""
    folder = shutil.copytree(cell / role, tmp_path / "posing")
    shutil.copy(trusting / "ca.crt", folder)
    return str(folder)


@pytest.mark.parametrize(("role", "caller"), [("worker", "scheduler"), ("drafter", "worker")])
async def test_every_call_but_health_needs_the_key_and_the_right_certificate(
    role, caller, ours, theirs, tmp_path
):
    def channel_as(folder):
        return CellCredentials.read(None, folder and str(folder)).open_channel(grpc, address, role, [])

    def check():
        refusals = {
            (ours / caller, None): grpc.StatusCode.UNAUTHENTICATED,
            (ours / caller, "wrong"): grpc.StatusCode.UNAUTHENTICATED,
            (ours / "drafter", "key"): grpc.StatusCode.PERMISSION_DENIED,
            (posing(theirs, caller, trusting=ours, tmp_path=tmp_path), "key"): grpc.StatusCode.UNAVAILABLE,
            (None, "key"): grpc.StatusCode.UNAVAILABLE,
        }
        with channel_as(ours / caller) as channel:
            methods = [each for each in reflected_methods(channel, "key") if not each.startswith(HEALTH)]
            assert any(SERVICES[role] in each for each in methods)
            assert all(code_of(channel, each, bearer("key")) not in refusals.values() for each in methods)
        for (folder, key), code in refusals.items():
            with channel_as(folder) as channel:
                assert {code_of(channel, each, key and bearer(key)) for each in methods} == {code}

    async with running(role, cell_key="key", cell_tls_dir=str(ours / role)) as address:
        await asyncio.to_thread(check)


class GuardedWorker(FakeWorker):
    def __init__(self, **settings):
        fingerprint = model_files.tokenizer_fingerprint(text_folder(MODEL))
        super().__init__(worker_info(tokenizer_fingerprint=fingerprint))
        self._settings = settings

    def bind(self, port):
        return bind("worker", **self._settings)


def test_a_scheduler_takes_only_the_workers_of_its_cell(ours, theirs, tmp_path):
    workers = [
        GuardedWorker(cell_key="key", cell_tls_dir=str(ours / "worker")),
        GuardedWorker(cell_key="other", cell_tls_dir=str(ours / "worker")),
        GuardedWorker(cell_key="key", cell_tls_dir=str(ours / "drafter")),
        GuardedWorker(
            cell_key="key", cell_tls_dir=posing(theirs, "worker", trusting=ours, tmp_path=tmp_path)
        ),
        GuardedWorker(cell_key="key"),
    ]
    causes = ["--cell-key is missing or wrong", "Hostname Verification", "CERTIFICATE_VERIFY_FAILED", "SSL"]
    with cell_of(workers, num_live=1, cell_key="key", cell_tls_dir=str(ours / "scheduler")) as cell:

        def all_are_explained():
            details = {each.address: each.detail for each in cell.status().workers if not each.live}
            return all(
                cause in details[each.address] for each, cause in zip(workers[1:], causes, strict=True)
            )

        wait_until(all_are_explained)
        assert [each.address for each in cell.status().workers if each.live] == [workers[0].address]


@pytest.mark.parametrize(("folder", "detail"), [("drafter", "ngram"), ("scheduler", "Hostname Verification")])
async def test_a_worker_takes_drafts_only_from_a_drafter(folder, detail, ours):
    target = drafter_pb2.Target(
        protocol_version=PROTOCOL_VERSION,
        tokenizer_fingerprint="t",
        vocab_size=9,
        hidden_size=9,
        max_model_len=9,
        max_num_seqs=1,
    )
    async with running("drafter", cell_key="key", cell_tls_dir=str(ours / folder)) as address:
        link = RemoteLink(address, target, CellCredentials.read("key", str(ours / "worker")))
        linking = asyncio.create_task(link.keep_open())
        await asyncio.to_thread(wait_until, lambda: detail in link.detail)
        assert (link.session is not None) == (folder == "drafter")
        linking.cancel()


async def test_probes_need_no_certificate_and_tell_live_from_ready(ours, caplog):
    caplog.set_level("INFO")
    async with running("worker", cell_key="key", cell_tls_dir=str(ours / "worker"), probe_port=0):
        probes = caplog.messages[-1].split()[-1]
        assert (
            await asyncio.to_thread(run_command, ["health", "--address", probes, "--live"], lambda: None) == 0
        )
        assert await asyncio.to_thread(run_command, ["health", "--address", probes], lambda: None) == 1
        with grpc.insecure_channel(probes) as channel:
            step = f"/{SERVICES['worker']}/Step"
            assert (
                await asyncio.to_thread(code_of, channel, step, bearer("key"))
                == grpc.StatusCode.UNIMPLEMENTED
            )


@pytest.mark.parametrize("key", ["", "key"])
def test_listening_beyond_loopback_with_no_key_gives_a_warning(key, tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("it needs a network namespace")
    (tmp_path / "config.json").write_text("{}")
    drafter = [*TERCET, "drafter", tmp_path, "--speculative=ngram", "--host=0.0.0.0"]
    command = [*isolated, "env", f"TERCET_CELL_KEY={key}", *drafter]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().startswith("gRPC: ")
        process.terminate()
        assert ("beyond loopback" in process.stderr.read()) == (not key)
