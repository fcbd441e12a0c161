"""One host's tiers. They keep the parts of blocks that its own devices hold, and outlive step streams."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import jax

from tercet.v1.worker_pb2 import TIER_DISK, TIER_HOST, TierInfo
from tercet_common.errors import StartupError
from tercet_common.settings import WorkerSettings
from tercet_runtime.execution.capacity import mebibytes
from tercet_worker.errors import TransferError
from tercet_worker.kv_tiers.arenas import HostBlock
from tercet_worker.kv_tiers.block_format import BlockFormat, aligned_bytes
from tercet_worker.kv_tiers.disk_health import DaemonThreads
from tercet_worker.kv_tiers.disk_tier import DiskTier
from tercet_worker.kv_tiers.folder import Folder
from tercet_worker.kv_tiers.host_tier import HostTier
from tercet_worker.kv_tiers.journal import BlockKind, Change, Journal, Update
from tercet_worker.kv_tiers.segments import Segment, SegmentFormat, SegmentName
from tercet_worker.kv_tiers.sizes import check_host_memory, host_tier_bytes
from tercet_worker.kv_tiers.start_checks import check_folder, folder_path
from tercet_worker.kv_transfer.block_copier import (
    BlockCopier,
    PieceShapes,
    Selection,
    device_errors_fail_transfer,
)
from tercet_worker.kv_transfer.pieces import HashesByGroup, Piece
from tercet_worker.kv_transfer.staging import Awaited

type _Blocks = dict[bytes, HostBlock]
type _Span = tuple[BlockKind, list[bytes]]  # A piece's kind, and its hashes up to the padding.

_READING_THREADS = 4
_RESTORING_THREADS = 2
_HEALTH_POLL_SECONDS = 0.25
_CLOSE_SECONDS = 5


class Tiers:
    """No method but `close` waits for a device or a disk.

    Saves, touches and changes of listener or epoch take effect in the order of their calls.
    """

    def __init__(self, copier: BlockCopier, settings: WorkerSettings, block_fingerprint: str) -> None:
        """Raises StartupError."""
        self._copier = copier
        self._tier_ranks = copier.device.layout.tier_ranks
        self._formats = dict(_block_formats(copier))
        self._journal = Journal()
        self._host_bytes = host_tier_bytes(copier.device.capacity, settings)
        self._host = self._open_host()
        self._disk_bytes = int(settings.kv_offloading_disk_size * 2**30) if settings.kv_offloading_dir else 0
        self._disk = self._open_disk(settings, block_fingerprint)
        self.epoch = self._journal.epoch  # The highest that it has been given.
        # A save waits for the steps ahead of its copy, so a restore must not queue behind one.
        self._saver = ThreadPoolExecutor(1, "kv-save")
        self._restorers = ThreadPoolExecutor(_RESTORING_THREADS, "kv-restore")
        self._readers = DaemonThreads(_READING_THREADS if self._disk else 0, "kv-disk-read")

    def describe(self, num_hosts: int) -> list[TierInfo]:
        """The replica's tiers. Its hosts may share a folder, so a disk's size is that of one."""
        sizes = {TIER_HOST: num_hosts * self._host_bytes, TIER_DISK: self._disk_bytes}
        return [TierInfo(tier=tier, size_bytes=size) for tier, size in sizes.items() if size]

    def save(self, blocks: Selection, hashes: HashesByGroup, pieces: list[Piece]) -> Future[None]:
        """Copy gathered pieces to host memory, and queue them for the disk. It may raise TransferError."""
        for array in (array for piece in pieces for array in piece.values()):
            array.copy_to_host_async()
        return self._saver.submit(self._save, self._spans(blocks, hashes), pieces)

    async def restore(self, blocks: Selection, hashes: HashesByGroup, filling: list[Awaited]) -> list[Piece]:
        """Put blocks on the devices, as pieces. Raises TransferError, and may be cancelled at any time.

        It appends to `filling` the work that takes the devices' memory until it is done.
        """
        spans, shapes = self._spans(blocks, hashes), self._copier.shapes(blocks)
        found = await self._find(
            {kind: list(hashes[kind.group]) for kind, _ in spans if kind in self._formats}
        )
        filling.append(restoring := self._restorers.submit(self._to_devices, spans, shapes, found))
        return await asyncio.wrap_future(restoring)

    def touch(self, dp_rank: int, hashes: list[bytes]) -> None:
        self._saver.submit(self._touch, self._tier_ranks[dp_rank], hashes)

    def watch(self, listener: Callable[[Update], None] | None) -> None:
        """Tell the listener all that the tiers hold, and then each change. Any earlier one hears no more."""
        self._saver.submit(self._watch, listener)

    def set_epoch(self, epoch: int) -> None:
        """Empty the tiers if the epoch is higher than theirs."""
        self._saver.submit(self._begin_epoch, epoch if epoch > self.epoch else None)
        self.epoch = max(self.epoch, epoch)

    def close(self) -> None:
        """Wait a few seconds for the blocks that are on their way to the disk. Later ones do not reach it."""
        if self._disk:
            wait([self._saver.submit(lambda: None)], _CLOSE_SECONDS)
            self._disk.close(_CLOSE_SECONDS)
            self._readers.close()

    def _open_host(self) -> HostTier:
        sizes = {kind: each.num_bytes for kind, each in self._formats.items()}
        _check_size("--kv-offloading-size", self._host_bytes, sum(sizes.values()))
        check_host_memory(self._host_bytes)
        try:
            return HostTier(sizes, self._host_bytes, self._journal)
        except OSError as error:
            raise StartupError(
                f"Cannot reserve {mebibytes(self._host_bytes)} for --kv-offloading-size: {error.strerror}."
            ) from None

    def _open_disk(self, settings: WorkerSettings, block_fingerprint: str) -> DiskTier | None:
        if (path := folder_path(settings)) is None:
            return None
        formats = {
            kind: SegmentFormat(repr((block_fingerprint, *kind)), each)
            for kind, each in self._formats.items()
        }
        least = sum(each.file_bytes(1) for each in formats.values())
        _check_size("--kv-offloading-disk-size", self._disk_bytes, least)
        prefixes = {each.prefix for each in formats.values()}
        names = filter(None, map(SegmentName.parse, check_folder(path)))
        self._journal.epoch = max((each.epoch for each in names if each.prefix in prefixes), default=0)
        return DiskTier(Folder(path, self._disk_bytes), formats, self._journal, self._host_bytes // 2)

    def _spans(self, blocks: Selection, hashes: HashesByGroup) -> list[_Span]:
        spans, starts = [], [0] * len(hashes)
        for group, ids in self._copier.split(blocks.block_ids):
            start, starts[group] = starts[group], starts[group] + len(ids)
            kind = BlockKind(self._tier_ranks[blocks.dp_rank], group)
            spans.append((kind, list(hashes[group][start : starts[group]])))
        return spans

    def _save(self, spans: list[_Span], pieces: list[Piece]) -> None:
        for kind in dict.fromkeys(kind for kind, _ in spans if kind in self._formats):
            own = [
                (hashes, piece) for (each, hashes), piece in zip(spans, pieces, strict=True) if each == kind
            ]
            self._save_kind(kind, own)

    def _save_kind(self, kind: BlockKind, pieces: list[tuple[list[bytes], Piece]]) -> None:
        wanted = dict.fromkeys(each for hashes, _ in pieces for each in hashes)
        held = self._host.find(kind, wanted)
        new = self._host.allocate(kind, [each for each in wanted if each not in held])
        with device_errors_fail_transfer():
            for hashes, piece in pieces:
                places = {place: new[each].data for place, each in enumerate(hashes) if each in new}
                self._formats[kind].to_host(piece, places)
        self._host.add(kind, new)
        if self._disk:
            self._disk.write(kind, held | new)

    async def _find(self, wanted: dict[BlockKind, list[bytes]]) -> dict[BlockKind, _Blocks]:
        """Bring blocks into host memory, reading the segments that have the missing ones all at once."""
        on_disk: defaultdict[tuple[BlockKind, Segment], list[bytes]] = defaultdict(list)
        with self._journal.lock:
            found = {kind: self._host.find(kind, hashes) for kind, hashes in wanted.items()}
            for kind, hashes in wanted.items():
                missing = [each for each in hashes if each not in found[kind]]
                for block_hash, segment in self._locate(kind, missing):
                    on_disk[kind, segment].append(block_hash)
        if not (disk := self._disk):
            return found
        disk.touch((kind, each) for kind, hashes in wanted.items() for each in hashes)
        if on_disk:
            for (kind, _), blocks in zip(on_disk, await self._read_all(disk, on_disk), strict=True):
                found[kind] |= blocks
        return found

    def _locate(self, kind: BlockKind, hashes: list[bytes]) -> list[tuple[bytes, Segment]]:
        segments = {each: self._disk.index.find(kind, each) if self._disk else None for each in hashes}
        if missing := [each for each, segment in segments.items() if not segment]:
            tiers = (TIER_HOST, TIER_DISK) if self._disk else (TIER_HOST,)
            self._journal.record(Change(tier, kind, missing, removed=True) for tier in tiers)
            raise TransferError(f"{len(missing)} of the blocks are in no tier")
        return [(each, segment) for each, segment in segments.items() if segment]

    async def _read_all(
        self, disk: DiskTier, wanted: dict[tuple[BlockKind, Segment], list[bytes]]
    ) -> list[_Blocks]:
        if not disk.health.is_hung():
            reads = [self._readers.submit(self._read, disk, *key, hashes) for key, hashes in wanted.items()]
            # Every read ends before a failure is answered, so that all of the damage has been reported.
            everything = asyncio.gather(*map(asyncio.wrap_future, reads), return_exceptions=True)
            try:
                while not disk.health.is_hung():
                    if (await asyncio.wait([everything], timeout=_HEALTH_POLL_SECONDS))[0]:
                        return _unless_failed(everything.result())
            finally:
                for read in reads:
                    read.cancel()
        raise TransferError("the disk is not answering")

    def _read(self, disk: DiskTier, kind: BlockKind, segment: Segment, hashes: list[bytes]) -> _Blocks:
        """Read straight into the host tier, as far as it has room."""
        kept = self._host.allocate(kind, hashes)
        size = self._formats[kind].num_bytes
        blocks = kept | {each: HostBlock(aligned_bytes(size)) for each in hashes if each not in kept}
        disk.read(kind, segment, {key: block.data for key, block in blocks.items()})
        self._host.add(kind, kept)
        return blocks

    def _to_devices(
        self, spans: list[_Span], shapes: list[PieceShapes], found: dict[BlockKind, _Blocks]
    ) -> list[Piece]:
        with device_errors_fail_transfer():
            pieces = [
                self._formats[kind].to_devices([found[kind][each].data for each in hashes], own)
                if own
                else {}
                for (kind, hashes), own in zip(spans, shapes, strict=True)
            ]
            jax.block_until_ready([list(piece.values()) for piece in pieces])
        return pieces

    def _touch(self, tier_rank: int, hashes: list[bytes]) -> None:
        kinds = [kind for kind in self._formats if kind.tier_rank == tier_rank]
        keys = [(kind, each) for each in hashes for kind in kinds]
        self._host.touch(keys)
        if self._disk:
            self._disk.touch(keys)

    def _watch(self, listener: Callable[[Update], None] | None) -> None:
        with self._journal.lock:
            self._journal.listener = listener
            if listener:
                self._journal.record(
                    self._host.contents() + (self._disk.index.contents() if self._disk else [])
                )
                self._journal.tell()

    def _begin_epoch(self, epoch: int | None) -> None:
        with self._journal.lock:
            if epoch is not None:
                self._host.clear()
                if self._disk:
                    self._disk.begin_epoch(epoch)
                else:
                    self._journal.epoch = epoch
            self._journal.tell()


def open_tiers(copier: BlockCopier, settings: WorkerSettings, block_fingerprint: str) -> Tiers | None:
    is_wanted = settings.has_kv_tiers and copier.device.capacity.has_cache
    return Tiers(copier, settings, block_fingerprint) if is_wanted else None


def _block_formats(copier: BlockCopier) -> Iterator[tuple[BlockKind, BlockFormat]]:
    """There is none for a rank that has no device on this host."""
    one_of_each = [[0]] * len(copier.device.capacity.groups)
    for tier_rank in dict.fromkeys(copier.device.layout.tier_ranks):
        for group, shapes in enumerate(copier.shapes(Selection(tier_rank, one_of_each, by_layer=False))):
            if shapes:
                yield BlockKind(tier_rank, group), BlockFormat(shapes)


def _check_size(flag: str, size_bytes: int, least_bytes: int) -> None:
    if size_bytes < least_bytes:
        raise StartupError(
            f"{flag} is in GiB, and gives this host {size_bytes:,} bytes, but a block of each KV cache group "
            f"takes {least_bytes:,}."
        )


def _unless_failed(results: Sequence[_Blocks | BaseException]) -> list[_Blocks]:
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise TransferError(str(errors[0]))  # A new one, since the first's traceback holds blocks.
    return [each for each in results if isinstance(each, dict)]
