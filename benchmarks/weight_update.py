"""How soon a cell serves again after an update of its weights has waited for an open reply."""

import asyncio
import secrets
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

import tercet
from benchmarks.cluster import TERCET, run_cluster
from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from tercet.v1 import inference_pb2 as pb

_PROMPT = "Once upon a time"
_MEASURES = {
    "load_seconds": "Loading beside the old weights, while a stream decodes",
    "gap_seconds": "From the open reply's end to the held request's first token",
}
_POLL_SECONDS = 0.01


async def measure_weight_update(model: str, folder: Path, rounds: int) -> Report:
    key = secrets.token_hex()
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(folder, Path(root, "copy"))
        worker = (*TERCET, "worker", model, f"--weights-dir={root}", "--kv-cache-tokens=8192")
        async with (
            run_cluster((*TERCET, "scheduler", model, f"--admin-key={key}"), {"worker": worker}) as cluster,
            tercet.AsyncClient(cluster.members["scheduler"].address, api_key=key) as client,
        ):
            return await time_updates(client, "copy", rounds)


async def time_updates(client: tercet.AsyncClient, path: str, rounds: int) -> Report:
    timings = [await _time_update(client, path, str(number)) for number in range(rounds)]
    figures = {name: [each[name] for each in timings] for name in _MEASURES}
    return Report(
        caption=f"The median of {rounds} updates, with the shortest and the longest.",
        header=["Measure", "Seconds"],
        rows=[
            [_MEASURES[name], f"{median(own):.3f} ({min(own):.3f}–{max(own):.3f})"]
            for name, own in figures.items()
        ],
        figures={name: {"median": median(own), "rounds": own} for name, own in figures.items()},
    )


async def _time_update(client: tercet.AsyncClient, path: str, label: str) -> dict[str, float]:
    """The open reply would fill the context, so it outlasts the load. It ends by being closed."""
    async with client.stream_generate(_PROMPT, ignore_eos=True, temperature=0) as stream:
        await anext(stream)
        update = asyncio.create_task(client.update_weights_from_disk(path, weight_version=label))
        while (await client.status()).weight_update_state != pb.WEIGHT_UPDATE_STATE_WAITING:
            if update.done():
                raise BenchmarkError(f"the update to {update.result().weight_version} waited for no reply")
            await asyncio.sleep(_POLL_SECONDS)
        held = asyncio.create_task(client.generate(_PROMPT, max_tokens=1))
        while not (held.done() or (await client.status()).requests_held):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        ended = time.perf_counter()
    reply = await held
    gap = time.perf_counter() - ended
    if reply.weight_version != (result := await update).weight_version:
        raise BenchmarkError(f"the held request ran on {reply.weight_version}, not {result.weight_version}")
    return {"load_seconds": result.load_seconds, "gap_seconds": gap}
