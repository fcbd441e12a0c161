"""Runs the requests of one call of `LLM`, as many at once as the cell has room for."""

import random
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from typing import Any, NamedTuple

import grpc

from tercet._clients import Client
from tercet._errors import TercetError
from tercet.private_cell import PrivateCell

_MAX_OPEN_REQUESTS = 512
_FIRST_PAUSE_SECONDS = 0.05
_LISTED_INPUT = re.compile(r"\b(prompts?|inputs|queries|documents)\[(\d+)\]")

type ProgressBar = bool | Callable[..., Any]  # Whether to show one, or what makes it in place of tqdm.


class Job[R](NamedTuple):
    """The work for some consecutive inputs of a call. `run` returns a result for each."""

    inputs: range
    run: Callable[[Client], list[R]]


def run_jobs[R](cell: PrivateCell, jobs: Sequence[Job[R]], use_tqdm: ProgressBar) -> list[R]:
    """Returns the results in order. The first failure, or Ctrl-C, cancels the rest."""
    total = sum(len(job.inputs) for job in jobs)
    threads = ThreadPoolExecutor(_MAX_OPEN_REQUESTS)
    # The call has a client of its own, since closing that is what cancels its requests.
    with cell.connect() as client, closing(_progress_bar(use_tqdm, total)) as progress:
        try:
            futures = {threads.submit(_run_when_there_is_room, job, client): job for job in jobs}
            for future in as_completed(futures):
                try:
                    progress.update(len(future.result()))
                except TercetError as error:
                    cell.check_running()
                    raise _blame(error, futures[future].inputs) from None
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
    return [result for future in futures for result in future.result()]


def _progress_bar(use_tqdm: ProgressBar, total: int) -> Any:
    from tqdm.auto import tqdm  # Slow to import, and the client does not need it.

    make: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
    return make(total=total, desc="Processed prompts", **{} if use_tqdm else {"disable": True})


def _run_when_there_is_room[R](job: Job[R], client: Client) -> list[R]:
    pause = _FIRST_PAUSE_SECONDS
    while True:
        try:
            return job.run(client)
        except TercetError as error:
            # A message that is too large has this code too, but no hint.
            if error.code != grpc.StatusCode.RESOURCE_EXHAUSTED or error.retry_after is None:
                raise
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, error.retry_after)


def _blame(error: TercetError, inputs: range) -> Exception:
    """Names the input by its place in the whole call. A refusal is a ValueError, as it is in vLLM."""
    message, count = _LISTED_INPUT.subn(
        lambda each: f"{each[1]}[{inputs.start + int(each[2])}]", error.message
    )
    if not count:
        where = f"prompt {inputs.start}" if len(inputs) == 1 else f"prompts {inputs.start} to {inputs[-1]}"
        message += f" (in {where})"
    if error.code == grpc.StatusCode.INVALID_ARGUMENT:
        return ValueError(message)
    return TercetError(error.code, message, error.field, error.retry_after)
