"""The page of a cell whose model does not chat."""

import pytest
from playwright.sync_api import expect

from tests.page.actions import open_route
from tests.support.fake_cell import fake_cell
from tests.support.fake_pooling import pooling

pytestmark = pytest.mark.slow


def test_a_form_takes_the_place_of_the_chat_and_the_reference_has_examples(visit):
    with fake_cell(workers=[pooling()]) as cell:
        page = visit(cell.http_url)
        expect(page.get_by_role("heading", name="This model gives embeddings")).to_be_visible()
        expect(page.get_by_label("Message", exact=True)).to_be_hidden()
        expect(page.get_by_label("Workers")).not_to_contain_text("KV cache")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_label("Response")).to_contain_text('"object": "embedding"')
        page = visit(cell.http_url, "docs")
        for path in ("/v1/embeddings", "/v1/rerank", "/v1/score"):
            route = open_route(page, "POST", path)
            route.get_by_role("button", name="Send").click()
            expect(route.get_by_role("status"), path).to_have_text("200 OK")
