"""The KV transfers in progress, and the commands for their two ends. worker.proto has the rules."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tercet_common.kv_cache.block_counts import staged_blocks
from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.core.worker_capacity import staging_weights

type BlocksByGroup = list[list[int]]


class Offer(NamedTuple):
    transfer_id: int
    sequence_id: int
    sequence_stays: bool
    dp_rank: int
    blocks: BlocksByGroup
    peer: str
    peer_placement: bytes


class Pull(NamedTuple):
    transfer_id: int
    address: str
    dp_rank: int
    blocks: BlocksByGroup
    peer_placement: bytes


class EndTransfer(NamedTuple):
    transfer_id: int
    failed: bool


type TransferCommand = Offer | Pull | EndTransfer
type _Pair = tuple[str, str]  # The source's worker and the target's.


@dataclass(eq=False, slots=True)
class Transfer:
    """Some of a hand-over's blocks: few enough for the staging areas at both ends."""

    id: int
    source: RankScheduler
    target: RankScheduler
    source_blocks: BlocksByGroup
    target_blocks: BlocksByGroup
    reserved: Allocation
    is_early: bool  # It was made while the source was still prefilling the sequence.
    announces_departure: bool = False  # Its Offer tells the source that the sequence is leaving.
    address: str | None = None  # None until the offer is answered, and empty if it failed.

    @property
    def pair(self) -> _Pair:
        return self.source.worker, self.target.worker

    @property
    def staging_blocks(self) -> int:
        source, target = self.source.capacity, self.target.capacity
        counts = map(len, self.source_blocks)
        return staged_blocks(counts, staging_weights(source, target), source.staging_unit_blocks)


