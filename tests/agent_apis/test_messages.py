"""/v1/messages, against the anthropic package's types and its stream accumulator."""

import itertools
import typing

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent, message_create_params

from tercet_scheduler.frontend.http.generation_fields import template_variables_json
from tests.agent_apis.cell import (
    CONTEXT,
    KEY,
    MODEL,
    OSLO,
    Place,
    call,
    events_of,
    last_chat,
    last_prompt,
    last_turns,
    validate_exactly,
)
from tests.support.fake_device import count_up

pytestmark = pytest.mark.usefixtures("cell")

PATH = "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]
CLEAR_THINKING = "clear_thinking_20251015"
WEATHER = {"name": "weather", "input_schema": Place.model_json_schema()}
LATER_EFFORT = {"role": "system", "content": [], "output_config": {"effort": "max"}}
EVERYTHING = f"<think>Hm.</think>First{call()}then{call()}"


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_client):
    """Gives the final message, which for a stream the anthropic package puts together."""

    def ask(messages=HI, **options):
        options = {"model": MODEL, "max_tokens": 200, "messages": messages} | options
        if request.param == "whole":
            return anthropic_client.messages.parse(**options)
        with anthropic_client.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


def prompt_tokens(message):
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


def test_text_and_usage(cell, ask):
    cell.say('Hello "🧪"\n')
    message = ask(system="Be brief.")
    assert [block.text for block in message.content] == ['Hello "🧪"\n']
    assert (message.model, message.stop_reason, message.stop_sequence) == (MODEL, "end_turn", None)
    assert last_turns(cell) == [("system", "Be brief."), ("user", "Hi")]
    assert prompt_tokens(message) == len(cell.tokenizer.encode(last_prompt(cell)).ids)
    assert message.usage.output_tokens == len(cell.tokenizer.encode('Hello "🧪"\n').ids) + 1


def test_blocks_come_in_the_order_in_which_the_model_wrote_them(cell, ask):
    cell.say(EVERYTHING)
    message = ask(tools=[WEATHER])
    thinking, first, one, then, other = message.content
    assert (thinking.thinking, first.text, then.text) == ("Hm.", "First", "then")
    assert thinking.signature and one.id != other.id
    assert [(each.name, each.input) for each in (one, other)] == [("weather", {"city": "Oslo"})] * 2
    assert message.stop_reason == "tool_use"
    assert 0 < message.usage.output_tokens_details.thinking_tokens < 10


def test_the_reply_and_every_event_have_anthropics_types(cell, http):
    cell.say(EVERYTHING)
    cell.worker.step_seconds = 0.001
    body = {"messages": HI, "max_tokens": 200, "tools": [WEATHER]}
    validate_exactly(Message, http.post(f"{PATH}?beta=true", json=body).json(), ["seed", "weight_version"])
    events = events_of(http.post(f"{PATH}?beta=true", json=body | {"stream": True}))
    for event in events:
        validate_exactly(RawMessageStreamEvent, event, ["seed", "weight_version"])
    steps = [each for each, _ in itertools.groupby((each["type"], each.get("index")) for each in events)]
    blocks = [(f"content_block_{step}", index) for index in range(5) for step in ("start", "delta", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] > 0


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_second_turn_gives_the_prompt_that_chat_completions_would(cell, ask, http, display):
    cell.say(f"<think>Hm.</think>First{call()}")
    options = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    first = ask(**options)
    assert first.content[0].thinking == ("" if display == "omitted" else "Hm.")
    call_id = first.content[2].id
    result = {"type": "tool_result", "tool_use_id": call_id, "content": "Rain", "is_error": False}
    answer = {"role": "user", "content": [result, {"type": "text", "text": "So?"}]}
    second = ask([*HI, {"role": "assistant", "content": first.content}, answer], **options)
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) - 16
    prompt = last_prompt(cell)
    assert prompt_tokens(second) == len(cell.tokenizer.encode(prompt).ids)

    calls = [{"id": call_id, "function": {"name": "weather", "arguments": OSLO}}]
    messages = [
        *HI,
        {"role": "assistant", "content": "First", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "content": "Rain", "tool_call_id": call_id},
        {"role": "user", "content": "So?"},
    ]
    tools = [{"function": {"name": "weather", "parameters": WEATHER["input_schema"]}}]
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": {"enable_thinking": True}}
    http.post("/v1/chat/completions", json=body)
    assert last_prompt(cell) == prompt


def test_claude_codes_changing_header_stays_out_of_the_prompt(cell, ask):
    header = "x-anthropic-billing-header: cc_version=2.1.{}; cch={};"
    cached = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
    for system in (
        [{"type": "text", "text": header.format(1, 2)}, cached],
        f"{header.format(3, 4)}\nBe brief.",
    ):
        ask(system=system)
        assert last_turns(cell) == [("system", "Be brief."), ("user", "Hi")]


