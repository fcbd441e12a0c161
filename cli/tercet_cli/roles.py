"""`tercet scheduler`, `tercet front`, `tercet worker` and `tercet drafter`: one role, in this process."""

import os
from contextlib import nullcontext
from functools import partial

from tercet_cli.errors import UsageError
from tercet_cli.extras import require_extra
from tercet_cli.listen_addresses import print_addresses
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.settings import (
    DrafterSettings,
    FrontendSettings,
    FrontSettings,
    ModelSource,
    SchedulerSettings,
    WorkerSettings,
)


def model_source(values: Values) -> ModelSource:
    if "model" not in values:
        raise UsageError("MODEL is missing: give a name on the hub or a folder")
    return from_values(ModelSource, values)


def scheduler(values: Values) -> int:
    source = model_source(values)
    if "worker_addresses" not in values:
        raise UsageError("--worker-addresses is missing: give each worker's HOST:PORT")
    for role in ("worker", "drafter"):
        addresses = values.get(f"{role}_addresses", ())
        if len(set(addresses)) < len(addresses):
            raise UsageError(f"--{role}-addresses names a {role} twice")
    require_extra("scheduler")
    from tercet_cli.cell.front_count import settle_front_count
    from tercet_cli.cell.front_processes import FrontProcesses
    from tercet_cli.cell.supervised_process import RestartPolicy
    from tercet_scheduler.main import run

    settings = from_values(SchedulerSettings, settle_front_count(values, os.environ), source=source)
    launcher = FrontProcesses({"log_format": values.get("log_format", "text")}, RestartPolicy())
    run(settings, partial(_announce, settings), launcher)
    return 0


def front(values: Values) -> int:
    source = model_source(values)
    if "scheduler_address" not in values:
        raise UsageError("--scheduler-address is missing: give the scheduler's HOST and its --front-port")
    require_extra("scheduler")
    from tercet_scheduler.front_main import run

    settings = from_values(FrontSettings, values, source=source)
    run(settings, partial(_announce, settings))
    return 0


def _announce(settings: FrontendSettings, http: str | None, grpc: str) -> None:
    print_addresses(http=http, grpc=grpc, tls=bool(settings.ssl_certfile))


def worker(values: Values) -> int:
    source = model_source(values)
    require_extra("worker")
    from tercet_drafter import in_worker
    from tercet_runtime.tpu_host import check_whole_slice
    from tercet_worker import loading, main
    from tercet_worker.multi_host import leader

    settings = from_values(WorkerSettings, values, source=source)
    if settings.nnodes > 1:
        require_extra("ray")
        if settings.platform in ("auto", "tpu"):
            check_whole_slice(settings.nnodes)
    load_drafter = in_worker.load_drafter if settings.draft_devices == "worker" else None
    with leader.leading() if settings.nnodes > 1 else nullcontext(loading.load_replica) as load:
        main.run(settings, lambda grpc: print_addresses(grpc=grpc), partial(load, load_drafter=load_drafter))
    return 0


def drafter(values: Values) -> int:
    source = model_source(values)
    require_extra("drafter" if values["speculative"] == "ngram" else "worker")
    from tercet_drafter.main import run

    settings = from_values(DrafterSettings, values, source=source)
    run(settings, lambda grpc: print_addresses(grpc=grpc))
    return 0
