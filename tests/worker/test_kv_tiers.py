"""A worker's tiers, through its step stream."""

import asyncio
import contextlib
import errno
import os
import shutil
import stat
import threading

import pytest

from tercet.v1.worker_pb2 import TIER_DISK, TIER_HOST
from tercet_common.errors import StartupError
from tercet_runtime import compilation_counter
from tercet_worker.kv_tiers import disk_health, disk_tier, folder, messages, start_checks
from tercet_worker.kv_tiers.block_format import PAGE_BYTES
from tercet_worker.replica import Replica
from tests.support.step_client import StepClient, new_sequence
from tests.support.tier_client import TierClient, hashes_of
from tests.support.toy_model import BLOCK_BYTES, ToyPlatform, toy_model, toy_settings
from tests.worker.cases import PROMPT, assert_continues, expected_output, prefill
from tests.worker.conftest import serving
from tests.worker.test_kv_transfer import staged_arrays
from tests.worker.test_step_stream import INVALID

GIB_OF_BLOCK = PAGE_BYTES / 2**30  # A toy block takes one page.
TOKENS = (PROMPT * 3)[:27]
A, B, C = (hashes_of(name, 7) for name in "abc")  # For the blocks of those tokens.


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(disk_tier, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(messages, "REPORT_SECONDS", 0.005)


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
async def start(compiled, disk):
    """Starts a worker with room for so many blocks, and gives its client."""

    async def start(host=64, on_disk=None, build="build", **changes):
        if host:
            changes["kv_offloading_size"] = host * GIB_OF_BLOCK
        if on_disk:
            changes |= {"kv_offloading_dir": str(disk), "kv_offloading_disk_size": on_disk * GIB_OF_BLOCK}
        fingerprints = {"weights_fingerprint": "w", "tokenizer_fingerprint": "t", "build_fingerprint": build}
        replica = Replica(toy_model(), ToyPlatform(), toy_settings(**changes), cache=compiled, **fingerprints)
        stack.callback(replica.close)
        worker = await stack.enter_async_context(serving(replica))
        client = await TierClient.open(worker.channel)
        client.worker = worker
        return client

    async with contextlib.AsyncExitStack() as stack:
        yield start


async def save(client, *names):
    """Saves the blocks of TOKENS under each list of hashes, and waits until any disk has them."""
    if 1 not in client.blocks:
        await prefill(client, new_sequence(1, TOKENS))
    for hashes in names:
        assert not (await client.save(client.blocks[1], hashes)).error
        if len(client.info.tiers) > 1:
            await client.until(lambda own=hashes: client.held[TIER_DISK] >= {*own})


async def assert_restores(client, hashes):
    pulled = await client.restore(block_ids := client.take_blocks(7), hashes)
    assert (pulled.error, pulled.size_bytes) == ("", 7 * BLOCK_BYTES)
    assert pulled.fetch_seconds > 0
    await assert_continues(client, max(client.blocks, default=1) + 1, TOKENS, block_ids)


def files_in(disk):
    return sorted(disk.glob("*.tercet-kv"), key=lambda path: path.stat().st_mtime_ns)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


async def test_blocks_return_from_host_memory_also_to_the_next_scheduler(start):
    client, staged = await start(), len(staged_arrays())
    before = compilation_counter.count()
    assert [(each.tier, each.size_bytes) for each in client.info.tiers] == [(TIER_HOST, 64 * PAGE_BYTES)]
    await save(client, A)
    assert client.held == {TIER_HOST: {*A}}
    await client.close()

    client = await TierClient.open(client.worker.channel)
    assert client.held == {TIER_HOST: {*A}}
    await client.step({9: 1}, added=[new_sequence(9, [1])])  # So that the blocks below are other ones.
    await assert_restores(client, A)
    assert "1 of the blocks are in no tier" in (await client.restore([0, 1], [A[0], B[0]])).error
    assert compilation_counter.count() == before
    assert len(staged_arrays()) == staged


async def test_a_save_copies_what_earlier_plans_wrote_before_a_later_one_overwrites_it(start):
    client = await start()
    await client.send({1: 16}, added=[new_sequence(1, TOKENS[:16])])
    await client.write(save={"transfer_id": 1, "block_ids": client.blocks[1], "hashes": b"".join(A[:4])})
    await client.step({2: 16}, added=[new_sequence(2, [7] * 16)], prefixes={2: client.blocks[1]})
    await client.result()
    await client.answer("saved")
    block_ids = client.take_blocks(4)
    assert not (await client.restore(block_ids, A[:4])).error
    await assert_continues(client, 3, TOKENS[:16], block_ids)


async def test_the_least_recently_used_blocks_leave_host_memory(start):
    client = await start(host=16)
    await save(client, A, B)
    for block_hash in A * 300:  # More messages than the inbox has places.
        await client.touch([block_hash])
    await save(client, C)
    assert client.held[TIER_HOST] == {*A, *B[5:], *C}
    await assert_restores(client, A)

    tiny = await start(host=3)
    await save(tiny, A)
    assert tiny.held[TIER_HOST] == {*A[:3]}


async def test_a_restarted_worker_of_the_same_build_finds_its_blocks_in_private_files(start, disk):
    umask = os.umask(0)
    try:
        await save(await start(on_disk=999), A)  # It is never closed, as if it were killed.
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (disk, *disk.iterdir())} == {0o700, 0o600}

    client = await start(host=None, on_disk=999)
    assert client.held == {TIER_DISK: {*A}}
    await assert_restores(client, A)
    assert client.held[TIER_HOST] == {*A}
    await assert_restores(await start(host=2, on_disk=999), A)

    other = await start(on_disk=999, build="another")
    assert other.info.block_fingerprint != client.info.block_fingerprint
    assert not other.held


