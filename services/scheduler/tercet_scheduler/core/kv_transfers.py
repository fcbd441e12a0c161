"""The KV transfers in progress, and the commands for their two ends. worker.proto has the rules."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from tercet_common.kv_cache.block_counts import staged_blocks
from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.rank_scheduler import RankScheduler
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.core.tiers import Tier
from tercet_scheduler.core.worker_capacity import WorkerCapacity, staging_weights

type BlocksByGroup = list[list[int]]
type HashesByGroup = list[list[bytes]]


class Offer(NamedTuple):
    transfer_id: int
    sequence_id: int
    sequence_stays: bool
    dp_rank: int
    blocks: BlocksByGroup
    peer: str
    peer_placement: bytes
    hashes: HashesByGroup | None = None  # In place of `blocks`, to offer from the tiers.
    max_seconds: float = math.inf


class Pull(NamedTuple):
    transfer_id: int
    address: str
    dp_rank: int
    blocks: BlocksByGroup
    peer_placement: bytes
    hashes: HashesByGroup | None = None  # In place of `address`, to pull from its own tiers.
    max_seconds: float = math.inf


class EndTransfer(NamedTuple):
    transfer_id: int
    failed: bool


type TransferCommand = Offer | Pull | EndTransfer
type _Pair = tuple[str, str]  # The source's worker and the target's.

# A cancelled restore's offer waits for the source's steps all the same, and a worker allows only 1,024.
_MAX_UNANSWERED_OFFERS = 256


@dataclass(eq=False, slots=True)
class Transfer:
    """Some of a hand-over's or a restore's blocks: few enough for the staging areas at both ends."""

    id: int
    source: RankScheduler
    target: RankScheduler
    source_blocks: BlocksByGroup  # A restore has none: it finds them by their hashes, when they are offered.
    target_blocks: BlocksByGroup
    reserved: Allocation
    is_early: bool  # It was made while the source was still prefilling the sequence.
    announces_departure: bool = False  # Its Offer tells the source that the sequence is leaving.
    address: str | None = None  # None until the offer is answered, and empty if it failed.
    # The rest is a restore's: the source's tier, and the blocks' indices in the sequence and their hashes.
    tier: Tier | None = None
    indices: list[list[int]] = field(default_factory=list)
    hashes: HashesByGroup = field(default_factory=list)
    num_sharing: int = 1  # The transfers that its pair had open once it had begun.

    @property
    def is_local(self) -> bool:
        """Whether it comes from the target's own tiers, and so needs no offer."""
        return self.source is self.target

    @property
    def pair(self) -> _Pair:
        """A worker's own tier counts as a peer, so a frozen disk holds up nothing else."""
        source = self.source.worker
        return f"{source} {self.tier}" if self.is_local else source, self.target.worker

    @property
    def size(self) -> int:
        return self.target.capacity.bytes_of(map(len, self.target_blocks))

    @property
    def max_seconds(self) -> float:
        """A restore gives up sooner than a hand-over, since computing is nearly as good."""
        return max(self.source.costs.patience, self.target.costs.patience) if self.tier else math.inf

    @property
    def staging_blocks(self) -> int:
        source, target = self.source.capacity, self.target.capacity
        counts = map(len, self.target_blocks)
        return staged_blocks(counts, staging_weights(source, target), source.staging_unit_blocks)


def can_transfer(source: WorkerCapacity, target: WorkerCapacity) -> bool:
    """Whether both have staging for a block of every group."""
    has_staging = source.max_transfer_blocks and target.max_transfer_blocks
    room = min(source.staging_blocks, target.staging_blocks)
    return bool(has_staging) and max(staging_weights(source, target)) <= room


