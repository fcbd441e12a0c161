"""The store of responses stays within its size, and no API key can empty another's share."""

import httpx
import pytest

from tercet_scheduler.frontend.responses.store import ResponseStore, StoredResponse
from tests.support.fake_cell import fake_cell

RESPONSE = StoredResponse(bytes(1000), bytes(1000), (b"",))


def kept(store, tenant, ids):
    return "".join(each for each in ids if store.find(tenant, each))


def test_the_least_recently_used_goes_first():
    store = ResponseStore(3 * RESPONSE.num_bytes)
    for each in "abc":
        store.add(0, each, RESPONSE)
    store.find(0, "a")
    store.add(0, "d", RESPONSE)
    assert kept(store, 0, "abcd") == "acd"
    assert store.remove(0, "c")
    store.add(0, "e", RESPONSE)
    assert kept(store, 0, "abcde") == "ade"


def test_a_tenant_that_floods_the_store_loses_its_own():
    store = ResponseStore(5 * RESPONSE.num_bytes)
    for tenant, ids in [(0, "ab"), (1, "cdefghij")]:
        for each in ids:
            store.add(tenant, each, RESPONSE)
    assert (kept(store, 0, "abcdefghij"), kept(store, 1, "abcdefghij")) == ("ab", "hij")


def test_a_response_larger_than_the_store_pushes_nothing_out():
    store = ResponseStore(2 * RESPONSE.num_bytes)
    store.add(0, "a", RESPONSE)
    store.add(0, "b", StoredResponse(bytes(10_000), b"", ()))
    assert kept(store, 0, "ab") == "a"


@pytest.mark.parametrize(
    "item_id", ["", "msg", "msg_a", "msg_a_1", "msg_a_-1", "msg_a_²", "msg_a_" + "0" * 5000]
)
def test_a_malformed_item_id_is_not_found(item_id):
    store = ResponseStore(10_000)
    store.add(0, "resp_a", RESPONSE)
    assert store.find_items(0, ["msg_a_0", item_id]) == {"msg_a_0": b""}


def test_storing_can_be_turned_off():
    with (
        fake_cell(max_stored_responses_memory=0) as cell,
        httpx.Client(base_url=cell.http_url, trust_env=False, verify=False) as http,
    ):
        response = http.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1}).json()
        assert response["store"] is False
        assert http.get(f"/v1/responses/{response['id']}").status_code == 404
