"""A message's text reaches the prompt, in whichever format it was sent and the template reads it."""

import httpx
import pytest

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tests.support.fake_cell import fake_cell
from tests.support.fake_engine import Bench, chat
from tests.support.tiny_tokenizers import write_folder

STRING = "{{ m.content }}"
PARTS = "{% for p in m.content %}{{ p.text }}|{% endfor %}"
BOTH = "{% if m.content is string %}" + STRING + "{% else %}" + PARTS + "{% endif %}"


def each_message(body):
    return "{% for m in messages %}{{ m.role }}:" + body + ";{% endfor %}"


def in_parts(role, *texts):
    return {"role": role, "parts": [{"text": text} for text in texts]}


async def prompt_of(bench, *messages):
    return bench.tokenizer.decode(list((await bench.submit(chat(messages=messages))).prompt_token_ids))


@pytest.fixture(scope="module")
def bench_with(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_folder(folder)
    return lambda template: Bench(folder, context=1000, chat_template=template)


@pytest.mark.parametrize(
    ("body", "from_string", "from_parts"),
    [
        (STRING, "a", "a\nb"),
        ("{{ '' + m.content | trim }}", "a", "a\nb"),
        ("{{ m.content | tojson }}", '"a"', '"a\\nb"'),
        (PARTS, "a|", "a|b|"),
        (BOTH, "a|", "a|b|"),
        ("{{ m.content | map(attribute='text') | join('+') }}", "a", "a+b"),
        ("{% macro show(m) %}" + PARTS + "{% endmacro %}{{ show(m) }}", "a|", "a|b|"),
        ("{{ m.content[0].text }}", "a", "a\nb"),
    ],
)
async def test_a_template_gets_the_format_that_it_reads(bench_with, body, from_string, from_parts):
    bench = bench_with(each_message(body))
    for role in ("system", "user", "assistant"):
        assert await prompt_of(bench, {"role": role, "content": "a"}) == f"{role}:{from_string};"
        assert await prompt_of(bench, in_parts(role, "a", "b")) == f"{role}:{from_parts};"


@pytest.mark.parametrize(("body", "shown"), [(BOTH, "a\nb"), (PARTS, "a|b|")])
async def test_a_tools_result_is_a_string_unless_only_parts_are_read(bench_with, body, shown):
    assert await prompt_of(bench_with(each_message(body)), in_parts("tool", "a", "b")) == f"tool:{shown};"


async def test_each_role_gets_its_own_format(bench_with):
    bench = bench_with(
        each_message("{% if m.role == 'system' %}" + STRING + "{% else %}" + PARTS + "{% endif %}")
    )
    messages = in_parts("system", "a", "b"), in_parts("user", "c", "d")
    assert await prompt_of(bench, *messages) == "system:a\nb;user:c|d|;"


async def test_a_message_that_the_template_would_leave_out_is_refused(bench_with):
    bench = bench_with(each_message("{% if m.role != 'tool' or m.name == 'kept' %}" + STRING + "{% endif %}"))
    result = {"role": "tool", "content": "Rain"}
    refusal = await bench.refusal(chat(messages=[result]))
    assert "leaves out the text of a message with the role 'tool'" in refusal.message
    assert await prompt_of(bench, result | {"name": "kept"}) == "tool:Rain;"
    assert "role 'user'" in (await bench_with(each_message("{{ m.value }}")).refusal(chat())).message


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (STRING, "system:a\n\nc;user:b;"),
        ("{% if m.role != 'developer' %}" + STRING + "{% endif %}", "system:a\n\nc;user:b;"),
        ("{{ '!' if m.role == 'developer' }}" + STRING, "system:a;user:b;developer:!c;"),
    ],
)
async def test_developer_messages_join_the_system_message_unless_the_template_shows_them(
    bench_with, body, expected
):
    messages = in_parts("system", "a"), in_parts("user", "b"), in_parts("developer", "c")
    assert await prompt_of(bench_with(each_message(body)), *messages) == expected


