"""A worker's half of KV transfers, for a FakeReplica. All workers share `network`, the open offers."""

from typing import NamedTuple

from tercet.v1 import worker_pb2
from tests.support.fake_tiers import BLOCK_BYTES, FakeTiers


def blocks_of(transfer):
    """The cache group and the id of each block in an Offer, a Pull or a Save."""
    groups = [group for group, count in enumerate(transfer.group_counts) for _ in range(count)]
    return list(zip(groups, transfer.block_ids, strict=True))


class _OnOffer(NamedTuple):
    address: str
    copies: list
    fingerprint: str
    is_foreign: bool
    is_prefix: bool


class FakeTransfers:
    """Its methods give lists of responses."""

    def __init__(self, address, device, network, tiers=None):
        self.address = address  # Empty makes every offer fail.
        self.tiers = tiers or FakeTiers()
        self.byte_seconds = 0  # What it says that pulling from a peer takes.
        self.pulls, self.saves = {}, {}  # Unanswered, by transfer id.
        self._offers = {}  # Open, by transfer id.
        self._device = device
        self._network = network

    def take(self, request):
        """A Pull or a Save stays open until `end_pull` or `end_save`."""
        match request.WhichOneof("body"):
            case "offer":
                return self._after_reports(offered=self._offer(request.offer))
            case "pull":
                self.pulls[request.pull.transfer_id] = request.pull
            case "save":
                self.saves[request.save.transfer_id] = request.save, self._copy_cached(request.save)
            case "touch":
                self.tiers.touch(request.touch)
            case "open_tiers":
                self.tiers.open(request.open_tiers.cache_epoch)
            case "end_transfer":
                transfer_id = request.end_transfer.transfer_id
                if self._offers.pop(transfer_id, None):
                    del self._network[transfer_id]
                if transfer_id in self.pulls:
                    return self.end_pull(transfer_id, "it was ended")
        self._check_staging()
        return self.tiers.take_reports()

    def end_pull(self, transfer_id, error=""):
        pull = self.pulls.pop(transfer_id)
        pulled = worker_pb2.Pulled(transfer_id=transfer_id, error=error)
        copies, is_foreign = None, False
        if pull.hashes and not error:
            copies, pulled.fetch_seconds = self.tiers.read(pull)
        elif not error and (offer := self._network.get(transfer_id)):
            assert offer.address == pull.address
            copies = offer.copies
            is_foreign = offer.is_foreign or offer.fingerprint != self._device.info.block_fingerprint
            assert not (is_foreign and offer.is_prefix), "a prefix is pulled from another mesh"
            pulled.fetch_seconds = self.byte_seconds * BLOCK_BYTES * len(copies)
        if copies:
            blocks = self._device.cache_blocks(pull.data_rank, blocks_of(pull))
            self._device.write_blocks(blocks, copies)
            self._device.mark_foreign(blocks, is_foreign)
            pulled.size_bytes = BLOCK_BYTES * len(copies)
        else:
            pulled.error = error or "there are no such blocks"
        return self._after_reports(pulled=pulled)

    def end_save(self, transfer_id, error=""):
        save, copies = self.saves.pop(transfer_id)
        if not error:
            self.tiers.write(save, copies)
        return self._after_reports(saved=worker_pb2.Saved(transfer_id=transfer_id, error=error))

    def close(self):
        while self._offers:
            del self._network[self._offers.popitem()[0]]

    def _after_reports(self, **body):
        return [*self.tiers.take_reports(), worker_pb2.StepResponse(**body)]

    def _check_staging(self):
        info = self._device.info
        counts = [
            count * (group.staging_weight or 1)
            for each in (
                *self._offers.values(),
                *self.pulls.values(),
                *(save for save, _ in self.saves.values()),
            )
            for count, group in zip(each.group_counts, info.cache_groups, strict=True)
        ]
        staged = sum(count + -count % (info.staging_unit_blocks or 1) for count in counts)
        assert staged <= info.staging_blocks, "the staging area overflowed"

    def _copy_cached(self, transfer):
        blocks = self._device.cache_blocks(transfer.data_rank, blocks_of(transfer))
        assert blocks
        assert self._device.foreign_blocks.isdisjoint(blocks), "a block of another mesh is passed on"
        return self._device.read_blocks(blocks)

    def _offer(self, offer):
        assert offer.transfer_id not in self._network
        offered, is_foreign = worker_pb2.Offered(transfer_id=offer.transfer_id), False
        if offer.hashes:
            copies, offered.fetch_seconds = self.tiers.read(offer)
        elif not offer.sequence_id:
            copies = self._copy_cached(offer)
        else:
            blocks = self._device.cache_blocks(offer.data_rank, blocks_of(offer))
            sequence = self._device.sequences[offer.sequence_id]
            assert blocks
            assert all(block in sequence.tables[block[0]] for block in blocks)
            copies, is_foreign = self._device.read_blocks(blocks, sequence), sequence.is_foreign
        if not (self.address and copies):
            offered.error = "it lacks the blocks" if self.address else "it has no address"
            return offered
        self._offers[offer.transfer_id], offered.address = offer, self.address
        self._check_staging()
        fingerprint = self._device.info.block_fingerprint
        self._network[offer.transfer_id] = _OnOffer(
            self.address, copies, fingerprint, is_foreign, not offer.sequence_id
        )
        return offered
