"""schemathesis, on /openapi.json: no 500, no hang, no leaked block, and replies that fit the schema."""

import collections

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
VALID = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4, "logprobs": 1, "echo": True},
    "/v1/chat/completions": {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 4,
        "logprobs": True,
    },
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
    "/v1/messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4},
    "/v1/messages/count_tokens": {"messages": [{"role": "user", "content": "Hi"}]},
    "/tokenize": {"messages": [{"role": "user", "content": "Hi"}]},
    "/detokenize": {"tokens": [5]},
}


@pytest.fixture
def schema(fake):
    return schemathesis.openapi.from_url(f"{fake.http_url}/openapi.json")


def test_the_document_is_valid_and_describes_the_get_routes(schema):
    schema.validate()
    for path in ("/v1/models", "/health", "/livez", "/metrics"):
        assert schema[path]["GET"].Case().call_and_validate(checks=CHECKS).status_code == 200
    for name in ("alias", "other"):
        schema["/v1/models/{id}"]["GET"].Case(path_parameters={"id": name}).call_and_validate(checks=CHECKS)


def test_the_document_describes_stored_responses(schema, http):
    stored = {"id": http.post("/v1/responses", json=VALID["/v1/responses"]).json()["id"]}
    for method, status in [("GET", 200), ("DELETE", 200), ("GET", 404), ("DELETE", 404)]:
        case = schema["/v1/responses/{id}"][method].Case(path_parameters=stored)
        assert case.call_and_validate(checks=CHECKS).status_code == status


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("path", VALID)
def test_any_body_is_served_or_refused(fake, schema, path):
    fake.say("A short reply")
    fuzz(schema[path]["POST"], VALID[path])
    fake.wait_idle()


def fuzz(operation, valid):
    statuses = collections.Counter()

    def send(case):
        statuses[case.call_and_validate(checks=CHECKS, timeout=30).status_code] += 1

    @seed(0)
    @settings(
        max_examples=20,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in GenerationMode))
    def check(case):
        send(case)
        # A whole random body is nearly always refused, so each field is also tried in a valid one.
        for name, value in case.body.items() if isinstance(case.body, dict) else ():
            send(operation.Case(body=valid | {name: value}, media_type="application/json"))

    check()
    assert statuses[200] and statuses[400], statuses
