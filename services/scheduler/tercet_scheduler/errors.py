"""The error that ends a request. Each API maps its reason to a status code of its own."""

import enum
import logging

logger = logging.getLogger(__name__)

_MAX_QUOTED_CHARS = 300  # gRPC carries an error in headers, which are small.


class Reason(enum.Enum):
    INVALID = enum.auto()
    NOT_FOUND = enum.auto()
    FORBIDDEN = enum.auto()
    TIMED_OUT = enum.auto()  # The client was too slow to send it.
    OVERLOADED = enum.auto()
    UNAVAILABLE = enum.auto()
    # The request may be what kills workers, or its logits are not finite. It should not be sent again.
    ABORTED = enum.auto()
    INTERNAL = enum.auto()  # A bug in the scheduler, confined to this request.


RETRY_SECONDS = {Reason.OVERLOADED: 1, Reason.UNAVAILABLE: 1}  # The retry hint, where a retry may help.
INTERRUPTED = "interrupted"  # The code of the error with which a pause or an update ends open requests.


class RequestError(Exception):
    """`field` is the path of the field at fault, as the protos spell it, such as "prompts[0].text".

    `code` is OpenAI's name for the error, where clients look for one. The message is logged, so it may hold
    a user's text only inside `quoted` or after a colon.
    """

    def __init__(self, reason: Reason, message: str, field: str = "", code: str = "") -> None:
        super().__init__(reason, message, field, code)  # Pickling rebuilds an exception from these.
        self.reason = reason
        self.message = message
        self.field = field
        self.code = code

    def __str__(self) -> str:
        return self.message

    def copy(self) -> "RequestError":
        """Raise a copy of a stored error: its traceback would otherwise form a cycle with its holder."""
        return RequestError(*self.args)


def invalid(field: str, message: str) -> RequestError:
    return RequestError(Reason.INVALID, message, field)


def bad_field(field: str, problem: str) -> RequestError:
    """Build an error whose message is the field's path and then `problem`, such as "is empty"."""
    return invalid(field, f"{field} {problem}")


def interrupted() -> RequestError:
    message = "the request was aborted, for a pause or for new weights"
    return RequestError(Reason.UNAVAILABLE, message, code=INTERRUPTED)


def shutting_down() -> RequestError:
    return RequestError(Reason.UNAVAILABLE, "the server is shutting down")


def stopped() -> RequestError:
    return RequestError(Reason.UNAVAILABLE, "the scheduler stopped before the request finished")


def no_worker_yet() -> RequestError:
    return RequestError(Reason.UNAVAILABLE, "no worker is live yet; the model may still be loading")


def as_request_error(error: Exception) -> RequestError:
    """Return what to tell the client. An unexpected error is only logged: it may hold another's text."""
    if isinstance(error, RequestError):
        return error.copy()
    logger.error("a request failed", exc_info=error)
    return RequestError(Reason.INTERNAL, "the scheduler failed on this request; its log has the cause")


def quoted(text: str) -> str:
    """Escape and shorten a user's text for an error message."""
    return repr(text[:_MAX_QUOTED_CHARS]) + ("..." if len(text) > _MAX_QUOTED_CHARS else "")
