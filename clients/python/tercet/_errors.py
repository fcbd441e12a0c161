"""The one exception that calls raise."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2


class TercetError(Exception):
    """A call failed. `field` is the path of the request field at fault, or empty if none is."""

    def __init__(self, code: grpc.StatusCode, message: str, field: str = "") -> None:
        super().__init__(code, message, field)
        self.code = code
        self.message = message
        self.field = field

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(field: str, problem: str) -> TercetError:
    """The error for a request that cannot be sent, shaped like the cell's own refusals."""
    return TercetError(grpc.StatusCode.INVALID_ARGUMENT, f"{field} {problem}", field)


def cancelled() -> TercetError:
    return TercetError(grpc.StatusCode.CANCELLED, "the call was cancelled")


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        # The error is the call, too. Its traceback would keep a resumed stream alive once it is dropped.
        error.__traceback__ = None
        raise TercetError(error.code(), error.details() or "", _field(error.trailing_metadata())) from None
    except asyncio.CancelledError:
        # grpc.aio also raises this for a call whose channel was closed, in a task that nobody cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise cancelled() from None


def _field(trailing_metadata: Any) -> str:
    status = status_pb2.Status.FromString(
        dict(tuple(trailing_metadata or ())).get("grpc-status-details-bin", b"")
    )
    bad_request = error_details_pb2.BadRequest()
    for detail in status.details:
        if detail.Unpack(bad_request) and bad_request.field_violations:
            return bad_request.field_violations[0].field
    return ""
