"""Checks what can fail quickly, fetches the model, and then runs the cell."""

import logging
import os
import secrets
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli.cell.child_commands import drafter_spec, scheduler_spec, worker_specs
from tercet_cli.cell.draft_devices import settle_draft_devices
from tercet_cli.cell.front_count import settle_front_count
from tercet_cli.cell.host_tiers import check_host_tiers
from tercet_cli.cell.supervised_process import RestartPolicy
from tercet_cli.cell.supervisor import STOP_SIGNALS, Supervisor
from tercet_cli.cell_keys import saved_key
from tercet_cli.extras import require_extra
from tercet_cli.listen_addresses import print_addresses, reachable
from tercet_cli.roles import model_source
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.settings import SchedulerSettings
from tercet_common.tls_certificates import Certificates

logger = logging.getLogger(__name__)


def serve(values: Values) -> int:
    source = model_source(values)
    require_extra("serve")
    # Until there are children there is nothing to shut down, and an exception would wait for downloads.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    from tercet_common import model_files

    settings = from_values(SchedulerSettings, values, source=source, worker_addresses=())
    _check_ports(settings)
    Certificates.read(settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs)
    makes_key = "cell_key" not in values
    if makes_key:  # With no key, the host's other users could drive the workers.
        values = values | {"cell_key": secrets.token_urlsafe()}
    values = settle_draft_devices(values, os.environ)
    values = settle_front_count(values, os.environ)
    workers = worker_specs(values, os.environ)
    check_host_tiers(values, len(workers))
    model_files.fetch(source, weights=values.get("load_format") != "dummy")
    if "draft_model" in values:
        model_files.fetch_draft_model(values["draft_model"], source, weights=True)
    for module in settings.lora_modules:
        model_files.fetch_adapter(module.path, source.download_dir)
    needs_drafter = "speculative" in values and values.get("draft_devices") != "worker"
    drafters = [drafter_spec(values, os.environ)] if needs_drafter else []
    logger.info("starting %d worker%s for %s", len(workers), "s" * (len(workers) > 1), source.model)
    shutdown_seconds = settings.shutdown_delay + settings.shutdown_timeout
    with _private_socket(values) as socket_flag, ExitStack() as while_serving:

        def on_ready(addresses: dict[str, str], status: pb.GetStatusResponse) -> None:
            if makes_key:
                worker_addresses = [worker.address for worker in status.workers]
                while_serving.enter_context(saved_key(values["cell_key"], worker_addresses))
            announce(addresses, status, tls=bool(socket_flag))

        def connect(address: str) -> tercet.Client:
            target = f"unix:{socket_flag['grpc_socket']}" if socket_flag else address
            return tercet.Client(target, timeout=1, api_key=next(iter(settings.api_key), None))

        supervisor = Supervisor(shutdown_seconds, RestartPolicy(), connect)
        scheduler = partial(scheduler_spec, values | socket_flag, os.environ)
        return supervisor.run(workers, drafters, scheduler, on_ready)


@contextmanager
def _private_socket(values: Values) -> Iterator[Values]:
    """Yields a --grpc-socket if the cell uses TLS, since this process may have no client certificate."""
    if "ssl_certfile" not in values:
        yield {}
        return
    with tempfile.TemporaryDirectory(prefix="tercet-") as private:
        yield {"grpc_socket": f"{private}/grpc"}


def _check_ports(settings: SchedulerSettings) -> None:
    """Fails if a port is in use, which the scheduler would find out only after the download."""
    from tercet_common.rpc import listen

    with listen(settings.host, settings.port, "--port"):
        listen(settings.host, settings.grpc_port, "--grpc-port").close()


def announce(addresses: dict[str, str], status: pb.GetStatusResponse, tls: bool = False) -> None:
    kernels = "; ".join(dict.fromkeys(worker.detail for worker in status.workers))
    print(f"Serving {status.model} on {kernels}")
    print_addresses(http=addresses["HTTP"], grpc=addresses["gRPC"], tls=tls)
    print(f"Try:  {shlex.join(_example_command(addresses, status.task, tls))}", flush=True)


def _example_command(addresses: dict[str, str], task: str, tls: bool) -> list[str]:
    if route := {"embed": "/v1/embeddings", "classify": "/classify"}.get(task):
        url = f"http{'s' * tls}://{reachable(addresses['HTTP'])}{route}"
        return ["curl", url, "-d", '{"input": "Why is the sky blue?"}']
    # By its full path, since the environment that runs the cell is often not on the user's PATH.
    script = Path(sys.executable).with_name("tercet")
    program = [str(script)] if script.is_file() else [sys.executable, "-m", "tercet_cli"]
    address = reachable(addresses["gRPC"])
    return [*program, "generate", "Why is the sky blue?", "--address", address, *["--tls"] * tls]
