"""What `tercet generate --input` and `tercet run-batch` share: running a file's lines in bounded memory."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import BinaryIO

from tercet_cli import errors

# Lines held for each running request, so that one slow reply does not leave the cell idle.
_LOOKAHEAD = 8
_MAX_HELD_BYTES = 256 << 20  # Of those lines together, which may have images in them.


def run_in_order[L, R](
    answer: Callable[[L], R], lines: Iterable[L], concurrency: int, size_of: Callable[[L], int]
) -> Generator[tuple[L, Future[R]]]:
    """Yields each line with its reply, in order, reading only a bounded way ahead.

    When this is closed, the caller must end the calls that still run.
    """
    pending: deque[tuple[L, Future[R]]] = deque()
    held_bytes = 0
    threads = ThreadPoolExecutor(concurrency)
    try:
        for line in lines:
            pending.append((line, threads.submit(answer, line)))
            held_bytes += size_of(line)
            while pending and (
                pending[0][1].done()
                or len(pending) >= concurrency * _LOOKAHEAD
                or held_bytes > _MAX_HELD_BYTES
            ):
                held_bytes -= size_of(pending[0][0])
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def refuse_clobbering(file: BinaryIO, output: str | None, input_flag: str) -> None:
    """`output` is None for standard output."""
    if output is not None and not Path(output).exists():
        return
    target = os.fstat(sys.stdout.fileno()) if output is None else Path(output).stat()
    if S_ISREG(target.st_mode) and os.path.samestat(target, os.fstat(file.fileno())):
        raise errors.UsageError(f"the output is the file that {input_flag} reads; choose another")


@contextmanager
def explained_file_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        subject = error.filename or "reading or writing failed"
        raise errors.CommandError(f"{subject}: {error.strerror}") from None
