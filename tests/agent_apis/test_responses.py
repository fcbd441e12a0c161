"""/v1/responses, against the openai package's types and its stream accumulator."""

import itertools
import json
import threading
import typing

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from tercet_scheduler.frontend.responses.input_items import read_conversation
from tests.agent_apis.cell import (
    CONTEXT,
    MODEL,
    OSLO,
    OTHER_KEY,
    Place,
    call,
    events_of,
    last_chat,
    last_prompt,
    last_turns,
    validate_exactly,
)

pytestmark = pytest.mark.usefixtures("cell")

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": Place.model_json_schema(), "strict": False}
PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
TEAM = {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [WEATHER]}
# Ours, and then what other servers send too: in a response, a call's `done` event and a custom tool's call.
EXTRAS = ("seed", "weight_version", "store", "name", "status")
EVERYTHING = f"<think>Hm.</think>First{call()}then{call('team__weather')}"


@pytest.fixture(params=["whole", "streamed"])
def respond(request, openai_client):
    """Gives the final response. A stream passes through the openai package's accumulator."""

    def respond(input="Hi", **options):
        if request.param == "whole":
            return openai_client.responses.parse(model=MODEL, input=input, **options)
        with openai_client.responses.stream(model=MODEL, input=input, **options) as stream:
            *_, last = stream
            return stream.get_final_response() if last.type == "response.completed" else last.response

    return respond


def test_text_and_usage(cell, respond):
    cell.say('Hello "🧪"\n')
    response = respond(instructions="Be brief.", metadata={"a": "b"})
    assert (response.status, response.output_text) == ("completed", 'Hello "🧪"\n')
    assert (response.model, response.instructions, response.metadata) == (MODEL, "Be brief.", {"a": "b"})
    assert last_turns(cell) == [("system", "Be brief."), ("user", "Hi")]
    usage = response.usage
    assert usage.input_tokens == len(cell.tokenizer.encode(last_prompt(cell)).ids)
    assert usage.output_tokens == len(cell.tokenizer.encode(response.output_text).ids) + 1
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_items_come_in_the_order_in_which_the_model_wrote_them(cell, respond):
    cell.say(EVERYTHING)
    response = respond(tools=[WEATHER, TEAM])
    reasoning, first, plain, then, namespaced = response.output
    assert [each.content[0].text for each in (reasoning, first, then)] == ["Hm.", "First", "then"]
    assert (plain.name, plain.namespace, plain.arguments) == ("weather", None, OSLO)
    assert (namespaced.name, namespaced.namespace, namespaced.arguments) == ("weather", "team", OSLO)
    assert plain.call_id != namespaced.call_id
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10


