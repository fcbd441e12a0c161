"""`tercet status`."""

import sys
import time
from typing import NoReturn

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli import errors
from tercet_cli.client_commands.shared import connect, json_line
from tercet_cli.command_settings import StatusSettings
from tercet_cli.logs import one_line
from tercet_common.dataclass_flags import Values, from_values

_WATCH_SECONDS = 1
_CLEAR_SCREEN = "\x1b[H\x1b[J"


def status(values: Values) -> int:
    settings = from_values(StatusSettings, values)
    with connect(settings) as client:
        cell = client.status()
        if settings.watch:
            _watch(client, cell, as_json=settings.json)
    print(json_line(cell) if settings.json else "\n".join(map(one_line, _describe(cell))))
    return 0 if cell.ready else errors.FAILED


def _watch(client: tercet.Client, first: pb.GetStatusResponse, *, as_json: bool) -> NoReturn:
    """Prints the status each second, through restarts of the scheduler. A terminal is redrawn."""
    cell, read_at = first, time.monotonic()
    lines = [json_line(cell)] if as_json else _describe(cell)
    while True:
        opening = _CLEAR_SCREEN if sys.stdout.isatty() and not as_json else ""
        print(opening + "\n".join(map(one_line, lines)), flush=True)
        time.sleep(_WATCH_SECONDS)
        try:
            earlier, cell = cell, client.status()
        except tercet.TercetError as error:
            lines = [
                json_line(pb.GetStatusResponse(), error=error.message)
                if as_json
                else f"no answer: {error.message}"
            ]
            continue
        earlier_at, read_at = read_at, time.monotonic()
        rate = max(0, cell.generation_tokens - earlier.generation_tokens) / (read_at - earlier_at)
        lines = [json_line(cell)] if as_json else [*_describe(cell), f"  output: {rate:.0f} tokens/s"]


def _describe(cell: pb.GetStatusResponse) -> list[str]:
    state = ("paused" if cell.paused else "ready") if cell.ready else "not ready"
    summary = f"{cell.model}: {state}, {_load(cell)} (tercet {cell.version})"
    workers = [
        line
        for each in cell.workers
        for line in (_describe_worker(each), *_describe_dp_ranks(each), *_describe_tiers(each))
    ]
    lines = [summary, *map(_describe_front, cell.fronts), *workers, *map(_describe_drafter, cell.drafters)]
    lines += [_describe_weights(cell)] if cell.weight_version else []
    return [*lines, _describe_acceptance(cell)] if cell.drafters else lines


def _describe_weights(cell: pb.GetStatusResponse) -> str:
    update = {
        pb.WEIGHT_UPDATE_STATE_LOADING: ", and loading new ones",
        pb.WEIGHT_UPDATE_STATE_WAITING: f", and switching once open replies end ({cell.requests_held} held)",
    }
    return f"  weights: {cell.weight_version}{update.get(cell.weight_update_state, '')}"


def _describe_front(front: pb.FrontStatus) -> str:
    return f"  front {front.pid} on {front.host_name}: {front.sequences} sequences"


def _describe_worker(worker: pb.WorkerStatus) -> str:
    if not worker.live:
        return f"  worker {worker.address}: not live ({worker.detail})"
    blocks = f"{worker.kv_blocks_used} of {worker.kv_blocks_total} KV blocks used"
    role = "prefill and decode" if worker.role == "both" else worker.role
    state = "draining" if worker.draining else "live"
    stages = f" in {worker.pipeline_stages} pipeline stages" if worker.pipeline_stages > 1 else ""
    return (
        f"  worker {worker.address}: {state} on {worker.detail}{stages} for {role}, {_load(worker)}, {blocks}"
    )


def _describe_dp_ranks(worker: pb.WorkerStatus) -> list[str]:
    if len(worker.data_ranks) < 2:
        return []
    pool = worker.kv_blocks_total // len(worker.data_ranks)
    return [
        f"    data rank {dp_rank}: {_load(each)}, {each.kv_blocks_used} of {pool} KV blocks used"
        for dp_rank, each in enumerate(worker.data_ranks)
    ]


def _describe_tiers(worker: pb.WorkerStatus) -> list[str]:
    listing = ", and still listing" if worker.listing_tiers else ""
    return [
        f"    {each.name} tier: {each.blocks} KV blocks in "
        f"{each.used_bytes / 2**30:.2f} of {each.size_bytes / 2**30:.2f} GiB{listing}"
        for each in worker.tiers
    ]


def _describe_drafter(drafter: pb.DrafterStatus) -> str:
    state = f"live with {drafter.detail}" if drafter.live else f"not live ({drafter.detail})"
    return f"  drafter {drafter.address}: {state}"


def _describe_acceptance(cell: pb.GetStatusResponse) -> str:
    if not cell.draft_tokens:
        return "  drafts: none verified yet"
    share = cell.draft_tokens_accepted / cell.draft_tokens
    return f"  drafts: {cell.draft_tokens_accepted} of {cell.draft_tokens} accepted ({share:.0%})"


def _load(status: pb.GetStatusResponse | pb.WorkerStatus | pb.DataRankStatus) -> str:
    return f"{status.requests_running} running, {status.requests_waiting} waiting"
