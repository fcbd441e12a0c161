"""Keeps finished responses in memory, so that a later request can continue one or refer to its items."""

import secrets
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Gauge

from tercet.v1 import front_pb2
from tercet_scheduler.limits import MAX_REQUEST_BYTES

_ENTRY_BYTES = 512  # The id, the objects and their place in the table.
_BLOCK_BYTES = 48


def new_response_id() -> str:
    return f"resp_{secrets.token_hex(16)}"


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Name an output item after its response, so that finding it needs no table of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """Holds its whole conversation, so it outlives the response that it continued."""

    body: bytes  # The JSON of the reply.
    history: bytes  # A serialized Chat: the messages that it answered, without its instructions.
    output: tuple[bytes, ...]  # A serialized ContentBlock for each of its items.

    @property
    def num_bytes(self) -> int:
        output_bytes = sum(_BLOCK_BYTES + len(block) for block in self.output)
        return _ENTRY_BYTES + len(self.body) + len(self.history) + output_bytes


class ResponseStore:
    """When it is full, the tenant that holds the most loses its least recently used response.

    So no API key can push out the responses of one that holds less.
    """

    def __init__(self, capacity_bytes: int, registry: CollectorRegistry | None = None) -> None:
        self._capacity_bytes = capacity_bytes
        # By tenant, and then by id in order of last use.
        self._responses: defaultdict[int, OrderedDict[str, StoredResponse]] = defaultdict(OrderedDict)
        self._used_bytes: Counter[int] = Counter()
        meaning = "Memory that stored responses hold."
        Gauge("tercet_stored_responses_bytes", meaning, registry=registry).set_function(
            self._used_bytes.total
        )

    def answer(self, call: front_pb2.StoreCall) -> front_pb2.StoreReply:
        reply, tenant = front_pb2.StoreReply(), call.tenant
        if call.HasField("add"):
            entry = call.add
            self.add(tenant, call.response_id, StoredResponse(entry.body, entry.history, tuple(entry.output)))
        elif call.remove and self.remove(tenant, call.response_id):
            reply.response.SetInParent()
        elif call.get_body and (response := self.find(tenant, call.response_id)):
            reply.response.body = response.body
        elif call.HasField("get_context"):
            if call.HasField("response_id") and (response := self.find(tenant, call.response_id)):
                reply.response.history = response.history
                reply.response.output.extend(response.output)
            reply.items.update(self.find_items(tenant, call.get_context.values))
        return reply

    def add(self, tenant: int, response_id: str, response: StoredResponse) -> None:
        """Store a response, unless it is larger than the whole store."""
        if response.num_bytes > self._capacity_bytes:
            return
        self._responses[tenant][response_id] = response
        self._used_bytes[tenant] += response.num_bytes
        while self._used_bytes.total() > self._capacity_bytes:
            ((largest, _),) = self._used_bytes.most_common(1)
            self._used_bytes[largest] -= self._responses[largest].popitem(last=False)[1].num_bytes

    def find(self, tenant: int, response_id: str) -> StoredResponse | None:
        if response := self._responses[tenant].get(response_id):
            self._responses[tenant].move_to_end(response_id)
        return response

    def find_items(self, tenant: int, item_ids: Iterable[str]) -> dict[str, bytes]:
        """Return output items by id, up to the first that is missing or that no request could hold."""
        items, num_bytes = {}, 0
        for wanted_id in item_ids:
            if num_bytes > MAX_REQUEST_BYTES or (item := self._find_item(tenant, wanted_id)) is None:
                break
            items[wanted_id] = item
            num_bytes += len(item)
        return items

    def remove(self, tenant: int, response_id: str) -> bool:
        if response := self._responses[tenant].pop(response_id, None):
            self._used_bytes[tenant] -= response.num_bytes
        return response is not None

    def _find_item(self, tenant: int, wanted_id: str) -> bytes | None:
        response_part, _, index = wanted_id.partition("_")[2].partition("_")
        response = self.find(tenant, f"resp_{response_part}")
        # The length is checked first, since `int` refuses thousands of digits.
        if response and index.isdecimal() and len(index) < 10 and int(index) < len(response.output):
            return response.output[int(index)]
        return None