def test_the_reply_and_every_event_have_openais_types_and_agree(cell, http):
    calls = [call(), call("team__weather"), call("apply_patch", '{"input": "a\\nb"}')]
    cell.say("<think>Hm.</think>First" + "\n".join(calls))
    cell.worker.step_seconds = 0.001
    body = {"input": "Hi", "tools": [WEATHER, TEAM, PATCH], "include": ["reasoning.encrypted_content"]}
    whole = validate_exactly(Response, http.post(PATH, json=body).json(), EXTRAS)
    events = events_of(http.post(PATH, json=body | {"stream": True}))
    *_, last = [validate_exactly(ResponseStreamEvent, each, EXTRAS) for each in events]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))

    def item(kind, *, has_part=True):
        text = [f"{kind}.delta", f"{kind}.done"]
        inner = ["content_part.added", *text, "content_part.done"] if has_part else text
        return ["output_item.added", *inner, "output_item.done"]

    items = item("reasoning_text") + item("output_text")
    items += 2 * item("function_call_arguments", has_part=False) + item(
        "custom_tool_call_input", has_part=False
    )
    names = [name for name, _ in itertools.groupby(each["type"].removeprefix("response.") for each in events)]
    assert names == ["created", "in_progress", *items, "completed"]

    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    texts = [
        "".join(each.get("delta", "") for each in events if each.get("item_id") == item["id"])
        for item in done
    ]
    assert texts == ["Hm.", "First", OSLO, OSLO, "a\nb"]

    def without_ids(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    assert without_ids(last.response) == without_ids(whole)


def test_every_way_to_continue_gives_the_prompt_that_chat_completions_would(cell, respond, http):
    cell.say(f"<think>Hm.</think>First{call()}")
    question = {"role": "user", "content": "Hi"}
    first = respond([question], tools=[WEATHER], include=["reasoning.encrypted_content"])
    reasoning, message, called = first.output
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "Rain"}
    cell.say("Wet")

    calls = [{"id": called.call_id, "function": {"name": "weather", "arguments": OSLO}}]
    messages = [
        question,
        {"role": "assistant", "content": "First", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "tool_call_id": called.call_id},
    ]
    http.post("/v1/chat/completions", json={"messages": messages, "tools": [{"function": WEATHER}]})
    expected = last_prompt(cell)
    assert "Hm." in expected and "Rain" in expected

    opaque = {"type": "reasoning", "summary": [], "encrypted_content": reasoning.encrypted_content}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    for options in (
        {"input": [question, *first.output, result]},
        {"input": [question, opaque, message, called, result]},
        {"input": [question, *references, result]},
        {"input": [question, *({"id": item.id} for item in first.output), result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = respond(tools=[WEATHER], **options)
        assert (second.output_text, last_prompt(cell)) == ("Wet", expected)
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 16


def test_a_chain_keeps_its_conversation_but_not_its_instructions(cell, respond, openai_client):
    first = respond("One", instructions="Old")
    second = respond("Two", previous_response_id=first.id)
    openai_client.responses.delete(first.id)
    respond("Three", previous_response_id=second.id, instructions="New")
    assert [text for _, text in last_turns(cell)] == ["New", "One", "Hello", "Two", "Hello", "Three"]


def test_a_response_is_stored_for_its_own_key_until_it_is_deleted(respond, openai_client, http):
    response = respond()
    stored = openai_client.responses.retrieve(response.id)
    assert (stored.id, stored.output_text, stored.usage) == (response.id, "Hello", response.usage)

    def uses(headers=None):
        reference = {"type": "item_reference", "id": response.output[0].id}
        replies = [
            http.post(PATH, json={"input": "a", "previous_response_id": response.id}, headers=headers),
            http.post(PATH, json={"input": [reference]}, headers=headers),
            http.get(f"{PATH}/{response.id}", headers=headers),
            http.delete(f"{PATH}/{response.id}", headers=headers),
        ]
        return [(each.status_code, (each.json().get("error") or {}).get("param")) for each in replies]

    missing = [(404, "previous_response_id"), (404, "input[0].id"), (404, "id"), (404, "id")]
    assert uses({"x-api-key": OTHER_KEY}) == missing
    assert uses() == [(200, None)] * 4
    assert uses() == missing


def test_store_false_keeps_nothing(cell, respond):
    before = cell.sample("tercet_stored_responses_bytes")
    response = respond(store=False)
    assert cell.sample("tercet_stored_responses_bytes") == before
    with pytest.raises(openai.NotFoundError, match=response.id) as raised:
        respond(previous_response_id=response.id)
    assert raised.value.code == "previous_response_not_found"


def test_a_custom_tool_is_a_function_of_one_string_to_the_model(cell, respond):
    cell.say(call("apply_patch", '{"input": "a \\"b\\"\\n"}'))
    (called,) = respond(tools=[PATCH]).output
    assert (called.type, called.name, called.input) == ("custom_tool_call", "apply_patch", 'a "b"\n')
    assert "start: /.+/" in last_chat(cell)[0]["tools"][0]["function"]["description"]
    result = {"type": "custom_tool_call_output", "call_id": called.call_id, "output": "Done"}
    respond([{"role": "user", "content": "Hi"}, called, result], tools=[PATCH])
    _, assistant, tool = last_chat(cell)[1]
    assert assistant["tool_calls"][0]["function"] == {
        "name": "apply_patch",
        "arguments": {"input": 'a "b"\n'},
    }
    assert (tool["tool_call_id"], tool["content"]) == (called.call_id, "Done")


def test_hosted_tools_are_left_out_and_logged_once(cell, respond, caplog, request):
    kind = f"hosted_{request.node.callspec.id}"
    for _ in range(2):
        response = respond(tools=[{"type": kind, "authorization": "secret"}, WEATHER, TEAM])
    assert [tool["function"]["name"] for tool in last_chat(cell)[0]["tools"]] == ["weather", "team__weather"]
    assert [tool.name for tool in response.tools] == ["weather", "team"]
    assert caplog.text.count(kind) == 1 and "secret" not in caplog.text


def test_developer_messages_and_a_run_of_user_messages(cell, respond):
    parts = [{"type": "input_text", "text": text} for text in "ab"]
    respond([{"role": "developer", "content": parts}, *({"role": "user", "content": text} for text in "cd")])
    assert last_turns(cell) == [("system", "a\nb"), ("user", "c\nd")]


@pytest.mark.parametrize(
    ("choice", "offered"),
    [
        ("required", 2),
        ({"type": "function", "name": "weather"}, 2),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]},
            1,
        ),
    ],
)
def test_a_required_call(cell, respond, choice, offered):
    cell.say(call())
    response = respond(tools=[WEATHER, TEAM], tool_choice=choice)
    assert [(item.name, json.loads(item.arguments)) for item in response.output] == [
        ("weather", {"city": "Oslo"})
    ]
    assert response.to_dict()["tool_choice"] == choice
    assert len(last_chat(cell)[0]["tools"]) == offered
    cell.say("Hello")  # The grammar now forbids what the model would say.
    response = respond(tools=[WEATHER, TEAM], tool_choice=choice, max_output_tokens=3)
    assert "Hello" not in response.output_text


