"""A stream that fails never looks complete, and a draining cell treats the two APIs as it does the others."""

from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest
from anthropic.types import ErrorResponse
from openai.types.responses import ResponseStreamEvent

from tests.agent_apis.cell import call, events_of, validate_exactly
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell

HI = [{"role": "user", "content": "Hi"}]
RESPONSES = {"model": "m", "input": "Hi", "tools": [{"type": "function", "name": "weather"}]}
MESSAGES = {
    "model": "m",
    "messages": HI,
    "max_tokens": 8000,
    "tools": [{"name": "weather", "input_schema": {}}],
}


@pytest.fixture(scope="module")
def outcomes():
    """What each client gets from a cell that stops while its model is in the middle of a call."""
    with (
        ThreadPoolExecutor(4) as pool,
        fake_cell(served_model_name=("m",), shutdown_timeout=0.3) as cell,
        httpx.Client(base_url=cell.http_url, trust_env=False, verify=False, timeout=60) as http,
        openai.OpenAI(base_url=f"{cell.http_url}/v1", api_key="a", max_retries=0) as openai_client,
        anthropic.Anthropic(base_url=cell.http_url, api_key="a", max_retries=0) as anthropic_client,
    ):

        def read_response():
            with openai_client.responses.stream(**RESPONSES) as stream:
                return stream.get_final_response()

        def read_message():
            with anthropic_client.messages.stream(**MESSAGES) as stream:
                return stream.get_final_message()

        opening = cell.tokenizer.encode(call().partition("Oslo")[0]).ids
        cell.worker.script = lambda sequence: [*opening, 500][min(len(sequence.output), len(opening))]
        cell.worker.step_seconds = 0.002
        results = {
            "responses": pool.submit(http.post, "/v1/responses", json=RESPONSES | {"stream": True}),
            "messages": pool.submit(http.post, "/v1/messages", json=MESSAGES | {"stream": True}),
            "openai": pool.submit(read_response),
            "anthropic": pool.submit(read_message),
        }
        wait_until(lambda: cell.status().requests_running == len(results))
        num_plans = len(cell.worker.plans)
        wait_until(lambda: len(cell.worker.plans) > num_plans + 2 * len(opening))
        cell.request_stop()
        for result in results.values():
            result.exception(60)
        return results


def test_a_response_ends_as_failed_with_its_call_unfinished(outcomes):
    events = events_of(outcomes["responses"].result())
    for event in events:
        validate_exactly(ResponseStreamEvent, event, ["seed", "weight_version", "store", "error"])
    *earlier, error, failed = events
    assert earlier[-1]["type"] == "response.function_call_arguments.delta"
    assert not any(each["type"].endswith("done") for each in earlier)
    assert (error["type"], error["code"], failed["type"]) == ("error", "unavailable", "response.failed")
    assert (failed["response"]["status"], failed["response"]["output"]) == ("failed", [])
    with pytest.raises(openai.APIError, match="stopped before"):
        outcomes["openai"].result()


def test_a_message_ends_with_an_error_and_no_stop(outcomes):
    *earlier, error = events_of(outcomes["messages"].result())
    assert earlier[-1]["delta"]["type"] == "input_json_delta"
    assert {each["type"] for each in earlier} == {
        "message_start",
        "content_block_start",
        "content_block_delta",
    }
    assert validate_exactly(ErrorResponse, error).error.type == "overloaded_error"
    with pytest.raises(anthropic.APIStatusError, match="stopped before"):
        outcomes["anthropic"].result()


def test_a_stream_with_malformed_arguments_does_not_close_its_call(cell, http):
    cell.say(call(arguments='{"city": }'))
    events = events_of(http.post("/v1/messages", json=MESSAGES | {"model": None, "stream": True}))
    assert events[-1]["error"]["type"] == "api_error"
    assert not any(each["type"].endswith("stop") for each in events)


def test_a_call_that_breaks_its_schema_is_never_handed_over(cell, http):
    """No grammar can enforce `uniqueItems`, so it is checked when the call ends."""
    schema = {"type": "object", "properties": {"days": {"type": "array", "uniqueItems": True}}}
    tool = {"name": "weather", "strict": True}
    bodies = {
        "/v1/responses": {"input": "Hi", "tools": [tool | {"type": "function", "parameters": schema}]},
        "/v1/messages": {"messages": HI, "tools": [tool | {"input_schema": schema}]},
    }
    for path, body in bodies.items():
        cell.say(call(arguments='{"days": [1, 2]}'))
        assert http.post(path, json=body).status_code == 200
        cell.say(call(arguments='{"days": [1, 1]}'))
        whole = http.post(path, json=body)
        assert whole.status_code == 400 and whole.json()["error"]["message"].startswith("tools")
        names = [each["type"] for each in events_of(http.post(path, json=body | {"stream": True}))]
        assert "error" in names and not any(name.endswith(("done", "stop", "completed")) for name in names)