def test_a_later_system_message_stays_in_its_place(cell, ask):
    roles = ["system", "user", "system", "assistant", "user", "user"]
    ask([{"role": role, "content": str(index)} for index, role in enumerate(roles)])
    assert last_turns(cell) == [("system", "0"), ("user", "1\n2"), ("assistant", "3"), ("user", "4\n5")]


def test_a_last_message_of_the_assistant_is_continued(cell, ask):
    ask([*HI, {"role": "assistant", "content": "Well"}])
    assert last_prompt(cell).endswith('"content": "Well')
    ask([*HI, {"role": "assistant", "content": ""}])
    assert last_turns(cell) == [("user", "Hi")]


@pytest.mark.parametrize(
    ("options", "thinks", "effort"),
    [
        ({}, False, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, False, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 199}}, True, None),
        ({"messages": [*HI, LATER_EFFORT], "output_config": {"effort": "low"}}, False, "max"),
        ({"extra_body": {"chat_template_kwargs": {"thinking": True}}}, True, None),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}, True, None),
    ],
)
def test_thinking_reaches_the_template(cell, ask, options, thinks, effort):
    ask(**options)
    assert last_chat(cell)[0] == {"tools": [], "thinks": thinks, "effort": effort}


def test_thinking_is_switched_under_both_of_its_names():
    assert template_variables_json(None, None, thinks=True) == '{"enable_thinking":true,"thinking":true}'


def test_a_thinking_budget_ends_the_thinking(cell, ask):
    cell.say("<think>" + "Hello world, " * 5)
    message = ask(thinking={"type": "enabled", "budget_tokens": 2})
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert message.content[0].thinking == "Hello world"
    with pytest.raises(anthropic.BadRequestError, match=r"thinking\.budget_tokens is -2"):
        ask(thinking={"type": "enabled", "budget_tokens": -2})


@pytest.mark.parametrize("keep", ["all", {"type": "all"}])
def test_an_edit_of_the_context_that_removes_nothing_is_accepted(ask, keep):
    assert ask(extra_body={"context_management": {"edits": [{"type": CLEAR_THINKING, "keep": keep}]}}).content


def test_a_system_message_can_last_for_one_turn(cell, ask):
    def note(text):
        return {"role": "system", "content": text, "clear_at": "next_user_message"}

    ask([*HI, note("Old"), {"role": "assistant", "content": "Hello"}, *HI, note("New")])
    assert last_turns(cell) == [("user", "Hi"), ("assistant", "Hello"), ("user", "Hi\nNew")]


