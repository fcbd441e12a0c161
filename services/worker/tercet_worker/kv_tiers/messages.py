"""A step stream's OpenTiers and Touch messages, and the TierReports that go back."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched

from tercet.v1 import worker_pb2
from tercet_common.protocol import MAX_REPORTED_HASHES
from tercet_worker.errors import ProtocolError
from tercet_worker.inbox import Inbox
from tercet_worker.kv_tiers.journal import BlockKind, Change, Update
from tercet_worker.kv_transfer.endpoint import Endpoint
from tercet_worker.kv_transfer.parts import CacheLayout
from tercet_worker.validation import check_range, split_hashes

# Changes gather for up to this long, or until an answer: a message costs far more than a change in it.
REPORT_SECONDS = 0.25


class TierMessages:
    """Each message takes effect in its place among the Saves."""

    def __init__(
        self,
        endpoint: Endpoint,
        layout: CacheLayout,
        inbox: Inbox,
        send: Callable[[worker_pb2.TierReport], None],
    ) -> None:
        self._endpoint = endpoint
        self._num_dp_ranks = len(layout.placements)
        self._inbox = inbox
        self._send = send
        self._reports = Reports(layout)
        self._updates: deque[tuple[int, Update]] = deque()  # With their hosts. Any thread may append.
        self._is_flush_due = False
        self._is_open = False
        # Touches with no Save between them share an action, so that any number of them fit the inbox.
        self._touches: list[tuple[int, list[bytes]]] | None = None

    def open(self, message: worker_pb2.OpenTiers) -> None:
        if not self._endpoint.has_tiers:
            raise ProtocolError("this worker has no tiers")
        self._inbox.put_action(partial(self._endpoint.set_epoch, message.cache_epoch))
        if not self._is_open:
            listener = partial(self._receive, asyncio.get_running_loop())
            self._inbox.put_action(partial(self._endpoint.watch_tiers, listener))
        self._is_open = True

    def check_open(self) -> None:
        if not self._is_open:
            raise ProtocolError("OpenTiers must come before any Save, Touch or hashes")

    def touch(self, message: worker_pb2.Touch) -> None:
        self.check_open()
        check_range("a Touch's data_rank", message.data_rank, 0, self._num_dp_ranks - 1)
        touch = message.data_rank, split_hashes("a Touch's hashes", message.hashes)
        if self._touches is None:
            self._touches = []
            self._inbox.put_action(partial(self._apply, self._touches))
        self._touches.append(touch)

    def note_save(self) -> None:
        self._touches = None

    def _apply(self, touches: list[tuple[int, list[bytes]]]) -> None:
        if self._touches is touches:
            self._touches = None
        self._endpoint.touch(touches)

    def flush(self) -> None:
        """Send the changes so far. Call it before each answer, so that it follows those that it caused."""
        self._is_flush_due = False
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        for report in self._reports.make(updates) if updates else ():
            self._send(report)

    def _receive(self, loop: asyncio.AbstractEventLoop, host: int, update: Update) -> None:
        """Called on any thread. An update with no changes has an epoch or ends a listing, and is urgent."""
        self._updates.append((host, update))
        with suppress(RuntimeError):  # The loop has closed.
            if not update.changes:
                loop.call_soon_threadsafe(self.flush)
            elif not self._is_flush_due:
                self._is_flush_due = True
                loop.call_soon_threadsafe(loop.call_later, REPORT_SECONDS, self.flush)


class Reports:
    """Joins the hosts' updates. A tier has a block once it does on every host that holds a part of it."""

    def __init__(self, layout: CacheLayout) -> None:
        self._hosts_by_rank = [set(placement.hosts) for placement in layout.placements]
        # The latest of each host, without its changes.
        self._states = dict.fromkeys(set[int]().union(*self._hosts_by_rank), Update([], 0, is_listing=True))
        # By tier, kind and host. Only for ranks that span hosts.
        self._held: defaultdict[tuple[int, BlockKind, int], set[bytes]] = defaultdict(set)

    def make(self, updates: Sequence[tuple[int, Update]]) -> Iterator[worker_pb2.TierReport]:
        """Report hosts' updates. Only the last report says that a listing has ended, or has a new epoch."""
        before = self._state()
        self._states |= {host: update._replace(changes=[]) for host, update in updates}
        *full, last = _in_batches(
            self._joined(host, each) for host, update in updates for each in update.changes
        )
        for changes, (epoch, is_listing) in [*((each, before) for each in full), (last, self._state())]:
            yield worker_pb2.TierReport(changes=changes, cache_epoch=epoch, is_listing=is_listing)

    def _state(self) -> tuple[int, bool]:
        states = self._states.values()
        return min(each.epoch for each in states), any(each.is_listing for each in states)

    def _joined(self, host: int, change: Change) -> Change:
        if len(hosts := self._hosts_by_rank[change.kind.tier_rank]) == 1:
            return change
        own = self._held[change.tier, change.kind, host]
        if change.removed:
            own.difference_update(change.hashes)
            return change
        own.update(change.hashes)
        everywhere = set(change.hashes).intersection(
            *(self._held[change.tier, change.kind, each] for each in hosts)
        )
        return change._replace(hashes=[each for each in change.hashes if each in everywhere])


def _in_batches(changes: Iterable[Change]) -> list[list[worker_pb2.TierChange]]:
    batches: list[list[worker_pb2.TierChange]] = [[]]
    room = MAX_REPORTED_HASHES
    for tier, (tier_rank, group), hashes, removed in changes:
        for some in batched(hashes, MAX_REPORTED_HASHES):
            if len(some) > room:
                batches.append([])
                room = MAX_REPORTED_HASHES
            room -= len(some)
            batches[-1].append(
                worker_pb2.TierChange(
                    tier=tier, tier_rank=tier_rank, group=group, hashes=b"".join(some), removed=removed
                )
            )
    return batches
