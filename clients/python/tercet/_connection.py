"""A client's channel, and what its calls share."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tercet._errors import cancelled
from tercet.v1.inference_pb2_grpc import InferenceServiceStub


class Connection:
    """Threads may share it. It opens at first use, as an asyncio channel belongs to the loop of that time."""

    def __init__(self, open_channel: Callable[[], Any], api_key: str | None = None) -> None:
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else None
        # An address that has never answered is more likely wrong than restarting.
        self._silent_since: float | None = -math.inf
        self._open_channel = open_channel
        self._opened: tuple[Any, Any] | None = None
        self._closed = False
        self._wakers: set[Callable[[], None]] = set()
        self._lock = threading.Lock()

    def invoke(self, method: str, request: object, timeout: float | None) -> Any:
        if self._closed:
            raise cancelled()
        _, stub = self._open()
        try:
            return getattr(stub, method)(request, timeout=timeout, metadata=self._metadata)
        except ValueError:
            if self._closed:  # By another thread, since the check above.
                raise cancelled() from None
            raise

    def note_contact(self) -> None:
        self._silent_since = None

    def note_silence(self) -> float:
        """Gives the seconds for which connecting has failed."""
        now, since = time.monotonic(), self._silent_since
        if since is None:
            self._silent_since = since = now
        return now - since

    def close(self) -> Any:
        """Gives what the channel's own `close` does, which on asyncio is to be awaited."""
        with self._lock:
            self._closed = True
            for wake in self._wakers:
                wake()
        channel, _ = self._open()
        return channel.close()

    @contextmanager
    def on_close(self, wake: Callable[[], None]) -> Iterator[None]:
        """For a call that waits between two attempts, where the channel cannot cancel it."""
        with self._lock:
            self._wakers.add(wake)
            if self._closed:
                wake()
        try:
            yield
        finally:
            with self._lock:
                self._wakers.discard(wake)

    def _open(self) -> tuple[Any, Any]:
        with self._lock:
            if self._opened is None:
                channel = self._open_channel()
                self._opened = channel, InferenceServiceStub(channel)
            return self._opened