@pytest.mark.parametrize("role", ["system", "developer"])
async def test_a_later_instruction_moves_to_the_only_place_where_the_template_shows_it(bench_with, role):
    body = "{% if loop.first or m.role not in ('system', 'developer') %}" + STRING + "{% endif %}"
    messages = in_parts("system", "a"), in_parts("user", "b"), in_parts(role, "c")
    assert await prompt_of(bench_with(each_message(body)), *messages) == "system:a\n\nc;user:b;"


async def test_a_later_system_message_does_not_replace_the_first(bench_with):
    last_system = "{{ (messages | selectattr('role', 'eq', 'system') | list | last or {}).content }};"
    others = "{% for m in messages if m.role != 'system' %}{{ m.content }};{% endfor %}"
    messages = in_parts("system", "a"), in_parts("user", "b"), in_parts("system", "c")
    assert await prompt_of(bench_with(last_system + others), *messages) == "a\n\nc;b;"


async def test_the_system_message_stays_when_the_user_does_not_speak_last(bench_with):
    bench = bench_with(
        "{% for m in messages if m.role != 'system' %}{{ m.role }}:"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content + '\n\n' }}{% endif %}{{ m.content }};{% endfor %}"
    )
    system, user, tool = in_parts("system", "a"), in_parts("user", "b"), in_parts("tool", "c")
    assert await prompt_of(bench, system, user) == "user:a\n\nb;"
    assert await prompt_of(bench, system, user, user, tool) == "user:b;user:a\n\nb;tool:c;"
    assert await prompt_of(bench, user, tool) == "user:b;tool:c;"
    assert "leaves out the system message" in (await bench.refusal(chat(messages=[system]))).message


async def test_a_message_is_missed_even_if_another_has_its_text(bench_with):
    bench = bench_with(each_message("{% if m.role != 'tool' or m.name == 'kept' %}" + STRING + "{% endif %}"))
    result = in_parts("tool", "4")
    for before in (in_parts("user", "2 + 2 or 4?"), result | {"name": "kept"}):
        assert "role 'tool'" in (await bench.refusal(chat(messages=[before, result]))).message


async def test_the_users_text_is_checked_if_the_template_rejects_every_sample(bench_with):
    bench = bench_with("{{ raise_exception('no') if think is undefined }}" + each_message("{{ m.value }}"))
    assert "role 'user'" in (await bench.refusal(chat())).message


async def test_the_last_part_is_continued(bench_with):
    bench = bench_with(each_message(PARTS))
    continued = chat(messages=[in_parts("assistant", "a", "b")], continue_final_message=True)
    assert list((await bench.submit(continued)).prompt_token_ids) == bench.ids("assistant:a|b")


async def test_parts_are_limited_and_exclude_content(bench_with):
    bench = bench_with(each_message(PARTS))
    both = in_parts("user", "a") | {"content": "b"}
    assert "both content and parts" in (await bench.refusal(chat(messages=[both]))).message
    many = in_parts("user", *[""] * (4 * limits.MAX_MESSAGES + 1))
    assert "65537 parts" in (await bench.refusal(chat(messages=[many]))).message


def test_both_fronts_keep_a_messages_parts():
    parts = [{"type": "text", "text": text} for text in ("Hi", "there")]
    with fake_cell(chat_template=each_message(PARTS)) as cell, tercet.Client(cell.grpc_address) as client:
        for content, expected in (("Hi", "user:Hi|;"), (parts, "user:Hi|there|;")):
            messages = [{"role": "user", "content": content}]
            over_http = httpx.post(f"{cell.http_url}/tokenize", json={"messages": messages}).json()["tokens"]
            assert cell.tokenizer.decode(over_http) == expected
            assert client.tokenize(messages).token_ids == over_http


async def test_a_role_of_the_templates_own_is_written_as_the_users_is_or_else_refused(bench_with):
    bench = bench_with(each_message("{% if m.role != 'king' %}" + PARTS + "{% endif %}"))
    messages = [{"role": "ipython", "content": "a"}, {"role": "king", "content": "a"}]
    request = await bench.submit(pb.Chat(messages=messages[:1]))
    assert bench.tokenizer.decode(request.prompt_token_ids) == "ipython:a|;"
    error = await bench.refusal(pb.Chat(messages=messages))
    assert "leaves out the text of a message with the role 'king'" in error.message
