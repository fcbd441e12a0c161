"""Chat prompts, against transformers reading the same folder."""

import json

import pytest
from transformers import AutoTokenizer

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.text.chat_template import RenderError, load_chat_template
from tercet_serving import checkpoint
from tercet_serving.errors import StartupError
from tercet_serving.settings import ModelSource
from tests.support.fake_runner import Bench
from tests.support.tiny_tokenizers import write_folder

# Uses what published templates use beyond plain Jinja.
RICH = """\
{{- bos_token }}{{ strftime_now("%Y")[:2] }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }}{{ tool.function | tojson(indent=1, sort_keys=true) }}
    {% endfor %}
{% endif %}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}{{ raise_exception("system comes first") }}{% endif %}
    {% if message.name is defined and message.name == "skip" %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% generation %}{{ message.role }} {{ message.tool_call_id }}{% endgeneration %}
    {{ message.reasoning_content }}
    {% for call in message.tool_calls %}{{ call.id }} {{ call.function.arguments.city }}{% endfor %}
{{ message.content | trim if trimmed else message.content }}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}assistant {{ state.turns }} {{ documents }}{% endif %}
"""
PARAMETERS = {"type": "object", "properties": {"città": {"description": "<a & b>"}}}
HELLO = [{"role": "user", "content": "Hello 🧪"}]


async def tokenize(bench, **chat):
    return (await bench.service.tokenize(pb.TokenizeRequest(prompt={"chat": chat}))).token_ids


def expected(reference, messages, **options):
    return reference.apply_chat_template(
        messages, return_dict=False, **{"add_generation_prompt": True} | options
    )


def render(template, messages=HELLO, tools=()):
    return template.render(messages, tools, {}, add_generation_prompt=True, continue_final_message=False)


@pytest.fixture(scope="module")
def rich(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich")
    eos_token = {"__type": "AddedToken", "content": "</s>"}
    write_folder(folder, chat_template=RICH, eos_token=eos_token, tokenizer_class="PreTrainedTokenizerFast")
    return Bench(folder), AutoTokenizer.from_pretrained(folder)


async def test_a_published_template():
    folder = checkpoint.fetch(ModelSource(model="HuggingFaceTB/SmolLM2-135M-Instruct"), weights=False)
    bench, reference = Bench(folder, vocab_size=49152), AutoTokenizer.from_pretrained(folder)
    for messages in (HELLO, [{"role": "system", "content": ""}, *HELLO]):
        assert await tokenize(bench, messages=messages) == expected(reference, messages)


async def test_tools_past_calls_and_reasoning(rich):
    bench, reference = rich
    rest = [
        {"role": "tool", "content": "Rain", "tool_call_id": "c1"},
        {"role": "user", "content": "", "name": "skip"},
    ]
    turn = {"role": "assistant", "content": "", "reasoning": "Look it up."}
    ours = {"id": "c1", "name": "weather", "arguments_json": '{"city": "Oslo"}'}
    theirs = {"id": "c1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    function = {"name": "weather", "description": "Forecast"}
    assert await tokenize(
        bench,
        messages=[*HELLO, turn | {"tool_calls": [ours]}, *rest],
        tools=[function | {"parameters_json": json.dumps(PARAMETERS)}],
    ) == expected(
        reference,
        [*HELLO, turn | {"tool_calls": [theirs]}, *rest],
        tools=[{"type": "function", "function": function | {"parameters": PARAMETERS}}],
    )


@pytest.mark.parametrize("trimmed", [False, True])
@pytest.mark.parametrize("content", ["One two", "One two ", ""])
@pytest.mark.parametrize("continued", [False, True])
async def test_the_last_message_closed_or_continued(rich, trimmed, content, continued):
    bench, reference = rich
    messages = [*HELLO, {"role": "assistant", "content": content}]
    options = {"add_generation_prompt": False, "continue_final_message": continued}
    variables = json.dumps({"trimmed": trimmed})
    actual = await tokenize(bench, messages=messages, chat_template_kwargs_json=variables, **options)
    assert actual == expected(reference, messages, trimmed=trimmed, **options)


def test_a_template_can_reject_a_conversation_but_not_leave_its_sandbox(tmp_path):
    with pytest.raises(RenderError, match="system comes first"):
        render(load_chat_template(tmp_path, RICH), [*HELLO, {"role": "system", "content": ""}])
    for source in ("{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}"):
        with pytest.raises(RenderError, match="unsafe"):
            render(load_chat_template(tmp_path, source))


def test_where_a_template_comes_from(tmp_path):
    assert load_chat_template(tmp_path, None) is None
    named = [{"name": "tool_use", "template": "for tools"}, {"name": "default", "template": "listed"}]
    write_folder(tmp_path, chat_template=named)
    assert render(load_chat_template(tmp_path, None)) == "listed"
    assert render(load_chat_template(tmp_path, None), tools=[{}]) == "for tools"
    (tmp_path / "chat_template.jinja").write_text("own file")
    assert render(load_chat_template(tmp_path, None)) == "own file"
    (tmp_path / "other.jinja").write_text("flag")
    assert render(load_chat_template(tmp_path, str(tmp_path / "other.jinja"))) == "flag"
    assert render(load_chat_template(tmp_path, "{{ eos_token }}" * 500)) == "</s>" * 500


@pytest.mark.parametrize(("override", "cause"), [("missing.jinja", "neither a file"), ("{% if %}", "line 1")])
def test_a_bad_template_stops_start_up(tmp_path, override, cause):
    with pytest.raises(StartupError, match=f"--chat-template.*{cause}"):
        load_chat_template(tmp_path, override)