def test_structured_output(cell, respond):
    cell.say(OSLO)
    assert respond(text_format=Place).output_parsed == Place(city="Oslo")
    cell.say("Hello")
    assert respond(text={"format": {"type": "json_object"}}, max_output_tokens=1).output_text != "Hello"


@pytest.mark.parametrize(("effort", "thinks"), [("high", True), ("none", False), (None, None)])
def test_reasoning_effort_reaches_the_template(cell, respond, effort, thinks):
    respond(reasoning={"effort": effort, "summary": "auto"})
    assert last_chat(cell)[0] == {"tools": [], "thinks": thinks, "effort": effort}


def test_a_reply_that_is_cut_short_is_incomplete(cell, respond):
    cell.say(f"First{call()}")
    before_the_end = len(cell.tokenizer.encode(f"First{call()}".partition("Oslo")[0]).ids)
    response = respond(tools=[WEATHER], max_output_tokens=before_the_end)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(("stop", "status"), [("Oslo", "incomplete"), ("</tool_call>", "completed")])
def test_a_call_is_incomplete_if_a_stop_string_falls_within_it(cell, respond, stop, status):
    cell.say(call())
    response = respond(tools=[WEATHER], extra_body={"stop": stop})
    assert (response.status, response.output[0].status) == (status, status)


def test_max_output_tokens_may_be_past_the_context(respond):
    assert respond(max_output_tokens=100 * CONTEXT).status == "completed"


def test_an_empty_reply_still_has_a_message(cell, respond):
    cell.say("")
    assert [(item.type, item.content[0].text) for item in respond().output] == [("message", "")]


def test_every_field_of_openais_may_be_null(http):
    names = typing.get_type_hints(response_create_params.ResponseCreateParamsStreaming)
    assert http.post(PATH, json=dict.fromkeys(names) | {"input": "Hi"}).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": 5}, "input"),
        ({"input": "a " * 2 * CONTEXT}, "input"),
        ({"input": [{"role": "king", "content": "a"}]}, "input[0].role"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input[0].call_id"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"input": [{"type": "reasoning", "encrypted_content": "tercet1:?"}]}, "input[0].encrypted_content"),
        ({"tools": [{"type": "web_search"}, WEATHER, WEATHER]}, "tools[2]"),
        ({"tools": [TEAM | {"tools": [WEATHER, WEATHER]}]}, "tools[0].tools[1]"),
        ({"tools": [TEAM | {"name": "a" * 257}]}, "tools[0].name"),
        ({"tools": [PATCH | {"name": "sql"}]}, "tools[0]"),
        ({"tools": [{"type": "local_shell"}]}, "tools[0]"),
        ({"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
        ({"tools": [WEATHER | {"type": "fucntion"}]}, "tools[0]"),
        ({"tools": [{"type": "function", "function": WEATHER}]}, "tools[0].name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"truncation": "auto"}, "truncation"),
        ({"n": 2}, "n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_at_fault_is_named(http, fields, param):
    response = http.post(PATH, json={"input": "Hi"} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert param in response.json()["error"]["message"]
    assert "prompts" not in response.text


@pytest.mark.parametrize("depth", range(230, 260, 3))
def test_a_deep_object_that_the_reply_would_repeat_is_served_or_refused(http, depth):
    deep = json.loads('{"a":' * depth + "1" + "}" * depth)
    assert http.post(PATH, json={"input": "Hi", "metadata": deep}).status_code in (200, 400)
    tools = [TEAM | {"tools": [WEATHER | {"parameters": deep}]}]
    assert http.post(PATH, json={"input": "Hi", "tools": tools}).status_code == 400


def test_references_cannot_multiply_a_small_body_without_bound(respond, http, monkeypatch):
    monkeypatch.setattr("tercet_scheduler.frontend.responses.input_items.MAX_REQUEST_BYTES", 50)
    references = [{"type": "item_reference", "id": respond().output[0].id}] * 20
    assert "bytes of referenced items" in http.post(PATH, json={"input": references}).text
    chained = {"input": "Hi", "previous_response_id": respond("a" * 50).id}
    assert "bytes of referenced items" in http.post(PATH, json=chained).text


def test_a_stored_conversation_is_copied_off_the_event_loop(respond, monkeypatch):
    threads = []

    def read_and_note_thread(*arguments):
        threads.append(threading.current_thread().name)
        return read_conversation(*arguments)

    monkeypatch.setattr("tercet_scheduler.frontend.responses.request.read_conversation", read_and_note_thread)
    first = respond()
    respond(previous_response_id=first.id)
    respond([{"id": first.output[0].id}])
    assert [name.startswith("parsing") for name in threads] == [False, True, True]
