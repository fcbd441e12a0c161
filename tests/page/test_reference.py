"""The API reference at /docs, in Chromium."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.page.actions import MARKUP, open_route

pytestmark = pytest.mark.slow


@pytest.fixture
def page(fake, visit):
    return visit(fake.http_url, "docs")


@pytest.fixture
def openapi(fake):
    return httpx.get(f"{fake.http_url}/openapi.json", trust_env=False).json()


def send(route):
    route.get_by_role("button", name="Send").click()
    return route.get_by_role("status"), route.get_by_label("Response")


def test_every_route_is_listed_with_the_fields_of_its_body(page, openapi):
    operations = [(method, path) for path, methods in openapi["paths"].items() for method in methods]
    expect(page.locator(".route")).to_have_count(len(operations))
    for method, path in operations:
        route = open_route(page, method.upper(), path)
        if body := openapi["paths"][path][method].get("requestBody"):
            name = body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            shown = route.locator(".fields").first.locator(".name").all_inner_texts()
            assert sorted(shown) == sorted(openapi["components"]["schemas"][name]["properties"])


def test_nested_fields_open(page):
    route = open_route(page, "POST", "/v1/chat/completions")
    for name in ("messages", "tool_calls", "function"):
        route.locator(f"summary:has(> .name:text-is('{name}'))").click()
    expect(route.locator(".field:has(> .name:text-is('arguments'))")).to_have_text("argumentsstringrequired")


def test_each_example_is_served_and_its_response_stays_text(fake, page, openapi):
    fake.say(MARKUP)
    for path, methods in openapi["paths"].items():
        # Those need an adapter's name, or a pooling model.
        if "post" in methods and not re.search("lora|embeddings|rerank|score|classify", path):
            status, response = send(open_route(page, "POST", path))
            needs_admin_key = re.search("weights|pause|resume|reset_prefix_cache", path)
            expect(status, path).to_have_text("403 Forbidden" if needs_admin_key else "200 OK")
            if "text/event-stream" in methods["post"]["responses"]["200"].get("content", ()):
                expect(response).to_contain_text(json.dumps(MARKUP))


def test_a_request_can_be_edited_streamed_and_refused(fake, page):
    fake.say("Hello")
    route = open_route(page, "POST", "/v1/completions")
    for body, outcome, text in [
        ({"prompt": "a", "seed": 2**63 - 1}, "200 OK", f'"seed": {2**63 - 1}'),
        ({"prompt": "a", "stream": True}, "200 OK", "data: [DONE]"),
        ({"prompt": "a", "top_p": 7}, "400 Bad Request", '"param": "top_p"'),
    ]:
        route.get_by_label("Body").fill(json.dumps(body))
        status, response = send(route)
        expect(response).to_contain_text(text)
        expect(status).to_have_text(outcome)

    route = open_route(page, "GET", "/v1/models/{id}")
    route.get_by_label("id", exact=True).fill("org/fake")
    expect(send(route)[1]).to_contain_text('"id": "org/fake"')
