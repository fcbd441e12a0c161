"""What the events say of particular blocks."""

import hashlib

import msgspec
import pytest

from tercet_scheduler.core import kinds
from tercet_scheduler.core.inputs import HashedSpan, InputSpan
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.tiers import Place, Tier
from tercet_scheduler.engine.step_messages import decode_capacity
from tercet_scheduler.kv_events.ledger import CacheLedger
from tests.support.fake_adapters import numbered_adapter
from tests.support.fake_states import RECURRENT
from tests.support.fake_worker import Chunks, worker_info

SIZE, BATCH_BLOCKS, LAST = 4, 32, 19
GROUPS = {None: 64, 8: 64, Chunks(16): 64, RECURRENT: 8}
CAPACITY = decode_capacity(
    worker_info(block_size=SIZE, groups=GROUPS, save_interval=SIZE), has_drafters=False
)
DEVICE, HOST, DISK = (Place("a", 0, tier) for tier in Tier)


@pytest.fixture
def ledger():
    started = CacheLedger(lambda _: CAPACITY)
    started.start_snapshot("")
    return started


def sequence(**options):
    return Sequence(1, range(100, 112), max_tokens=1, **options)


def store(ledger, owner, indices=range(3), place=DEVICE, group=0):
    for index in indices:
        ledger.stored(place, group, owner.block_hash(index, SIZE), owner, index)


def take(ledger):
    return msgspec.to_builtins(ledger.take_events())


def test_a_prefix_is_one_event_for_each_group_with_vllms_names(ledger):
    for group in range(len(GROUPS)):
        store(ledger, sequence(), group=group)
    assert [
        (each["kv_cache_spec_kind"], each.get("kv_cache_spec_sliding_window")) for each in take(ledger)
    ] == [
        ("full_attention", None),
        ("sliding_window", 8),
        ("chunked_local_attention", None),
        ("mamba", None),
    ]


def test_a_block_goes_with_its_last_copy_whatever_the_worker_or_the_api_key(ledger):
    copies = [(DEVICE, sequence(cache_salt="0:")), (Place("b", 1, Tier.DEVICE), sequence(cache_salt="0:"))]
    copies.append((DEVICE, sequence(cache_salt="1:")))
    for place, owner in copies:
        store(ledger, owner, [0], place)
    (stored,) = take(ledger)
    events = []
    for place, owner in copies:
        ledger.removed(place, 0, owner.block_hash(0, SIZE))
        events.append(take(ledger))
    removed = {
        "type": "BlockRemoved",
        "block_hashes": stored["block_hashes"],
        "medium": "GPU",
        "group_idx": 0,
    }
    assert events == [[], [], [removed]] and len(stored["block_hashes"]) == 1


def test_a_block_that_comes_and_goes_between_two_batches_is_never_mentioned(ledger):
    store(ledger, owner := sequence(), [0])
    ledger.removed(DEVICE, 0, owner.block_hash(0, SIZE))
    assert (take(ledger), ledger.num_blocks) == ([], 0)


def test_a_block_from_an_earlier_run_is_announced_once_a_request_brings_its_tokens(ledger):
    owner = sequence()
    for index in range(3):
        ledger.stored(DISK, 0, owner.block_hash(index, SIZE), None, 0)
    assert take(ledger) == []
    store(ledger, owner, range(2))
    known = list(range(100, 108))
    assert {each["medium"]: each["token_ids"] for each in take(ledger)} == {"STORAGE": known, "GPU": known}


def test_a_block_without_its_parents_is_led_up_to(ledger):
    store(ledger, sequence(), [2], HOST)
    stored, removed = take(ledger)
    assert (stored["parent_block_hash"], stored["token_ids"]) == (None, list(range(100, 112)))
    assert sorted(removed["block_hashes"]) == sorted(stored["block_hashes"][:2])


@pytest.fixture
def lone_states(ledger, monkeypatch):
    """Sequences of which only the last block is cached, as in a model with only recurrent layers."""
    monkeypatch.setattr("tercet_scheduler.kv_events.ledger._BATCH_TOKENS", BATCH_BLOCKS * SIZE)
    owners = [Sequence(each, [each] * (LAST + 1) * SIZE, max_tokens=1) for each in range(BATCH_BLOCKS)]
    for owner in owners:
        store(ledger, owner, [LAST], group=3)
    while ledger.num_waiting:
        take(ledger)
    return owners


def test_uncached_ancestors_count_towards_a_batchs_size(ledger, lone_states):
    for owner in lone_states:
        store(ledger, owner, [LAST], HOST, group=1)
    sizes = []
    while ledger.num_waiting:
        sizes.append(sum(len(each.get("token_ids", ())) for each in take(ledger)) // SIZE)
    assert sum(sizes) == len(lone_states) * (LAST + 1) and max(sizes) <= BATCH_BLOCKS + LAST


def test_uncached_ancestors_are_forgotten_a_batch_at_a_time(ledger, lone_states):
    for owner in lone_states:
        ledger.removed(DEVICE, 3, owner.block_hash(LAST, SIZE))
    while ledger.num_waiting:
        before = ledger.num_blocks
        take(ledger)
        assert before - ledger.num_blocks <= 2 * BATCH_BLOCKS
    assert not ledger.num_blocks


@pytest.mark.parametrize("reveals_salts", [False, True])
def test_images_adapters_and_salts_tell_blocks_apart(reveals_salts):
    ledger = CacheLedger(lambda _: CAPACITY, reveals_salts=reveals_salts)
    ledger.start_snapshot("")
    image = HashedSpan(InputSpan("image", 3, 2, b""), b"\xab\xcd", kinds.INPUTS["image"])
    store(ledger, sequence())
    store(ledger, sequence(adapter=numbered_adapter(1)))
    store(ledger, sequence(spans=(image,), cache_salt="weights:0:secret", client_salt="secret"))
    plain, adapted, salted = events = take(ledger)
    assert len({block_hash for each in events for block_hash in each["block_hashes"]}) == 9
    assert (plain["lora_name"], adapted["lora_name"], adapted["extra_keys"]) == (
        None,
        "adapter 1",
        [None] * 3,
    )
    salt = "secret" if reveals_salts else hashlib.sha256(b"secret").hexdigest()
    assert salted["extra_keys"] == [(("abcd", 3), salt), (("abcd", -1),), None]
