"""A fake worker's host memory and disk. Like the real ones, they outlive its streams."""

from collections import OrderedDict, defaultdict

from tercet.v1 import worker_pb2
from tercet_common.protocol import BLOCK_HASH_BYTES

HOST, DISK = worker_pb2.TIER_HOST, worker_pb2.TIER_DISK
BLOCK_BYTES = 1000


def tiered(host=0, disk=0):
    """Arguments of `worker_info`, for tiers of so many blocks."""
    sizes = {HOST: host, DISK: disk}
    tiers = [
        worker_pb2.TierInfo(tier=tier, size_bytes=size * BLOCK_BYTES) for tier, size in sizes.items() if size
    ]
    return {"tiers": tiers}


def split_hashes(joined):
    return [joined[start : start + BLOCK_HASH_BYTES] for start in range(0, len(joined), BLOCK_HASH_BYTES)]


def keys_of(transfer):
    """The cache group and the hash of each block in a Save, an Offer or a Pull."""
    groups = [group for group, count in enumerate(transfer.group_counts) for _ in range(count)]
    return list(zip(groups, split_hashes(transfer.hashes), strict=True))


class FakeTiers:
    def __init__(self):
        # By tier and tier rank, and then by group and hash. The least recently used is first.
        self.blocks = defaultdict(OrderedDict)
        self.epoch = 0
        self.byte_seconds = {HOST: 0, DISK: 0}  # What it says that reading takes.
        self.is_frozen = False  # The disk takes no epoch, and a read of it is not answered.
        self._info = None
        self._changes = None  # Not yet reported. None until a stream has opened the tiers.
        self._is_report_due = False

    def connect(self, info):
        """Begins a stream. Gives the worker's handshake."""
        self._info, self._changes, self._is_report_due = info, None, False
        handshake = worker_pb2.WorkerInfo(cache_epoch=self.epoch)
        handshake.MergeFrom(info)
        return handshake

    def restart(self):
        for place in [place for place in self.blocks if place[0] == HOST]:
            del self.blocks[place]

    def open(self, epoch):
        if self._changes is None:
            self._changes = [(place, key, False) for place, held in self.blocks.items() for key in held]
        if epoch > self.epoch and not self.is_frozen:
            self.epoch = epoch
            for place, held in self.blocks.items():
                self._changes += [(place, key, True) for key in held]
                held.clear()
        self._is_report_due = True

    def take_reports(self):
        if not (self._changes or self._is_report_due):
            return []
        report = worker_pb2.TierReport(cache_epoch=self.epoch)
        for (tier, tier_rank), (group, block_hash), removed in self._changes:
            report.changes.add(
                tier=tier, tier_rank=tier_rank, group=group, hashes=block_hash, removed=removed
            )
        self._changes, self._is_report_due = [], False
        return [worker_pb2.StepResponse(tier_report=report)]

    def write(self, save, copies):
        for place, size in self._places(save.data_rank):
            held = self.blocks[place]
            for key, copy in zip(keys_of(save), copies, strict=True):
                held[key] = copy
                held.move_to_end(key)
                self._changes.append((place, key, False))
                if len(held) > size:
                    self._changes.append((place, held.popitem(last=False)[0], True))

    def touch(self, touch):
        for place, _ in self._places(touch.data_rank):
            for block_hash in split_hashes(touch.hashes):
                for group in range(len(self._info.cache_groups)):
                    if (group, block_hash) in self.blocks[place]:
                        self.blocks[place].move_to_end((group, block_hash))

    def is_stuck(self, transfer):
        in_host = self.blocks[HOST, self._info.block_pools[transfer.data_rank].tier_rank]
        return self.is_frozen and any(key not in in_host for key in keys_of(transfer))

    def read(self, transfer):
        """Gives the blocks, or None if any is missing, and the seconds that it took."""
        copies, seconds, places = [], 0, [place for place, _ in self._places(transfer.data_rank)]
        for key in keys_of(transfer):
            if place := next((each for each in places if key in self.blocks[each]), None):
                self.blocks[place].move_to_end(key)
                copies.append(self.blocks[place][key])
                seconds += self.byte_seconds[place[0]] * BLOCK_BYTES
            else:
                self._changes += [(place, key, True) for place in places]
        return copies if len(copies) == sum(transfer.group_counts) else None, seconds

    def _places(self, data_rank):
        assert self._changes is not None, "the tiers were not opened"
        tier_rank = self._info.block_pools[data_rank].tier_rank
        return [((each.tier, tier_rank), each.size_bytes // BLOCK_BYTES) for each in self._info.tiers]
