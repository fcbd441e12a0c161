"""The interface through which each HTTP API turns a generation into the bytes of a reply."""

import abc

import orjson

from tercet_scheduler.frontend.http.errors import HttpError
from tercet_scheduler.output_processing.delta import ChoiceDelta


class ReplyWriter[T](abc.ABC):
    """Writes one reply: either `whole`, or `opening`, any number of `events`, and `end` or `failure`.

    `T` is the form in which the writer wants a choice's delta.
    """

    keeps_output = False  # Whether it holds on to what it has streamed, which then stays charged.

    async def prepare(self) -> None:
        """Do any slow work that has to precede the first delta."""
        return

    async def commit(self) -> None:
        """Do what has to be done after `whole` or `end`, before the client gets their bytes."""
        return

    def is_large(self, deltas: list[T]) -> bool:
        """Whether writing these would hold up other streams, so that a thread should do it."""
        return False

    def opening(self) -> bytes:
        """The events that go out with the headers, before the request has left the queue."""
        return b""

    @abc.abstractmethod
    def convert(self, delta: ChoiceDelta) -> T: ...

    @abc.abstractmethod
    def whole(self, choices: list[T]) -> bytes: ...

    @abc.abstractmethod
    def events(self, deltas: list[T]) -> bytes: ...

    @abc.abstractmethod
    def end(self, deltas: list[T]) -> bytes:
        """The events for the last deltas, and those that mark the stream as complete."""

    @abc.abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """The events that end a stream that failed. No client may take them for a complete reply."""


def event(payload: object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


def named_event(name: str, /, **fields: object) -> bytes:
    """Build a server-sent event that has its name both in the `event` line and in the data."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps({"type": name, **fields}))
