"""The real supervisor over small children. Each child appends what happens to it to FOLDER/events.

stand_ins.py serve FOLDER SHUTDOWN_TIMEOUT HABIT...    a worker for each habit, or for drafter:HABIT a drafter
"""

import logging
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tercet_cli import errors
from tercet_cli.addresses import print_addresses


def note(folder, event):
    with (folder / "events").open("a") as events:
        events.write(f"{event}\n")


def launch(*arguments):
    from tercet_cli.cell.child import Launch

    return Launch([sys.executable, __file__, *map(str, arguments)], os.environ)


def serve(folder, shutdown_timeout, *habits):
    from tercet_cli.cell.serve import announce
    from tercet_cli.cell.supervisor import Supervisor

    logging.basicConfig(level=logging.INFO)
    drafter = None
    if habits[-1].startswith("drafter:"):
        *habits, last = habits
        drafter = partial(launch, "drafter", folder, last.removeprefix("drafter:"))
    workers = [launch("worker", folder, habit, port) for port, habit in enumerate(habits, 1)]

    def scheduler(worker_addresses, drafter_addresses):
        note(folder, f"drafters are [{' '.join(drafter_addresses)}]")
        return launch("scheduler", folder, *worker_addresses)

    try:
        supervisor = Supervisor(float(shutdown_timeout))
        return supervisor.run(workers, drafter, scheduler, announce)
    except errors.CommandError as error:
        return str(error)


def worker(folder, habit, port):
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    note(folder, "worker started")
    if habit == "refuses":
        print("too little memory", file=sys.stderr)
        return errors.CANNOT_START
    if habit == "crashes":
        return 1
    if habit == "imports":
        time.sleep(600)
    print("a library's chatter")
    print_addresses(grpc=f"127.0.0.1:{port}")
    note(folder, f"worker got {signal.sigwait({signal.SIGTERM, signal.SIGINT}).name}")
    return 0


def drafter(folder, habit, port):
    """It loads for as long as FOLDER/head exists, and cannot start while FOLDER/broken does."""
    import grpc
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc

    servicer = health.HealthServicer()
    servicer.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
    server = grpc.server(ThreadPoolExecutor(1))
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    address = f"127.0.0.1:{server.add_insecure_port(f'127.0.0.1:{port}')}"
    server.start()
    print_addresses(grpc=address)
    if habit == "refuses" or (folder / "broken").exists():
        print("the head does not fit", file=sys.stderr)
        return errors.CANNOT_START
    while (folder / "head").exists():
        time.sleep(0.01)
    note(folder, f"drafter serves at {address}")
    servicer.set("", health_pb2.HealthCheckResponse.SERVING)
    server.wait_for_termination()
    return 0


def scheduler(folder, *addresses):
    """Its last worker is live unless FOLDER/loading exists, and it drains for as long as FOLDER/busy does."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    import grpc

    from tercet.v1 import inference_pb2 as pb
    from tercet.v1 import inference_pb2_grpc

    class Servicer(inference_pb2_grpc.InferenceServiceServicer):
        def GetStatus(self, request, context):
            workers = [pb.WorkerStatus(address=address, live=True, detail="abacus") for address in addresses]
            workers[-1].live = not (folder / "loading").exists()
            note(folder, "scheduler was asked")
            return pb.GetStatusResponse(ready=True, model="m", workers=workers)

    server = grpc.server(ThreadPoolExecutor(1))
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(Servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    note(folder, f"scheduler has {' '.join(addresses)}")
    print_addresses(http="127.0.0.1:80", grpc=f"127.0.0.1:{port}")
    note(folder, f"scheduler got {signal.sigwait({signal.SIGTERM, signal.SIGINT}).name}")
    while (folder / "busy").exists():
        time.sleep(0.01)
    note(folder, "scheduler drained")
    return 0


if __name__ == "__main__":
    role = {"serve": serve, "worker": worker, "drafter": drafter, "scheduler": scheduler}[sys.argv[1]]
    sys.exit(role(Path(sys.argv[2]), *sys.argv[3:]))