class Transfers:
    """Each pair of workers has its own queue of transfers, so a frozen peer holds up no other."""

    def __init__(self, transfer_ids: Iterator[int], mark_dirty: Callable[[str], None]) -> None:
        self._transfer_ids = transfer_ids
        self._mark_dirty = mark_dirty
        self._queues: dict[_Pair, deque[Transfer]] = {}  # None is empty.
        # All by transfer id. An answer can come after the end, and an unanswered pull pins its blocks.
        self._open: dict[int, Transfer] = {}  # Offered, and not ended.
        self._unanswered_offers: dict[int, Transfer] = {}
        self._unanswered_pulls: dict[int, Transfer] = {}
        self._staged: Counter[str | _Pair] = Counter()  # The open transfers' blocks, by worker and by pair.
        self._commands: defaultdict[str, deque[TransferCommand]] = defaultdict(deque)

    def next_command(self, worker: str) -> TransferCommand | None:
        commands = self._commands[worker]
        return commands.popleft() if commands else None

    def move(
        self,
        source: RankScheduler,
        target: RankScheduler,
        source_blocks: BlocksByGroup,
        target_blocks: BlocksByGroup,
        reserved: Allocation,
    ) -> list[Transfer]:
        """Divide blocks among transfers. Each is offered now, or once both ends have staging for it."""
        most = min(source.capacity.max_transfer_blocks, target.capacity.max_transfer_blocks)
        weights, unit = staging_weights(source.capacity, target.capacity), source.capacity.staging_unit_blocks
        transfers = [
            Transfer(
                next(self._transfer_ids),
                source,
                target,
                [blocks[own] for blocks, own in zip(source_blocks, slices, strict=True)],
                [blocks[own] for blocks, own in zip(target_blocks, slices, strict=True)],
                reserved,
                reserved.is_early,
            )
            for slices in _divide(list(map(len, source_blocks)), weights, most, unit)
        ]
        if transfers:
            transfers[0].announces_departure = not reserved.is_early
            self._queues.setdefault(transfers[0].pair, deque()).extend(transfers)
            self._offer_next()
        return transfers

    def offered(self, worker: str, transfer_id: int, address: str) -> Transfer:
        transfer = self._unanswered_offers.get(transfer_id)
        if transfer is None or transfer.source.worker != worker:
            raise ProtocolError(f"it answered offer {transfer_id}, which was not due")
        del self._unanswered_offers[transfer_id]
        transfer.address = address
        return transfer

    def pull(self, transfer: Transfer) -> None:
        """Send the Pull, if the blocks are on offer and it has not been sent."""
        if not transfer.address or transfer.id in self._unanswered_pulls:
            return
        self._unanswered_pulls[transfer.id] = transfer
        transfer.reserved.num_rows_in_flight += 1
        source, target = transfer.source, transfer.target
        placement = source.capacity.placements[source.dp_rank]
        pull = Pull(transfer.id, transfer.address, target.dp_rank, transfer.target_blocks, placement)
        self._send(target.worker, pull)

    def pulled(self, worker: str, transfer_id: int) -> Transfer:
        """Take the answer to a Pull. The transfer keeps its staging until `end`."""
        transfer = self._unanswered_pulls.get(transfer_id)
        if transfer is None or transfer.target.worker != worker:
            raise ProtocolError(f"it answered pull {transfer_id}, which was not due")
        del self._unanswered_pulls[transfer_id]
        transfer.target.kv_cache.end_row(transfer.reserved)
        self._mark_dirty(worker)
        return transfer

    def end(self, transfer: Transfer, *, failed: bool) -> None:
        if self._open.pop(transfer.id, None):
            self._count(transfer, -transfer.staging_blocks)
            self._send(transfer.source.worker, EndTransfer(transfer.id, failed))
            self._offer_next()

    def withdraw(self, transfers: Collection[Transfer]) -> None:
        """Cancel transfers, but for those whose pulls have begun: aborting one costs a connection."""
        if not (unwanted := set(transfers)):
            return
        kept = {pair: [each for each in own if each not in unwanted] for pair, own in self._queues.items()}
        self._queues = {pair: deque(own) for pair, own in kept.items() if own}
        for transfer in transfers:
            if transfer.id not in self._unanswered_pulls:
                self.end(transfer, failed=False)
        self._offer_next()

    def being_pulled(self, transfer_id: int) -> Transfer | None:
        return self._unanswered_pulls.get(transfer_id) if transfer_id in self._open else None

    def abort(self, transfer: Transfer) -> None:
        """End a transfer that is being pulled, at both ends."""
        self._send(transfer.target.worker, EndTransfer(transfer.id, failed=True))
        self.end(transfer, failed=True)

    def forget(self, lost: str) -> list[Transfer]:
        """End a lost worker's transfers. Return those that had begun."""
        self._queues = {pair: own for pair, own in self._queues.items() if lost not in pair}
        begun = [each for each in self._open.values() if lost in each.pair]
        for transfer in begun:
            if transfer.id in self._unanswered_pulls:
                self.abort(transfer)
            else:
                self.end(transfer, failed=False)
        offers, pulls = self._unanswered_offers.items(), self._unanswered_pulls.items()
        self._unanswered_offers = {key: each for key, each in offers if each.source.worker != lost}
        self._unanswered_pulls = {key: each for key, each in pulls if each.target.worker != lost}
        self._commands.pop(lost, None)
        return begun

    def _offer_next(self) -> None:
        """Offer the transfers at the fronts of the queues, oldest first, as far as they fit."""
        while fitting := [queue[0] for queue in self._queues.values() if self._fits(queue[0])]:
            transfer = min(fitting, key=lambda each: each.id)
            self._queues[transfer.pair].popleft()
            if not self._queues[transfer.pair]:
                del self._queues[transfer.pair]
            self._open[transfer.id] = self._unanswered_offers[transfer.id] = transfer
            self._count(transfer, transfer.staging_blocks)
            source, target = transfer.source, transfer.target
            offer = Offer(
                transfer.id,
                transfer.reserved.sequence.id,
                not transfer.announces_departure,
                source.dp_rank,
                transfer.source_blocks,
                target.worker,
                target.capacity.placements[target.dp_rank],
            )
            self._send(source.worker, offer)

    def _fits(self, transfer: Transfer) -> bool:
        """A pair must leave as much free at each end as it holds, so a frozen peer cannot take it all."""
        ends = transfer.source, transfer.target
        free = min(end.capacity.staging_blocks - self._staged[end.worker] for end in ends)
        return transfer.staging_blocks <= free - self._staged[transfer.pair]

    def _count(self, transfer: Transfer, num_blocks: int) -> None:
        for key in (transfer.pair, *transfer.pair):
            self._staged[key] += num_blocks
            if not self._staged[key]:
                del self._staged[key]

    def _send(self, worker: str, command: TransferCommand) -> None:
        self._commands[worker].append(command)
        self._mark_dirty(worker)


def _divide(counts: list[int], weights: list[int], most: int, unit: int) -> Iterator[list[slice]]:
    """Yield each transfer's share of each group's blocks. `most` is a multiple of `unit`.

    A block that weighs more than `most` has a transfer to itself.
    """
    ends = [0] * len(counts)
    while ends != counts:
        starts, room = ends.copy(), most
        for group, (count, weight) in enumerate(zip(counts, weights, strict=True)):
            ends[group] = min(count, starts[group] + max(room // weight, int(room == most)))
            room -= staged_blocks([ends[group] - starts[group]], [weight], unit)
        yield list(map(slice, starts, ends))
