"""A chat with images becomes the prompt that transformers makes of it, with a span for each image."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tercet.v1 import inference_pb2 as pb
from tercet_common.errors import StartupError
from tercet_common.inputs.span_data import ImageData
from tercet_scheduler.errors import Reason
from tercet_scheduler.memory_budget import Use
from tests.support.image_samples import SAMPLES, png_header
from tests.support.media_front import files_of, media_bench
from tests.support.resuming import check_every_break
from tests.support.tiny_processors import (
    FILES,
    SMOLVLM,
    image_file,
    picture,
    transformers_processor,
    write_processor,
)

WIDE, TALL = image_file(picture(90, 30)), image_file(picture(30, 70, seed=1))
PART = "<|vision_start|><|image_pad|><|vision_end|>"


def message(*parts, role="user", **fields):
    parts = [{"image": {"data": each}} if isinstance(each, bytes) else {"text": each} for each in parts]
    return pb.Message(role=role, parts=parts, **fields)


def chat(*parts):
    return pb.Chat(messages=[message(*parts)])


def text_of(bench, request):
    """The prompt, with one image token for each run of them."""
    text = bench.text.tokenizer.decode(list(request.prompt_token_ids))
    while (shorter := text.replace("<|image_pad|>" * 2, "<|image_pad|>")) != text:
        text = shorter
    return text


async def compare_with_transformers(bench, folder, turns):
    """Each turn is a role and its parts: texts, and the sizes of images."""
    ours, theirs, files = pb.Chat(), [], []
    for role, *parts in turns:
        parts = [each if isinstance(each, str) else picture(*each) for each in parts]
        content = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p}
            for p in parts
        ]
        theirs.append({"role": role, "content": content})
        ours.messages.append(message(*(p if isinstance(p, str) else image_file(p) for p in parts), role=role))
        files += [image_file(each) for each in parts if not isinstance(each, str)]
    processor = transformers_processor(folder)
    (expected,) = processor.apply_chat_template(theirs, add_generation_prompt=True, tokenize=True)
    expected = list(map(int, expected))
    request = await bench.submit(ours)
    assert list(request.prompt_token_ids) == expected
    assert files_of(request) == files
    feature = processor.image_token_ids[0]
    in_spans = [expected[span.start : span.start + span.length] for span in request.spans]
    assert all(each[0] == each[-1] == feature for each in in_spans)
    assert sum(each.count(feature) for each in in_spans) == expected.count(feature)
    counted = await bench.handler.tokenize(pb.TokenizeRequest(prompt={"chat": ours}), bench.reservation())
    assert counted.token_ids == expected


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("model_type", FILES)
async def test_a_chat_is_what_transformers_makes_of_it(tmp_path, model_type):
    bench = media_bench(tmp_path, model_type)
    first = ("user", (90, 30), (31, 77), "\nWhich is wider?")
    later = [("assistant", "The first."), ("user", "And\n", (20, 20), " this?")]
    for turns in ([first], [first, *later], [("user", "No image")]):
        await compare_with_transformers(bench, tmp_path, turns)


@pytest.mark.slow
async def test_smolvlm_s_published_template():
    folder = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json"]))
    bench = media_bench(folder, vocab_size=49280, context=8192)
    turns = [("user", (640, 100), "What is it?"), ("assistant", "A strip."), ("user", "And ", (100, 500))]
    await compare_with_transformers(bench, folder, turns)


async def test_the_processor_s_template_wins_over_the_tokenizer_s(bench, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    template = "{% for p in messages[0].content %}[{{ p.text if p.type == 'text' else PART }}]{% endfor %}"
    template = template.replace("PART", repr(PART))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert text_of(bench, await media_bench(tmp_path).submit(chat(WIDE, "Hi"))) == f"<s>[{PART}][Hi]"


@pytest.mark.parametrize(
    "options",
    [
        {"chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"},
        {"chat_template": "{{ messages[0].content[0].text }}"},
        {"chat_template": "{{ messages[0].content }}", "chat_template_content_format": "string"},
    ],
)
async def test_a_template_with_no_place_for_images_gets_them_as_text(folder, options):
    bench = media_bench(folder, **options)
    assert text_of(bench, await bench.submit(chat("See", WIDE))) == f"<s>See\n{PART}"


async def test_results_that_are_reordered_keep_their_own_images(folder):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% endif %};{% endfor %}"
    )
    bench = media_bench(folder, chat_template=template, tool_call_parser="hermes")
    calls = [{"id": name, "name": "look", "arguments_json": "{}"} for name in "ab"]
    messages = [
        message("Look twice"),
        pb.Message(role="assistant", tool_calls=calls),
        message("second", TALL, role="tool", tool_call_id="b"),
        message("first", WIDE, role="tool", tool_call_id="a"),
    ]
    request = await bench.submit(pb.Chat(messages=messages, tools=[{"name": "look"}]))
    text = text_of(bench, request)
    assert text.index(f"first\n{PART}") < text.index(f"second\n{PART}")
    assert files_of(request) == [WIDE, TALL]


@pytest.mark.parametrize("name", SAMPLES)
async def test_a_span_has_the_file_and_its_upright_size(bench, name):
    (span,) = (await bench.submit(chat(SAMPLES[name]))).spans
    image = ImageData.decode(span.data)
    assert image.file == SAMPLES[name]
    assert (image.width, image.height, span.length) == ((30, 50, 24) if "turned" in name else (50, 30, 24))


@pytest.mark.parametrize(
    ("prompt", "field", "cause"),
    [
        (chat("a", png_header(60_000, 60_000)), ".messages[0].parts[1]", "more pixels than the limit"),
        (chat(WIDE[:-30]), ".messages[0].parts[0]", "has an image that is truncated"),
        (chat(b""), ".messages[0].parts[0]", "is not a JPEG, PNG"),
        (chat(WIDE, "<|image_pad|>"), "", "may not spell the model's image token"),
        (chat(WIDE, PART), "", "may not spell the model's image token"),
        (pb.Chat(messages=[message(WIDE, role="system")]), ".messages[0].parts[0]", "only a user's message"),
        (chat(*[png_header(50, 50)] * 60), "", "maximum context length is 2048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_refusals_name_their_cause(bench, prompt, field, cause):
    error = await bench.refusal(prompt)
    assert (error.reason, error.field) == (Reason.INVALID, f"prompts[0].chat{field}")
    assert cause in error.message


async def test_a_feature_token_that_is_not_the_placeholder_may_not_be_spelled_either(tmp_path):
    error = await media_bench(tmp_path, "gemma3").refusal(chat(WIDE, "<image_soft_token>"))
    assert "may not spell the model's image token, <image_soft_token>" in error.message


async def test_without_images_the_image_token_is_plain_text(bench):
    request = await bench.submit(chat(PART))
    assert PART in text_of(bench, request) and not request.spans


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kinds": ()}, "--language-model-only"),
        ({"limit_mm_per_prompt": 1}, "more than 1 images, the limit (--limit-mm-per-prompt)"),
        ({"chat_template": "{{ messages[0].content[:60] }}"}, "an image that the chat template leaves out"),
    ],
)
async def test_a_cell_that_cannot_take_the_images_says_why(folder, options, cause):
    assert cause in (await media_bench(folder, **options).refusal(chat("Compare", WIDE, TALL))).message


async def test_a_checkpoint_without_its_processor_still_serves_text(tmp_path, caplog):
    write_processor(tmp_path, "llava")
    (tmp_path / "preprocessor_config.json").unlink()
    bench = media_bench(tmp_path)
    assert "images will be refused: cannot use the image processor" in caplog.text
    assert "no image processor" in (await bench.refusal(chat(WIDE))).message
    assert (await bench.submit(chat("Hi"))).prompt_token_ids
    with pytest.raises(StartupError, match="--mm-processor-kwargs"):
        media_bench(tmp_path, mm_processor_kwargs='{"size": 1}')


async def test_processor_options_change_the_count_and_travel_with_the_image(folder):
    options = '{"max_pixels": 512}'
    (span,) = (await media_bench(folder, mm_processor_kwargs=options).submit(chat(WIDE))).spans
    assert (span.length, ImageData.decode(span.data).options) == (4, options)


async def test_the_totals_of_a_request_are_bounded(bench):
    assert (
        "pixels or more in its images" in (await bench.refusal(chat(*[png_header(7000, 7000)] * 11))).message
    )
    assert "bytes of media" in (await bench.refusal(chat(WIDE + bytes(2**21)), n=64)).message


async def test_even_a_prompt_that_is_truncated_has_a_bound_on_its_images_tokens(folder):
    bench = media_bench(folder, mm_processor_kwargs='{"min_pixels": 40000000, "max_pixels": 40000000}')
    error = await bench.refusal(chat(WIDE, TALL), truncate_prompt_tokens=-1)
    assert "or more tokens of media, but the limit is 1048576" in error.message


async def test_images_count_against_the_budget_as_bytes_and_not_as_text(folder):
    bench, size = media_bench(folder, max_client_memory=32 * 2**20), 2 * 2**20
    used, large = bench.handler.budget.used_bytes, chat(WIDE + bytes(size))
    with await bench.start(large, n=7):
        assert 8 * size < used[Use.PROMPTS] < 9 * size
        await bench.submit(large)  # As text, tokenizing it would be charged half of the budget.
        assert (await bench.refusal(large, n=4)).reason is Reason.OVERLOADED
    assert not any(used.values())


async def test_truncation_keeps_an_image_whole_or_not_at_all(bench):
    prompt = chat(WIDE, "and", TALL)
    whole = await bench.submit(prompt)
    first, second = whole.spans
    for cut, dropped in ((first.start, first.start), (first.start + 1, first.start + first.length)):
        request = await bench.submit(prompt, truncate_prompt_tokens=len(whole.prompt_token_ids) - cut)
        assert request.prompt_token_ids == whole.prompt_token_ids[dropped:]
        kept = [first, second] if dropped == first.start else [second]
        assert list(request.spans) == [span._replace(start=span.start - dropped) for span in kept]
    end = second.start + second.length
    for keep, length, kept in ((end, end, [first, second]), (end - 1, second.start, [first])):
        request = await bench.submit(
            prompt, truncate_prompt_tokens=keep, truncation_side="TRUNCATION_SIDE_RIGHT"
        )
        assert (request.prompt_token_ids, list(request.spans)) == (whole.prompt_token_ids[:length], kept)


async def test_a_stream_resumes_with_its_images(bench):
    first = len(bench.engine.requests)
    await check_every_break(bench, "Hello world, the fox", chat(WIDE, "What is it?"))
    requests = bench.engine.requests[first:]
    assert requests[-1].resumed_token_ids
    assert all(files_of(request) == [WIDE] for request in requests)