class Transfers:
    """Each pair of workers has its own queue of transfers, so a frozen peer holds up no other."""

    def __init__(
        self,
        transfer_ids: Iterator[int],
        mark_dirty: Callable[[str], None],
        on_evicted: Callable[[Transfer], None],
    ) -> None:
        """`on_evicted` is given a restore's transfer whose blocks the source's device no longer has."""
        self._on_evicted = on_evicted
        self._transfer_ids = transfer_ids
        self._mark_dirty = mark_dirty
        self._queues: dict[_Pair, deque[Transfer]] = {}  # None is empty.
        # All by transfer id. An answer can come after the end, and an unanswered pull pins its blocks.
        self._open: dict[int, Transfer] = {}  # Offered, and not ended.
        self._unanswered_offers: dict[int, Transfer] = {}
        self._unanswered_pulls: dict[int, Transfer] = {}
        self._staged: Counter[str | _Pair] = Counter()  # The open transfers' blocks, by worker and by pair.
        self._commands: defaultdict[str, deque[TransferCommand | Transfer]] = defaultdict(deque)

    def next_command(self, worker: str) -> TransferCommand | None:
        commands = self._commands[worker]
        while commands:
            command = commands.popleft()
            if ready := self._offer_of_prefix(command) if isinstance(command, Transfer) else command:
                return ready
        return None

    def is_staging(self, worker: str) -> bool:
        return worker in self._staged

    def num_staged_blocks(self, worker: str) -> int:
        return self._staged[worker]

    def backlogged_sources(self) -> set[str]:
        """The workers that have too many offers to answer for a restore to add any."""
        if len(self._unanswered_offers) < _MAX_UNANSWERED_OFFERS:
            return set()
        counts = Counter(each.source.worker for each in self._unanswered_offers.values())
        return {worker for worker, count in counts.items() if count >= _MAX_UNANSWERED_OFFERS}

    def room_to_save(self, rank: RankScheduler) -> int:
        """Saves may hold half of the staging area, but give way to a pair that can get nothing."""
        if any(rank.worker in pair and pair not in self._staged for pair in self._queues):
            return 0
        free = rank.capacity.staging_blocks - self._staged[rank.worker]
        return free - self._staged[_pair_of_saves(rank.worker)]

    def stage_save(self, worker: str, num_blocks: int) -> None:
        """Take staging for a save or, with a negative number, give it back."""
        self._count(_pair_of_saves(worker), num_blocks)
        self._offer_next()

    def move(
        self,
        source: RankScheduler,
        target: RankScheduler,
        source_blocks: BlocksByGroup,
        target_blocks: BlocksByGroup,
        reserved: Allocation,
    ) -> list[Transfer]:
        """Divide blocks among transfers. Each is offered now, or once both ends have staging for it."""
        transfers = [
            Transfer(
                next(self._transfer_ids),
                source,
                target,
                _share(source_blocks, slices),
                _share(target_blocks, slices),
                reserved,
                reserved.is_early,
            )
            for slices in _divide(list(map(len, source_blocks)), source.capacity, target.capacity)
        ]
        if transfers:
            transfers[0].announces_departure = not reserved.is_early
            self._queues.setdefault(transfers[0].pair, deque()).extend(transfers)
            self._offer_next()
        return transfers

    def restore(
        self,
        source: RankScheduler,
        tier: Tier,
        target: RankScheduler,
        reserved: Allocation,
        indices: list[list[int]],
    ) -> list[Transfer]:
        """The same for some blocks of a sequence's prefix, given by their indices in each group."""
        transfers, size = [], target.capacity.block_size
        for slices in _divide(list(map(len, indices)), source.capacity, target.capacity):
            share = _share(indices, slices)
            blocks = [
                [table.blocks[index - table.first] for index in own]
                for table, own in zip(reserved.tables, share, strict=True)
            ]
            transfer = Transfer(
                next(self._transfer_ids), source, target, [], blocks, reserved, is_early=False
            )
            transfer.tier, transfer.indices = tier, share
            transfer.hashes = [[reserved.sequence.block_hash(index, size) for index in own] for own in share]
            transfers.append(transfer)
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
        if not (transfer.address or transfer.is_local) or transfer.id in self._unanswered_pulls:
            return
        self._unanswered_pulls[transfer.id] = transfer
        transfer.reserved.num_rows_in_flight += 1
        source, target = transfer.source, transfer.target
        placement = source.capacity.placements[source.dp_rank]
        pull = Pull(transfer.id, transfer.address or "", target.dp_rank, transfer.target_blocks, placement)
        hashes = transfer.hashes if transfer.is_local else None
        self._send(target.worker, pull._replace(hashes=hashes, max_seconds=transfer.max_seconds))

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
            self._count(transfer.pair, -transfer.staging_blocks)
            if not transfer.is_local:
                self._send(transfer.source.worker, EndTransfer(transfer.id, failed))
            self._offer_next()

    def withdraw(self, transfers: Collection[Transfer]) -> None:
        """Cancel transfers, but for pulls from a peer that have begun: aborting one costs a connection."""
        if not (unwanted := set(transfers)):
            return
        kept = {pair: [each for each in own if each not in unwanted] for pair, own in self._queues.items()}
        self._keep_queues({pair: deque(own) for pair, own in kept.items() if own})
        for transfer in transfers:
            if transfer.id not in self._unanswered_pulls:
                self.end(transfer, failed=False)
            elif transfer.is_local and transfer.id in self._open:
                self.abort(transfer)
        self._offer_next()

    def being_offered(self, transfer_id: int) -> Transfer | None:
        return self._unanswered_offers.get(transfer_id)

    def being_pulled(self, transfer_id: int) -> Transfer | None:
        return self._unanswered_pulls.get(transfer_id) if transfer_id in self._open else None

    def abort(self, transfer: Transfer) -> None:
        """End a transfer that is being pulled, at both ends."""
        self._send(transfer.target.worker, EndTransfer(transfer.id, failed=True))
        self.end(transfer, failed=True)

    def forget(self, lost: str) -> list[Transfer]:
        """End a lost worker's transfers. Return those that had begun."""
        self._keep_queues({pair: own for pair, own in self._queues.items() if lost not in pair})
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

    def _keep_queues(self, kept: dict[_Pair, deque[Transfer]]) -> None:
        for pair in self._queues.keys() - kept.keys():
            self._wake_saves(pair)
        self._queues = kept

    def _wake_saves(self, pair: _Pair) -> None:
        """Note that a pair has left room for which a save may be waiting."""
        for worker in pair:
            self._mark_dirty(worker)

    def _offer_next(self) -> None:
        """Offer the transfers at the fronts of the queues, oldest first, as far as they fit."""
        while fitting := [queue[0] for queue in self._queues.values() if self._fits(queue[0])]:
            transfer = min(fitting, key=lambda each: each.id)
            self._queues[transfer.pair].popleft()
            if not self._queues[transfer.pair]:
                del self._queues[transfer.pair]
            self._begin(transfer)

    def _begin(self, transfer: Transfer) -> None:
        self._open[transfer.id] = transfer
        self._count(pair := transfer.pair, transfer.staging_blocks)
        if transfer.tier:
            transfer.num_sharing = sum(each.pair == pair for each in self._open.values())
        if transfer.is_local:
            self.pull(transfer)
        else:
            self._unanswered_offers[transfer.id] = transfer
            offer = transfer if transfer.tier else _offer(transfer, transfer.source_blocks)
            self._send(transfer.source.worker, offer)

    def _offer_of_prefix(self, transfer: Transfer) -> Offer | None:
        """The source pins nothing for a restore. So its blocks are looked up as the Offer is sent."""
        if transfer.id in self._open and transfer.tier is not Tier.DEVICE:
            return _offer(transfer, [])._replace(hashes=transfer.hashes)
        device, hashes = transfer.source.kv_cache.device, transfer.hashes
        found = [[device.find(group, each) for each in own] for group, own in enumerate(hashes)]
        if transfer.id in self._open and not any(None in own for own in found):
            return _offer(transfer, cast(BlocksByGroup, found))
        del self._unanswered_offers[transfer.id]
        self._on_evicted(transfer)
        return None

    def _fits(self, transfer: Transfer) -> bool:
        """A pair must leave as much free at each end as it holds, so a frozen peer cannot take it all."""
        ends = transfer.source, transfer.target
        free = min(end.capacity.staging_blocks - self._staged[end.worker] for end in ends)
        return transfer.staging_blocks <= free - self._staged[transfer.pair]

    def _count(self, pair: _Pair, num_blocks: int) -> None:
        for key in (pair, *pair):
            self._staged[key] += num_blocks
            if not self._staged[key]:
                del self._staged[key]
        if num_blocks < 0:
            self._wake_saves(pair)

    def _send(self, worker: str, command: TransferCommand | Transfer) -> None:
        self._commands[worker].append(command)
        self._mark_dirty(worker)


