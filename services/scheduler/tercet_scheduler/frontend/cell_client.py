"""What the servers can ask of their cell, apart from running requests. It is the same at every front."""

from collections.abc import Mapping
from typing import Protocol

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb


class CellClient(Protocol):
    """In a front that has lost its scheduler, each call raises a RequestError."""

    @property
    def started(self) -> int:
        """When the scheduler started, in seconds since 1970."""

    @property
    def is_ready(self) -> bool:
        """Whether a request to this front would be served now, any pause aside."""

    async def status(self) -> pb.GetStatusResponse: ...

    async def metrics(self) -> bytes:
        """Return all of them, in Prometheus's text format."""

    async def totals(self) -> Mapping[str, float]:
        """Return the engine's counters, each by the NAME in its metric `tercet_NAME_total`."""

    async def use_store(self, call: front_pb2.StoreCall) -> front_pb2.StoreReply:
        """Add, read or remove a stored response."""
