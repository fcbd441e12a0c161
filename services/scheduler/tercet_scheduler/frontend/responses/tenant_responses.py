"""One tenant's view of the cell's stored responses. Another's is as missing as one that never was."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any

from tercet.v1 import front_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.errors import Reason, RequestError, quoted
from tercet_scheduler.frontend.cell_client import CellClient
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.limits import MAX_MESSAGES

_MAX_ID_CHARS = 100  # More than any id has.


class TenantResponses:
    """Create it on the event loop."""

    def __init__(self, cell: CellClient, tenant: int, *, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        self._cell = cell
        self._tenant = tenant
        self._loop = asyncio.get_running_loop()

    async def add(self, response_id: str, entry: front_pb2.StoreEntry) -> None:
        with contextlib.suppress(
            RequestError
        ):  # The scheduler is gone, as it might be a moment after storing.
            await self._cell.use_store(self._call(response_id, add=entry))

    async def get_body(self, response_id: str, field: str) -> bytes:
        reply = await self._cell.use_store(self._call(response_id, get_body=True))
        return response_in(reply, response_id, field).body

    async def delete(self, response_id: str, field: str) -> None:
        response_in(await self._cell.use_store(self._call(response_id, remove=True)), response_id, field)

    def get_context(self, response_id: str | None, item_ids: Iterable[str]) -> front_pb2.StoreReply:
        """Fetch all that a request refers to. It blocks, so only the parsing thread may call it."""
        wanted = pb.Strings(values=map(_as_key, dict.fromkeys(item_ids)))
        check_size("input", len(wanted.values), MAX_MESSAGES, "references to stored items")
        if response_id is None and not wanted.values:
            return front_pb2.StoreReply()
        fetching = self._cell.use_store(self._call(response_id, get_context=wanted))
        return asyncio.run_coroutine_threadsafe(fetching, self._loop).result()

    def _call(self, response_id: str | None, **operation: Any) -> front_pb2.StoreCall:
        return front_pb2.StoreCall(
            tenant=self._tenant, response_id=response_id and _as_key(response_id), **operation
        )


def response_in(reply: front_pb2.StoreReply, response_id: str, field: str) -> front_pb2.StoreEntry:
    if not reply.HasField("response"):
        raise _not_found("response", response_id, field)
    return reply.response


def item_in(reply: front_pb2.StoreReply, item_id: str, field: str) -> pb.ContentBlock:
    if _as_key(item_id) not in reply.items:
        raise _not_found("item", item_id, field)
    return pb.ContentBlock.FromString(reply.items[_as_key(item_id)])


def _as_key(wanted_id: str) -> str:
    """A client's text may be huge, or not Unicode. Such a one becomes a key that finds nothing."""
    return wanted_id if len(wanted_id) <= _MAX_ID_CHARS and wanted_id.isascii() else "?"


def _not_found(noun: str, wanted_id: str, field: str) -> RequestError:
    message = (
        f"the {noun} {quoted(wanted_id)} was not found. A scheduler keeps only its own responses, "
        "for the API key that made them, until it restarts or needs the room; "
        "send the whole conversation as input instead"
    )
    code = "previous_response_not_found" if field == "previous_response_id" else f"{noun}_not_found"
    return RequestError(Reason.NOT_FOUND, message, field, code)
