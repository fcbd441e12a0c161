"""A worker's half of hand-over, for a FakeReplica. All workers share `network`, the open offers."""

from tercet.v1 import worker_pb2

BLOCK_BYTES = 1000


def blocks_of(transfer):
    """The cache group and the id of each block in an Offer or a Pull."""
    groups = [group for group, count in enumerate(transfer.group_counts) for _ in range(count)]
    return list(zip(groups, transfer.block_ids, strict=True))


class FakeTransfers:
    def __init__(self, address, device, network):
        self.address = address  # Empty makes every offer fail.
        self.pulls = {}  # Unanswered, by transfer id.
        self._offers = {}  # Open, by transfer id.
        self._device = device
        self._network = network

    def take(self, request):
        """Gives the answer to an Offer, Pull or EndTransfer, if it has one yet."""
        if request.HasField("offer"):
            return self._offer(request.offer)
        if request.HasField("pull"):
            self.pulls[request.pull.transfer_id] = request.pull
            self._check_staging()
            return None
        transfer_id = request.end_transfer.transfer_id
        if self._offers.pop(transfer_id, None):
            del self._network[transfer_id]
        return self.end_pull(transfer_id, "it was ended") if transfer_id in self.pulls else None

    def end_pull(self, transfer_id, error=""):
        pull = self.pulls.pop(transfer_id)
        pulled = worker_pb2.Pulled(transfer_id=transfer_id)
        if error or transfer_id not in self._network:
            pulled.error = error or "there is no such offer"
        else:
            address, blocks = self._network[transfer_id]
            assert address == pull.address
            self._device.write_blocks(self._device.cache_blocks(pull.data_rank, blocks_of(pull)), blocks)
            pulled.size_bytes = BLOCK_BYTES * len(blocks)
        return worker_pb2.StepResponse(pulled=pulled)

    def close(self):
        while self._offers:
            del self._network[self._offers.popitem()[0]]

    def _check_staging(self):
        info = self._device.info
        counts = [
            count * (group.staging_weight or 1)
            for each in (*self._offers.values(), *self.pulls.values())
            for count, group in zip(each.group_counts, info.cache_groups, strict=True)
        ]
        staged = sum(count + -count % (info.staging_unit_blocks or 1) for count in counts)
        assert staged <= info.staging_blocks, "the staging area overflowed"

    def _offer(self, offer):
        assert offer.transfer_id not in self._network
        assert offer.block_ids
        blocks = self._device.cache_blocks(offer.data_rank, blocks_of(offer))
        sequence = self._device.sequences[offer.sequence_id]
        assert all(block in sequence.tables[block[0]] for block in blocks)
        if self.address:
            self._offers[offer.transfer_id] = offer
            self._check_staging()
            self._network[offer.transfer_id] = self.address, self._device.read_blocks(blocks, sequence)
        error = "" if self.address else "it has no address"
        offered = worker_pb2.Offered(transfer_id=offer.transfer_id, address=self.address, error=error)
        return worker_pb2.StepResponse(offered=offered)
