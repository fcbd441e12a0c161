"""Moves sequences between workers together with their KV blocks.

1. The source stops planning the sequence and leases its blocks. The sequence joins the target's queue.
2. At the head of that queue it reserves blocks, and the source is told to offer those that the target lacks.
3. Once they are offered and the source's last row is answered, the target is told to pull.
4. Its answer ends the lease, and the sequence runs on. If the blocks did not come, it computes them.

The first two usually happen once a prefill's last chunk is planned, so the copy is taken right behind it.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.replica import Replica
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.core.totals import Totals
from tercet_scheduler.core.transfer import EndTransfer, Offer, Pull, TransferCommand


@dataclass(eq=False, slots=True)
class Handover:
    source: Replica
    leased: Placement
    target: Replica
    reserved: Placement | None = None
    moved: slice | None = None  # Of both block tables. None until an offer, and if the target lacks nothing.
    transfer_id: int = 0
    address: str | None = None  # None until the offer is answered, and empty if it failed.

    @property
    def sequence(self) -> Sequence:
        return self.leased.sequence


class Handovers:
    def __init__(self, totals: Totals, transfer_ids: Iterator[int], stir: Callable[[str], None]) -> None:
        """`stir` is told of each worker that may have been given something to do."""
        self._totals = totals
        self._transfer_ids = transfer_ids
        self._stir = stir
        self._live: dict[int, Handover] = {}  # By sequence id.
        # Unanswered, by transfer id. Both outlive a hand-over that is given up, and a pull pins its blocks.
        self._offers: dict[int, Handover] = {}
        self._pulls: dict[int, Handover] = {}
        self._commands: defaultdict[str, deque[TransferCommand]] = defaultdict(deque)

    def next_command(self, worker: str) -> TransferCommand | None:
        commands = self._commands[worker]
        return commands.popleft() if commands else None

    def start(self, source: Replica, placement: Placement, target: Replica) -> None:
        source.hold(placement)
        target.add(placement.sequence, source=placement)
        self._live[placement.sequence.id] = Handover(source, placement, target)
        self.reserve(target)

    def reserve(self, target: Replica) -> None:
        """Takes on the hand-overs at the head of a target's queue, as far as it has room."""
        while reserved := target.reserve():
            handover = self._live[reserved.sequence.id]
            handover.reserved, leased = reserved, handover.leased
            size = target.capacity.block_size
            moved = slice(reserved.num_computed_tokens // size, -(-leased.num_computed_tokens // size))
            if blocks := leased.blocks[moved]:
                handover.moved, handover.transfer_id = moved, next(self._transfer_ids)
                self._offers[handover.transfer_id] = handover
                self._send(
                    handover.source, Offer(handover.transfer_id, leased.sequence.id, blocks, target.name)
                )
            self.proceed(leased.sequence)

    def proceed(self, sequence: Sequence) -> None:
        """Call it when one of a sequence's rows has been answered."""
        handover = self._live.get(sequence.id)
        if handover is None or handover.reserved is None or handover.leased.num_rows_in_flight:
            return
        if handover.moved is None:
            self._complete(handover, has_blocks=True)
        elif handover.address:
            handover.target.begin_pull(handover.reserved)
            self._pulls[handover.transfer_id] = handover
            blocks = handover.reserved.blocks[handover.moved]
            self._send(handover.target, Pull(handover.transfer_id, handover.address, blocks))
        elif handover.address is not None:
            self._complete(handover, has_blocks=False)

    def offered(self, worker: str, transfer_id: int, address: str) -> bool:
        handover = self._offers.get(transfer_id)
        if handover is None or handover.source.name != worker:
            raise ProtocolError(f"it answered offer {transfer_id}, which was not due")
        del self._offers[transfer_id]
        handover.address = address
        if is_live := self._is_live(handover):
            self.proceed(handover.sequence)
        return is_live

    def pulled(self, worker: str, transfer_id: int, *, succeeded: bool) -> bool:
        handover = self._pulls.get(transfer_id)
        if handover is None or handover.target.name != worker:
            raise ProtocolError(f"it answered pull {transfer_id}, which was not due")
        del self._pulls[transfer_id]
        assert handover.reserved is not None
        handover.target.end_pull(handover.reserved)
        self._stir(worker)
        if is_live := self._is_live(handover):
            self._complete(handover, has_blocks=succeeded)
        return is_live

    def expire(self, transfer_id: int) -> None:
        """Ends the lease of a pull that is overdue. The target computes the sequence, in other blocks."""
        handover = self._pulls.get(transfer_id)
        if handover is not None and self._is_live(handover):
            self._totals.failed_transfers += 1
            self.give_up(handover.sequence)
            handover.target.add(handover.sequence)

    def give_up(self, sequence: Sequence) -> bool:
        """Takes a sequence off both workers, if it is being handed over, and tells whether it was."""
        handover = self._live.get(sequence.id)
        if handover is None:
            return False
        is_pulling = handover.transfer_id in self._pulls
        self._end_lease(handover, failed=is_pulling)
        handover.target.remove(sequence)
        if is_pulling:
            self._send(handover.target, EndTransfer(handover.transfer_id, failed=True))
        return True

    def involving(self, replica: Replica) -> list[Sequence]:
        return [each.sequence for each in self._live.values() if replica in (each.source, each.target)]

    def forget(self, lost: Replica) -> None:
        """Stops expecting answers from a worker whose hand-overs have been given up."""
        self._offers = {key: each for key, each in self._offers.items() if each.source is not lost}
        self._pulls = {key: each for key, each in self._pulls.items() if each.target is not lost}
        self._commands.pop(lost.name, None)

    def _complete(self, handover: Handover, *, has_blocks: bool) -> None:
        assert handover.reserved is not None
        if has_blocks:
            handover.reserved.num_computed_tokens = handover.leased.num_computed_tokens
            self._totals.handovers += 1
        else:
            self._totals.failed_transfers += 1
        self._end_lease(handover, failed=not has_blocks)
        handover.target.resume(handover.reserved)

    def _end_lease(self, handover: Handover, *, failed: bool) -> None:
        del self._live[handover.sequence.id]
        handover.source.remove(handover.sequence)
        if handover.moved is not None:
            self._send(handover.source, EndTransfer(handover.transfer_id, failed))
        self._stir(handover.source.name)
        self._stir(handover.target.name)

    def _is_live(self, handover: Handover) -> bool:
        return self._live.get(handover.sequence.id) is handover

    def _send(self, replica: Replica, command: TransferCommand) -> None:
        self._commands[replica.name].append(command)
        self._stir(replica.name)