def test_the_model_is_told_that_a_tool_failed(cell, ask):
    used = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Oslo", "is_error": True}
    ask([*HI, {"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}])
    assert last_turns(cell)[-1] == ("tool", "Error: Oslo")


@pytest.mark.parametrize(
    ("stop", "reason", "arguments"),
    [("Oslo", "stop_sequence", {}), ("</tool_call>", "tool_use", {"city": "Oslo"})],
)
def test_a_call_is_not_to_be_run_if_a_stop_sequence_falls_within_it(cell, ask, stop, reason, arguments):
    cell.say(call())
    message = ask(tools=[WEATHER], stop_sequences=[stop])
    assert (message.stop_reason, message.content[0].input) == (reason, arguments)


def test_a_calls_numbers_are_passed_on_as_written(cell, http):
    arguments = '{"a": 1e999, "b": 0.10000000000000000001, "c": 100000000000000000001}'
    cell.say(call(arguments=arguments))
    assert arguments in http.post(PATH, json={"messages": HI, "tools": [WEATHER]}).text


def test_a_stop_sequence_is_named(cell, ask):
    cell.say("One two three")
    message = ask(stop_sequences=["four", " two"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "One",
        "stop_sequence",
        " two",
    )


def test_the_two_limits_on_length_are_told_apart(cell, ask):
    cell.worker.script = lambda sequence: 500
    assert ask(max_tokens=3).stop_reason == "max_tokens"
    message = ask([{"role": "user", "content": "a " * (CONTEXT - 80)}], max_tokens=8 * CONTEXT)
    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == CONTEXT


def test_a_call_that_is_cut_short_has_its_whole_values(cell, ask):
    text = call(arguments='{"days": 100000000000000000000, "city": "Oslo Bergen Bod"}')
    cell.say(text)
    message = ask(tools=[WEATHER], max_tokens=len(cell.tokenizer.encode(text.partition(" Bergen")[0]).ids))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"days": 10**20})


def test_arguments_that_are_not_json_fail_the_request(cell, ask):
    cell.say(call(arguments='{"city": }'))
    # In a stream, the package's own parser may see them first.
    with pytest.raises((anthropic.APIStatusError, ValueError), match="JSON"):
        ask(tools=[WEATHER])


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_call(cell, ask, choice):
    cell.say(call())
    assert [block.input for block in ask(tools=[WEATHER], tool_choice=choice).content] == [{"city": "Oslo"}]
    cell.say("Hello")  # The grammar now forbids what the model would say.
    assert "Hello" not in ask(tools=[WEATHER], tool_choice=choice, max_tokens=3).to_json()


def test_parallel_calls_can_be_turned_off(cell, ask):
    cell.say(call() + call())
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert (len(ask(tools=[WEATHER]).content), len(ask(tools=[WEATHER], tool_choice=choice).content)) == (
        2,
        1,
    )


def test_hosted_tools_are_left_out_and_examples_are_shown(cell, ask):
    ask(
        tools=[
            {"type": "web_search_20250305", "name": "web_search"},
            WEATHER | {"input_examples": [{"a": 1}]},
        ]
    )
    (tool,) = last_chat(cell)[0]["tools"]
    assert (tool["function"]["name"], tool["function"]["description"]) == (
        "weather",
        'Example input: {"a":1}',
    )


def test_structured_output(cell, ask):
    cell.say(OSLO)
    assert ask(output_format=Place).parsed_output == Place(city="Oslo")
    cell.worker.script = count_up
    schema = {"type": "json_schema", "schema": {"const": 7}}
    assert ask(output_config={"format": schema}).content[0].text.strip() == "7"


def test_counting_gives_the_prompts_length_and_runs_nothing(cell, ask, anthropic_client):
    options = {"system": "Be brief.", "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    before = cell.sample("tercet_prompt_tokens_total")
    count = anthropic_client.messages.count_tokens(model=MODEL, messages=HI, **options)
    assert cell.sample("tercet_prompt_tokens_total") == before
    assert count.input_tokens == prompt_tokens(ask(**options))
    long = [{"role": "user", "content": "a " * 2 * CONTEXT}]
    assert anthropic_client.beta.messages.count_tokens(model=MODEL, messages=long).input_tokens > CONTEXT


def test_the_package_can_list_the_models(anthropic_client):
    assert [model.id for model in anthropic_client.models.list()] == [MODEL]


def test_either_header_may_carry_the_key(http):
    def status(**headers):
        return http.post(PATH, json={"messages": HI}, headers=headers).status_code

    assert status(**{"x-api-key": "wrong"}) == status(**{"x-api-key": f"Bearer {KEY}"}) == 401
    assert status(authorization="Bearer wrong") == 200
    assert status(authorization=f"Bearer {KEY}", **{"x-api-key": "wrong"}) == 200


def test_errors_have_anthropics_shape(anthropic_client, http):
    replies = {
        (400, "invalid_request_error"): http.post(PATH, content=b"{"),
        (401, "authentication_error"): http.post(PATH, headers={"x-api-key": ""}),
        (403, "permission_error"): http.post(PATH, headers={"origin": "https://other.example"}),
        (404, "not_found_error"): http.get(f"{PATH}/batches"),
        (405, "invalid_request_error"): http.get(PATH),
    }
    for (status, kind), reply in replies.items():
        assert (reply.status_code, validate_exactly(ErrorResponse, reply.json()).error.type) == (status, kind)
    with pytest.raises(anthropic.NotFoundError, match=MODEL) as raised:
        anthropic_client.messages.create(
            model="other", max_tokens=1, messages=HI, extra_headers={"x-request-id": "mine"}
        )
    assert raised.value.request_id == "mine"


def test_every_field_of_anthropics_may_be_null(http):
    names = typing.get_type_hints(message_create_params.MessageCreateParamsStreaming)
    assert http.post(PATH, json=dict.fromkeys(names) | {"messages": HI}).status_code == 200


def block(role, **fields):
    return {"messages": [{"role": role, "content": [fields]}]}


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": [], "system": "a"}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (block("user", type="image", source={}), "messages[0].content[0].source"),
        (block("user", type="tool_use", id="a", name="f", input={}), "messages[0].content[0]"),
        (block("assistant", type="tool_result", tool_use_id="a"), "messages[0].content[0]"),
        (block("assistant", type="tool_use", id="a", name="f", input={}), "messages"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tools": [{"type": "web_search_20250305"}, WEATHER, WEATHER]}, "tools[2]"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management.edits[0]"),
        ({"context_management": {"edits": [{"type": CLEAR_THINKING}]}}, "context_management.edits[0].keep"),
        ({"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"stop": ["a"]}, "stop"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_at_fault_is_named(http, path, fields, param):
    response = http.post(path, json={"messages": HI} | fields)
    assert response.status_code == 400
    assert response.json()["error"]["message"].replace(":", " ").startswith(f"{param} ")