def _pair_of_saves(worker: str) -> _Pair:
    """A worker's saves share its staging as if they went to one more peer."""
    return worker, f"{worker} saves"


def _offer(transfer: Transfer, blocks: BlocksByGroup) -> Offer:
    source, target = transfer.source, transfer.target
    return Offer(
        transfer.id,
        0 if transfer.tier else transfer.reserved.sequence.id,
        not transfer.announces_departure,
        source.dp_rank,
        blocks,
        target.worker,
        target.capacity.placements[target.dp_rank],
        max_seconds=transfer.max_seconds,
    )


def _share(by_group: list[list[int]], slices: list[slice]) -> list[list[int]]:
    return [values[own] for values, own in zip(by_group, slices, strict=True)]


def _divide(counts: list[int], source: WorkerCapacity, target: WorkerCapacity) -> Iterator[list[slice]]:
    """Yield each transfer's share of each group's blocks. A block too heavy for one has one to itself."""
    most = min(source.max_transfer_blocks, target.max_transfer_blocks)
    weights, unit = staging_weights(source, target), source.staging_unit_blocks
    ends = [0] * len(counts)
    while ends != counts:
        starts, room = ends.copy(), most
        for group, (count, weight) in enumerate(zip(counts, weights, strict=True)):
            ends[group] = min(count, starts[group] + max(room // weight, int(room == most)))
            room -= staged_blocks([ends[group] - starts[group]], [weight], unit)
        yield list(map(slice, starts, ends))
