"""`tercet generate --input`: runs a file of requests, and writes their results in order."""

import json
import logging
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli import errors
from tercet_cli.client_commands.file_runs import explained_file_errors, refuse_clobbering, run_in_order
from tercet_cli.client_commands.request_file import count_requests, numbered_lines, parse_request
from tercet_cli.client_commands.shared import connect, json_line, request_options
from tercet_cli.command_settings import GenerateSettings

logger = logging.getLogger(__name__)

type Line = tuple[int, bytes]  # With its number.
type Reply = Future[pb.GenerateResponse]


def run_batch(path: str, settings: GenerateSettings) -> int:
    with explained_file_errors(), Path(path).open("rb") as file, connect(settings) as client:
        refuse_clobbering(file, settings.output, "--input")
        if (total := count_requests(file)) == 0:
            raise errors.CommandError(f"{path} holds no requests")
        client.model_info()  # Without a cell, fail once, and before an older output is emptied.
        answer = partial(_answer, client, request_options(settings))
        replies = run_in_order(answer, numbered_lines(file), settings.concurrency, lambda line: len(line[1]))
        with _open_output(settings.output) as output, closing(replies):
            failed, written = _write(replies, total, output)
    if failed:
        raise errors.CommandError(f"{failed} of {written} requests failed")
    return 0


def _open_output(path: str | None) -> AbstractContextManager[TextIO]:
    return nullcontext(sys.stdout) if path is None else Path(path).open("w", encoding="utf-8")


def _answer(client: tercet.Client, defaults: dict[str, Any], line: Line) -> pb.GenerateResponse:
    request = defaults | parse_request(line[1])
    return client.chat(**request) if "messages" in request else client.generate(**request)


def _write(replies: Iterable[tuple[Line, Reply]], total: int | None, output: TextIO) -> tuple[int, int]:
    """Writes the results. Returns how many requests failed, and how many there were."""
    failed = written = 0
    with tqdm(total=total, unit=" requests") as progress, logging_redirect_tqdm():
        for (number, _), reply in replies:
            try:
                result = json_line(reply.result(), line=number)
            except tercet.TercetError as error:
                failed += 1
                logger.error("line %d: %s", number, error.message)
                details = {"code": error.code.name, "message": error.message, "field": error.field}
                result = json.dumps({"line": number, "error": details})
            with tqdm.external_write_mode() if output.isatty() else nullcontext():
                print(result, file=output, flush=True)
            written += 1
            progress.update()
    return failed, written