async def test_a_worker_that_stops_first_writes_what_is_waiting(start, disk, monkeypatch):
    monkeypatch.setattr(disk_tier, "TICK_SECONDS", 1000)
    client = await start(on_disk=999)
    await prefill(client, new_sequence(1, TOKENS))
    await client.save(client.blocks[1], A)
    await client.close()
    assert not files_in(disk)
    await client.worker.servicer.close(0)
    assert (await start(on_disk=999)).held == {TIER_DISK: {*A}}


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def swap_blocks(path, _):
    content, size = path.read_bytes(), PAGE_BYTES
    path.write_bytes(
        content[:size] + content[2 * size : 3 * size] + content[size : 2 * size] + content[3 * size :]
    )


def link_to_copy(path, _):
    path.symlink_to(path.rename(path.parent.parent / "copy"))


def make_pipe(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "a bit of a block": lambda path, _: flip(path, 3 * PAGE_BYTES + 5),
    "truncated": lambda path, _: os.truncate(path, 5 * PAGE_BYTES + 1),
    "emptied": lambda path, _: os.truncate(path, 0),
    "blocks swapped": swap_blocks,
    "another's content": lambda path, other: shutil.copyfile(other, path),
    "writable by all": lambda path, _: path.chmod(0o666),
    "a link": link_to_copy,
    "a pipe": make_pipe,
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_or_foreign_file_is_given_up_and_its_blocks_can_be_saved_again(
    start, disk, damage, caplog
):
    writer = await start(on_disk=999)
    await save(writer, A)
    await writer.save(writer.blocks[1][::-1], B[::-1])  # So that the two files differ at each place.
    writer.worker.servicer._replica.close()
    client = await start(on_disk=999)
    DAMAGE[damage](*files_in(disk))

    assert "cannot read the disk" in (await client.restore(client.take_blocks(7), A)).error
    assert client.held == {TIER_DISK: {*B}}
    (line,) = warnings(caplog)
    assert line.startswith(f"Cannot read KV blocks in {disk}, so they will be recomputed")
    await assert_restores(client, B)
    await save(client, A)


async def test_a_file_that_two_restores_find_damaged_does_not_stop_the_writing(start, disk, monkeypatch):
    writer = await start(on_disk=999)
    await save(writer, A)
    writer.worker.servicer._replica.close()
    monkeypatch.setattr(disk_tier, "TICK_SECONDS", 1000)
    client = await start(on_disk=999)
    (damaged,) = files_in(disk)
    os.truncate(damaged, PAGE_BYTES)
    both_reading, reading = threading.Barrier(2, timeout=30), disk_tier.reading
    monkeypatch.setattr(disk_tier, "reading", lambda path: (both_reading.wait(), reading(path))[1])
    for block_hash in A[:2]:
        await client.send_restore(client.take_blocks(1), [block_hash])
    assert all([(await client.answer("pulled")).error for _ in range(2)])

    await prefill(client, new_sequence(1, TOKENS))
    await client.save(client.blocks[1], B)
    client.worker.servicer._replica.close()
    assert [path.stat().st_size for path in files_in(disk)] == [8 * PAGE_BYTES]


async def test_files_that_are_damaged_at_the_start_are_deleted_with_one_line_in_the_log(start, disk, caplog):
    writer = await start(on_disk=999)
    await save(writer, A, B, C, hashes_of("d", 7))
    writer.worker.servicer._replica.close()
    first, second, sound, last = files_in(disk)
    flip(first, 30)
    os.truncate(second, 2 * PAGE_BYTES)
    shutil.copyfile(sound, last)

    client = await start(on_disk=999)
    client.worker.servicer._replica.close()
    assert client.held == {TIER_DISK: {*C}}
    assert files_in(disk) == [sound]
    assert len(warnings(caplog)) == 1


async def test_the_limit_covers_stale_builds_and_only_tercets_own_files_are_deleted(start, disk, tmp_path):
    stale = await start(on_disk=999, build="stale")
    await save(stale, A, B)
    stale.worker.servicer._replica.close()
    stale_files = files_in(disk)
    (draft := disk / f"{'0' * 32}-0-{'0' * 16}.tercet-kv.draft").write_bytes(bytes(PAGE_BYTES))
    (tmp_path / "target").write_text("theirs")
    (link := disk / f"{'1' * 32}-0-{'1' * 16}.tercet-kv").symlink_to(tmp_path / "target")
    (notes := disk / "notes.tercet-kv").write_bytes(bytes(99 * PAGE_BYTES))
    os.utime(notes, (0, 0))

    client = await start(on_disk=42)  # Each of its files has two blocks at most.
    await save(client, A, B, C)
    await client.touch(A)
    await save(client, D := hashes_of("d", 7))
    assert not any(path.exists() for path in (*stale_files, draft))
    assert link.read_text() == "theirs"
    own = {*disk.iterdir()} - {link, notes}
    assert notes.exists()
    assert sum(path.stat().st_size for path in own) <= 42 * PAGE_BYTES
    assert {*A, *C, *D} <= client.held[TIER_DISK] < {*A, *B, *C, *D}


async def test_workers_that_share_a_folder_see_each_others_blocks_and_keep_one_limit(start, disk):
    first, second = await start(on_disk=24), await start(on_disk=24)
    await save(first, A)
    await second.until(lambda: second.held[TIER_DISK] == {*A})
    await assert_restores(second, A)
    await save(second, B, C)
    await first.until(lambda: first.held[TIER_DISK] >= {*C} and not first.held[TIER_DISK] & {*A})
    assert sum(path.stat().st_size for path in disk.iterdir()) <= 24 * PAGE_BYTES


async def test_the_folder_may_be_deleted_while_serving(start, disk, caplog):
    client = await start(host=14, on_disk=999)
    await save(client, A, B, C)
    shutil.rmtree(disk)
    assert (await client.restore(client.take_blocks(7), A)).error
    await client.until(lambda: not client.held[TIER_DISK])
    await save(client, A)
    assert stat.S_IMODE(disk.stat().st_mode) == 0o700
    await assert_restores(await start(on_disk=999), A)
    assert not warnings(caplog)


async def test_a_folder_that_others_come_to_be_able_to_write_is_not_used(start, disk, caplog):
    client = await start(on_disk=999)
    await save(client, A)
    disk.chmod(0o777)
    await client.until(lambda: not client.held[TIER_DISK])
    assert f"every user can write to {disk}" in warnings(caplog)[0]
    with pytest.raises(StartupError, match=r"--kv-offloading-dir must be private.*every user can write"):
        await start(on_disk=999)
    disk.chmod(0o700)
    await client.until(lambda: client.held[TIER_DISK] == {*A})


async def test_on_a_full_disk_old_blocks_make_way_and_with_none_the_host_tier_goes_on(
    start, disk, monkeypatch, caplog
):
    room, write_all = [20], folder.write_all

    def write_within_room(file, content):
        write_all(file, content)
        if sum(path.stat().st_size for path in disk.iterdir()) > room[0] * PAGE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(folder, "write_all", write_within_room)
    client = await start(on_disk=999)
    await save(client, A, B, C)
    assert not client.held[TIER_DISK] & {*A}
    assert not warnings(caplog)

    room[0] = 0
    for name in range(5):
        assert not (await client.save(client.blocks[1], hashes_of(name, 7))).error
        await asyncio.sleep(0.03)
    await assert_restores(client, hashes_of(0, 7))
    client.worker.servicer._replica.close()
    (line,) = warnings(caplog)
    assert "No space left on device" in line
    assert not [*disk.iterdir()]


async def test_a_hung_disk_holds_up_no_step_answer_start_or_host_tier(start, monkeypatch, caplog):
    client = await start(host=14, on_disk=999)
    await save(client, A, B, C)
    thawed, trusted = threading.Event(), folder.open_trusted_folder
    monkeypatch.setattr(folder, "open_trusted_folder", lambda path: thawed.wait() and trusted(path))
    try:
        block_ids = client.take_blocks(7)
        assert "more than 20 ms" in (await client.restore(block_ids[:2], A[:2], timeout_ms=20)).error
        await client.end(await client.send_restore(block_ids[:2], A[:2]))
        assert (await client.answer("pulled")).error == "the transfer was ended"
        assert "more than 20 ms" in (await client.offer_saved(A[:2], timeout_ms=20)).error

        monkeypatch.setattr(disk_health, "HUNG_SECONDS", 0.01)
        for _ in range(20):  # More than the staging area holds.
            assert (await client.restore(block_ids, A)).error == "the disk is not answering"
        assert not (await client.save(client.blocks[1][:1], hashes_of("d", 1))).error
        assert not (await client.restore(block_ids[:1], hashes_of("d", 1))).error
        result = await client.step({5: len(PROMPT)}, added=[new_sequence(5, PROMPT)])
        assert result.token_ids == expected_output(PROMPT, 1, {"temperature": 0})
        assert len([line for line in warnings(caplog) if "has not answered" in line]) == 1

        monkeypatch.setattr(start_checks, "PATIENCE_SECONDS", 0.01)
        assert start_checks.check_folder(client.worker.servicer._replica._tiers._disk._folder.path) == set()
    finally:
        monkeypatch.setattr(disk_health, "HUNG_SECONDS", 60)
        thawed.set()
    await assert_restores(client, A)


async def test_restores_that_wait_for_the_disk_leave_the_rest_of_staging_to_host_memory(start, monkeypatch):
    client = await start(host=14, on_disk=999)
    await save(client, A, B, C)
    thawed, reading = threading.Event(), disk_tier.reading
    monkeypatch.setattr(disk_tier, "reading", lambda path: thawed.wait() and reading(path))
    try:
        stuck, other = client.take_blocks(2)
        for _ in range(client.info.staging_blocks // client.info.staging_unit_blocks // 2):
            await client.send_restore([stuck], A[:1])
        assert not (await client.restore([other], C[:1], timeout_ms=4000)).error
    finally:
        thawed.set()


async def test_a_new_epoch_empties_the_tiers_and_outlives_a_restart(start, disk):
    client, other = await start(on_disk=999), await start(on_disk=999, build="another")
    await save(client, A)
    (own,) = files_in(disk)
    draft = shutil.copy(
        own, own.with_name(f"{own.name}.draft")
    )  # As a worker leaves it if it is killed while writing.
    await save(other, A)
    await client.write(open_tiers={"cache_epoch": 3})
    await client.until(lambda: client.report.cache_epoch == 3)
    assert client.held == {TIER_HOST: set(), TIER_DISK: set()}
    assert sorted(path.stat().st_size // PAGE_BYTES for path in files_in(disk)) == [1, 8]
    assert not draft.exists()

    restarted = await start(on_disk=999)
    assert (restarted.info.cache_epoch, restarted.held) == (3, {})
    await save(client, B)
    await client.close()
    client = await TierClient.open(client.worker.channel, epoch=1)
    assert (client.info.cache_epoch, client.report.cache_epoch, client.held[TIER_DISK]) == (3, 3, {*B})


@pytest.mark.parametrize("kv_transfer", ["direct", "auto"], ids=["direct", "encrypted"])
async def test_another_worker_pulls_a_prefix_from_the_device_host_memory_and_the_disk(
    start, certificates, kv_transfer
):
    secured = {"cell_key": "key", "cell_tls_dir": str(certificates / "worker"), "kv_transfer": kv_transfer}
    source, target = await start(host=14, on_disk=999, **secured), await start(**secured)
    await save(source, A, B, C)
    assert not source.held[TIER_HOST] & {*A}
    offers = [await source.offer(0, source.blocks[1]), await source.offer_saved(C)]
    for number in (1, 2, 3):
        offered = offers.pop(0) if offers else await source.offer_saved(A)
        block_ids = target.take_blocks(7)
        assert not (await target.pull(offered, block_ids)).error
        await source.end(offered)
        await assert_continues(target, number, TOKENS, block_ids)
    assert "in no tier" in (await source.offer_saved(hashes_of("d", 1))).error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"save": {"block_ids": [1, 2], "hashes": A[0]}}, "one for each block"),
        ({"save": {"block_ids": [1]}}, "one for each block"),
        ({"save": {"block_ids": [9999], "hashes": A[0]}}, "block_ids must be from 0"),
        ({"pull": {"block_ids": [1], "hashes": b"short"}}, "32 bytes each"),
        ({"offer": {"block_ids": [1], "hashes": A[0]}}, "take the place of its block_ids"),
        ({"touch": {"data_rank": 1}}, "data_rank must be from 0 to 0"),
    ],
)
async def test_a_message_that_breaks_the_rules_ends_the_stream(start, body, cause):
    client = await start()
    await client.write(**body)
    assert await client.call.code() == INVALID
    assert cause in await client.call.details()


@pytest.mark.parametrize(
    ("body", "cause"),
    [({"open_tiers": {}}, "has no tiers"), ({"save": {"block_ids": [1], "hashes": A[0]}}, "OpenTiers must")],
)
async def test_a_worker_without_tiers_refuses_messages_about_them(worker, body, cause):
    client = await StepClient.connect(worker.channel)
    assert client.info.block_fingerprint
    await client.write(**body)
    assert cause in await client.call.details()


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"host": 2**37}, "The host tier needs .* Give a lower --kv-offloading-size"),
        ({"host": 0.5}, "--kv-offloading-size is in GiB"),
        ({"on_disk": 1}, "--kv-offloading-disk-size is in GiB"),
        ({"kv_staging_tokens": 0}, "A worker with KV tiers needs room for KV transfers"),
        (
            {"kv_offloading_dir": "/dev/null/kv"},
            "Cannot use --kv-offloading-dir /dev/null/kv: Not a directory",
        ),
    ],
)
async def test_tiers_that_cannot_work_are_refused_at_the_start(start, sizes, cause):
    with pytest.raises(StartupError, match=cause):
        await start(**sizes)
