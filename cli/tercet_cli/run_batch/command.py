"""`tercet run-batch`."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from tercet.private_cell import CellError, PrivateCell
from tercet_cli import errors
from tercet_cli.client_commands.file_runs import explained_file_errors, refuse_clobbering, run_in_order
from tercet_cli.client_commands.request_file import count_requests
from tercet_cli.commands import COMMANDS
from tercet_cli.run_batch.http_cell import HttpCell, Reply
from tercet_cli.run_batch.input_file import Request, read_requests
from tercet_cli.run_batch.output_file import OutputFile, open_output
from tercet_cli.run_batch.settings import BatchSettings, RunningCellSettings
from tercet_common.dataclass_flags import Values, flag_name, flags_of, from_values
from tercet_common.errors import StartupError

logger = logging.getLogger(__name__)

_FLAGS = COMMANDS["run-batch"].flags
_MAX_FAILURES_LOGGED = 20


def run_batch(values: Values) -> int:
    of_cell = {key: value for key, value in values.items() if key not in flags_of(BatchSettings)}
    if problems := list(_check(values, of_cell)):
        raise errors.UsageError(*problems)
    settings = from_values(BatchSettings, values)
    try:
        with explained_file_errors():
            output = _run_file(settings, of_cell)
    except sqlite3.Error as error:
        raise errors.CommandError(f"cannot keep the custom ids in a temporary file: {error}") from None
    level = logging.WARNING if output.num_failures else logging.INFO
    counts = output.num_results, output.num_failures
    logger.log(level, "%s has all %d results, of which %d are errors", settings.output_file, *counts)
    return 0


def _check(values: Values, of_cell: Values) -> Iterator[str]:
    for key in ("input_file", "output_file"):
        if key not in values:
            yield f"{flag_name(key)} is missing"
        elif re.match("https?://", values[key]):
            yield f"{flag_name(key)} must be a file, since a run resumes from its files; copy it with curl"
    if "url" in values:
        # A variable may be there for the roles that share this environment.
        for key in of_cell:
            if not os.environ.get(_FLAGS[key].variable):
                yield f"{flag_name(key)} is for a cell of the run's own, and --url names a running one"
    elif "model" not in values:
        yield "give --model, or a running cell's --url"


def _run_file(settings: BatchSettings, of_cell: Values) -> OutputFile:
    """Checks both files before it starts a cell, and starts none if there is nothing left to do."""
    with Path(settings.input_file).open("rb") as file:
        refuse_clobbering(file, settings.output_file, "--input-file")
        if (total := count_requests(file)) == 0:
            raise errors.CommandError(f"{settings.input_file} holds no requests")
        with open_output(Path(settings.output_file)) as output, closing(read_requests(file)) as requests:
            if first := output.resume(requests):
                if output.num_results:
                    logger.info(
                        "going on after the %d results in %s", output.num_results, settings.output_file
                    )
                with _open_cell(settings, of_cell) as cell:
                    _run(cell, chain([first], requests), output, total, settings.max_inflight)
    return output


@contextmanager
def _open_cell(settings: RunningCellSettings, of_cell: Values) -> Iterator[HttpCell]:
    with ExitStack() as stack:
        if settings.url is None:
            own = stack.enter_context(_start_cell(of_cell))
            settings = RunningCellSettings(url=own.url, api_key=own.api_key)
        cell = stack.enter_context(closing(HttpCell(settings)))
        cell.check()
        yield cell


def _start_cell(values: Values) -> PrivateCell:
    given = [(_FLAGS[key], value) for key, value in values.items() if _FLAGS[key].help]
    try:
        return PrivateCell({}, [each for flag, value in given for each in flag.format_arguments(value)])
    except ValueError as error:
        raise errors.UsageError(*str(error).splitlines()) from None
    except CellError as error:
        raise StartupError(f"the cell did not start: {error}") from None


def _run(
    cell: HttpCell, requests: Iterable[Request], output: OutputFile, total: int | None, concurrency: int
) -> None:
    replies = run_in_order(partial(_answer, cell), requests, concurrency, lambda request: len(request.body))
    progress = tqdm(total=total, initial=output.num_results, unit=" requests")
    with closing(replies), progress, logging_redirect_tqdm():
        for request, future in replies:
            output.add(request, reply := future.result())
            if reply.error and output.num_failures <= _MAX_FAILURES_LOGGED:
                where = "" if request.problem else f"line {request.line_number}: "
                logger.error("%s%s", where, reply.error["message"])
            progress.update()


def _answer(cell: HttpCell, request: Request) -> Reply:
    if request.problem:  # It may have no custom_id to be found by.
        return Reply.refusal(f"line {request.line_number}: {request.problem}")
    return cell.post(request.route, request.body)
