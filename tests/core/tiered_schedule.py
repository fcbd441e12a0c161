"""A random life of a cell whose workers have tiers, and pull prefixes from each other."""

import zlib

from tercet_scheduler.core.tiers import Tier
from tests.core.schedule import Schedule
from tests.support.fake_tiers import BLOCK_BYTES, DISK, HOST, tiered

_TIERS = {HOST: Tier.HOST, DISK: Tier.DISK}
_SIZES = [(0, 0), (3, 0), (200, 0), (200, 0), (0, 200), (5, 200), (20, 200), (5, 12)]  # In blocks.


class CacheMirror:
    """An observer that rebuilds the cache, and remembers what each hash stands for."""

    def __init__(self):
        self.copies = set()
        self.origins = {}

    def stored(self, place, group, block_hash, sequence, index):
        assert (place, group, block_hash) not in self.copies, "a copy is stored twice"
        assert sequence or place.tier is not Tier.DEVICE
        self.copies.add((place, group, block_hash))
        if sequence:
            self.origins[block_hash] = sequence, index

    def removed(self, place, group, block_hash):
        self.copies.remove((place, group, block_hash))


class TieredSchedule(Schedule):
    """Tiers hold from a few blocks to all, and take from no time to longer than computing."""

    def __init__(self, *arguments, meshes=("one",), **options):
        self._meshes = meshes
        self._mirror = CacheMirror()
        self._left = {}  # By name, the tiers and the arguments of workers that have gone.
        self._arguments = {}
        self._deleted = set()
        super().__init__(*arguments, **options)
        self._core.token_seconds = self._rng.choice([0, 1, 1])

    def converse(self, _):
        """A next turn, whose prefix may be anywhere by now."""
        rng, done = self._rng, [each for each in self._core.sequences if each.finished]
        if done:
            last = rng.choice(done)
            prompt = list(last.token_ids[: self._pool_tokens - 1])
            self._add(prompt, last.cache_salt, self._adapters[last.id], most_tokens=3)

    def end_save(self, name):
        worker = self._core.workers[name]
        if name not in self._silent and worker.transfers.saves:
            error = "the copy failed" if self._rng.random() < 0.05 else ""
            worker.end_save(self._rng.choice(list(worker.transfers.saves)), error)

    def rush(self, name):
        """Sends all that there is and takes every answer, which lets a short schedule get far."""
        worker = self._core.workers[name]
        for _ in range(3):
            self.send(name)
        while name not in self._silent and worker.inbox:
            self.work(name)
        if name not in self._silent:
            for transfer_id in list(worker.transfers.saves):
                worker.end_save(transfer_id)
            for transfer_id in list(worker.transfers.pulls)[:2]:
                worker.end_pull(transfer_id)
        while worker.outbox:
            self.receive(name)

    def restart(self, name):
        self.die(name), self.notice(name)
        self._join(name, self._rng.choice(self._roles))

    def delete_files(self, name):
        """The worker finds out only when it reads them."""
        for held in self._core.workers[name].transfers.tiers.blocks.values():
            for key in self._rng.sample(list(held), len(held) // 2):
                del held[key]
                self._deleted.add(key)

    def expire_lease(self, name):
        if pulls := list(self._core.workers[name].transfers.pulls):
            self._core.cell.expire_lease(self._rng.choice(pulls))

    def expire_offers(self, name):
        for request in list(self._core.workers[name].inbox):
            if request.HasField("offer") and not request.offer.sequence_id:
                self._core.cell.expire_offer(request.offer.transfer_id)

    def _observer(self):
        return self._mirror

    def _join(self, name, role):
        rng = self._rng
        if name in self._left:  # Its process has restarted, or only its stream.
            kept = self._left.pop(name)
            if rng.random() < 0.7:
                kept.restart()
            self._seen["kept_blocks"] += sum(map(len, kept.blocks.values()))
        else:
            kept, sizes = None, rng.choice(_SIZES)
            own = {"block_fingerprint": rng.choice(self._meshes), "shares_tiers": rng.random() < 0.5}
            self._arguments[name] = next(self._shapes) | own | tiered(*sizes)
        self._core.join(name, role, kept, **self._arguments[name])
        transfers, slow = self._core.workers[name].transfers, self._block_size / BLOCK_BYTES
        transfers.byte_seconds = rng.choice([0, slow / 20, slow * 2])
        transfers.tiers.byte_seconds = {HOST: slow / 100, DISK: rng.choice([slow / 10, slow * 2])}

    def _remove(self, name):
        self._left[name] = self._core.workers[name].transfers.tiers
        super()._remove(name)

    def _check_end(self):
        cell, totals = self._core.cell, self._core.cell.tier_totals
        copies = {copy for each in cell.workers.values() for copy in each.cached_blocks()}
        assert self._mirror.copies == copies, "the observer's cache is not the scheduler's"
        for name, scheduler in cell.workers.items():
            self._check_tiers(name, copies)
            assert not cell._transfers.is_staging(name), "staging has leaked"
            for device in (rank.kv_cache.device for rank in scheduler.dp_ranks):
                assert not device.tiers.saving
                assert not (device.unsaved and (device.unsaved.first or device.unsaved.departures))
        assert totals.restored_tokens.total() <= cell.totals.cached_tokens
        self._seen.update({f"restores from {source}": count for source, count in totals.restores.items()})
        self._seen.update(failed_restores=totals.failed_restores.total(), declined=totals.declined_restores)

    def _check_tiers(self, name, copies):
        """The index has what the tiers have, and each copy holds the tokens that its hash stands for."""
        held = set()
        for (tier, tier_rank), blocks in self._core.workers[name].transfers.tiers.blocks.items():
            for (group, block_hash), (_, slots) in blocks.items():
                held.add(((name, tier_rank, _TIERS[tier]), group, block_hash))
                sequence, index = self._mirror.origins[block_hash]
                content = b"".join(
                    each.to_bytes(4) for each in sequence.token_ids[: (index + 1) * self._block_size]
                )
                assert slots[-1] == zlib.crc32(content, self._adapters[sequence.id]), (
                    "a wrong block was saved"
                )
        indexed = {each for each in copies if each[0].worker == name and each[0].tier is not Tier.DEVICE}
        assert held <= indexed
        assert {each[1:] for each in indexed - held} <= self._deleted
