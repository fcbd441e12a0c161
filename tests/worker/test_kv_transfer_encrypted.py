"""The encrypted path by itself: who gets an offer's blocks, what a listener sees, and what is freed."""

import asyncio
import contextlib
import shutil
import weakref

import grpc
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tercet.v1 import blocks_pb2, blocks_pb2_grpc
from tercet_common.cell_credentials import CellCredentials
from tercet_common.rpc import open_channel, split_address
from tercet_worker.errors import TransferError
from tercet_worker.kv_transfer.tls_transport import EncryptedTransport
from tercet_worker.kv_transfer.transport import Parcel
from tests.support.certificates import cell_certificates

KEY = 7


@pytest.fixture
def credentials(certificates):
    return CellCredentials.read("key", str(certificates / "worker"))


@contextlib.asynccontextmanager
async def sending(credentials):
    sender = EncryptedTransport(credentials, "127.0.0.1")
    await sender.start()
    yield sender
    sender.close()


@pytest.fixture
async def sender(credentials):
    async with sending(credentials) as sender:
        yield sender


def random_bits(dtype, *shape):
    """Any bits at all, so that the NaNs among them must keep theirs."""
    content = np.random.default_rng(0).bytes(np.prod(shape) * jnp.dtype(dtype).itemsize)
    return jnp.asarray(np.frombuffer(content, dtype).reshape(shape))


def bits(arrays):
    return [(each.dtype, each.shape, np.asarray(each).tobytes()) for each in arrays]


async def pull(credentials, address, like):
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding) for each in like]
    return await EncryptedTransport(credentials, "127.0.0.1").pull(Parcel(address, KEY, shapes), 60_000, [])


async def test_arrays_of_any_size_and_dtype_arrive_bit_for_bit_and_once(credentials, sender):
    arrays = [random_bits(jnp.bfloat16, 3, 500_001), random_bits(jnp.float8_e4m3fn, 2, 3)]
    arrays.append(random_bits(jnp.float32, 512, 512))
    address = sender.offer(KEY, "peer", arrays)
    assert bits(await pull(credentials, address, arrays)) == bits(arrays)
    with pytest.raises(TransferError, match="not on offer"):
        await pull(credentials, address, arrays)


@pytest.mark.parametrize("sizes", [[8], [8, 4], [8, 16], [8, 8, 8]])
async def test_a_pull_of_other_sizes_than_the_offer_fails(sizes, credentials, sender):
    address = sender.offer(KEY, "peer", [jnp.ones(8), jnp.ones(8)])
    with pytest.raises(TransferError, match="than were pulled"):
        await pull(credentials, address, list(map(jnp.ones, sizes)))


async def test_blocks_go_only_to_and_come_only_from_a_worker_of_the_cell(
    credentials, sender, certificates, tmp_path
):
    stranger = cell_certificates(tmp_path) / "worker"  # Of another cell, but trusting this one.
    shutil.copy(certificates / "ca.crt", stranger)
    arrays = [jnp.arange(8)]
    address = sender.offer(KEY, "peer", arrays)
    for key, folder, cause in [
        (None, certificates / "worker", "--cell-key is missing or wrong"),
        ("key", certificates / "drafter", "certificate is not for worker"),
        ("key", certificates / "scheduler", "certificate is not for worker"),
        ("key", stranger, "the pull failed"),
        ("key", None, "the pull failed"),
    ]:
        with pytest.raises(TransferError, match=cause):
            await pull(CellCredentials.read(key, folder and str(folder)), address, arrays)
    assert bits(await pull(credentials, address, arrays)) == bits(arrays)

    for folder, cause in [(certificates / "drafter", "Hostname"), (stranger, "CERTIFICATE_VERIFY_FAILED")]:
        async with sending(CellCredentials.read("key", str(folder))) as other:
            with pytest.raises(TransferError, match=cause):
                await pull(credentials, other.offer(KEY, "peer", arrays), arrays)


async def test_a_relay_between_the_workers_sees_neither_the_blocks_nor_the_key(credentials, sender):
    arrays, seen = [random_bits(jnp.float32, 4096)], bytearray()
    address = sender.offer(KEY, "peer", arrays)

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                seen.extend(data)
                writer.write(data)

    async def relay(reader, writer):
        source_reader, source_writer = await asyncio.open_connection(*split_address(address))
        await asyncio.gather(copy(reader, source_writer), copy(source_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        assert bits(await pull(credentials, f"127.0.0.1:{port}", arrays)) == bits(arrays)
    assert len(seen) > arrays[0].nbytes
    assert np.asarray(arrays[0]).tobytes()[:16] not in seen
    assert b"Bearer key" not in seen


async def test_ending_an_offer_frees_it_though_its_reader_has_stalled(credentials, sender):
    arrays = [jnp.full(16 << 20, number, jnp.uint8) for number in range(4)]
    held = list(map(weakref.ref, arrays))
    address = sender.offer(KEY, "peer", arrays)
    del arrays
    async with open_channel(address, credentials) as channel:
        request = blocks_pb2.FetchRequest(transfer_id=KEY)
        call = blocks_pb2_grpc.BlockServiceStub(channel).Fetch(request, metadata=credentials.metadata)
        await call.read()
        assert held[-1]() is not None
        sender.end(KEY, failed=True)
        assert [each() for each in held] == [None] * 4
        with pytest.raises(grpc.aio.AioRpcError, match="the source ended the transfer"):
            while await call.read():
                pass


async def test_a_closed_sender_stops_listening(credentials):
    async with sending(credentials) as sender:
        address = sender.offer(KEY, "peer", [jnp.ones(1)])
    async with asyncio.timeout(30):
        with pytest.raises(ConnectionRefusedError):
            while True:
                _, writer = await asyncio.open_connection(*split_address(address))
                writer.close()
