"""Every API and client carries an image to the engine, with the official packages where there is one."""

import base64
import io
import os
import pty
import subprocess

import anthropic
import numpy as np
import openai
import pytest
from PIL import Image

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli.main import main
from tercet_common.inputs.image_files import open_image
from tests.support.examples import aimed_at, examples
from tests.support.image_samples import SAMPLES
from tests.support.media_front import files_of, media_front
from tests.support.processes import TERCET

PNG, JPEG = SAMPLES["png turned"], SAMPLES["jpeg"]
QUESTION = {"type": "text", "text": "What is it?"}


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{encoded(file)}"


def user(*parts):
    return {"role": "user", "content": list(parts)}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


@pytest.fixture
def openai_client(front):
    with openai.OpenAI(base_url=f"{front.http_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_chat_completions_and_tokenize(front, http, openai_client):
    with_line_breaks = "data:image/jpeg;base64," + base64.encodebytes(JPEG).decode().replace("\n", "\r\n")
    url_safe = "data:;base64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    messages = [user(image_url(with_line_breaks), QUESTION, {"type": "image_url", "image_url": url_safe})]
    reply = openai_client.chat.completions.create(model="tiny", messages=messages)
    assert reply.choices[0].message.content == "Hello"
    assert files_of(front.last_request) == [JPEG, PNG]
    assert "<|vision_end|>What is it?<|vision_start|>" in front.last_prompt
    tokens = http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens == list(front.last_request.prompt_token_ids)
    assert reply.usage.prompt_tokens == len(tokens)


def test_responses_keep_their_images_and_take_more_from_tools(front, openai_client):
    def input_image(file):
        return {"type": "input_image", "image_url": data_url(file), "detail": "auto"}

    first = openai_client.responses.create(model="tiny", input=[user(input_image(PNG))])
    later = [
        {"type": "function_call", "call_id": "a", "name": "view_image", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [input_image(JPEG)]},
    ]
    openai_client.responses.create(model="tiny", input=later, previous_response_id=first.id)
    assert files_of(front.last_request) == [PNG, JPEG]


def test_stored_images_count_against_the_store(folder):
    large = {"type": "input_image", "image_url": data_url(PNG + bytes(60_000))}
    with (
        media_front(folder, max_stored_responses_memory=100_000) as front,
        openai.OpenAI(base_url=f"{front.http_url}/v1", api_key="unused", max_retries=0) as client,
    ):
        first, second = (client.responses.create(model="tiny", input=[user(large)]) for _ in range(2))
        assert client.responses.retrieve(second.id).output_text == "Hello"
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first.id)


def test_messages_with_a_screenshot_in_a_tool_result(front):
    def block(**source):
        return {"type": "image", "source": source, "cache_control": {"type": "ephemeral"}}

    screenshot = block(type="base64", media_type="image/jpeg", data=encoded(JPEG))
    messages = [
        user(block(type="url", url=data_url(PNG)), QUESTION),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "Read", "input": {}}]},
        user({"type": "tool_result", "tool_use_id": "a", "content": [screenshot], "is_error": True}),
    ]
    with anthropic.Anthropic(base_url=front.http_url, api_key="unused", max_retries=0) as client:
        reply = client.messages.create(model="tiny", messages=messages, max_tokens=9)
        counted = client.messages.count_tokens(model="tiny", messages=messages)
    assert files_of(front.last_request) == [PNG, JPEG]
    assert "Error: " in front.last_prompt
    assert counted.input_tokens == reply.usage.input_tokens == len(front.last_request.prompt_token_ids)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image_url(data_url(JPEG[:-40])), "messages[0].content[1] has an image that is truncated"),
        (image_url("data:image/png;base64,@@@@"), "not valid base64"),
        (image_url("data:image/svg+xml,<svg/>"), "must begin like data:image/png;base64,"),
        (image_url("data:video/mp4;base64,AAAA"), "video is not supported"),
        (image_url(""), "URL is empty"),
        ({"type": "input_audio", "input_audio": {}}, "'input_audio' is not supported"),
        ({"type": "audio_url", "audio_url": {}}, "'audio_url' is not supported"),
        ({"type": "video_url", "video_url": {}}, "'video_url' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_part_gets_a_400_with_its_place(http, part, cause):
    reply = http.post("/v1/chat/completions", json={"messages": [user(QUESTION, part)], "stream": True})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert cause in error["message"]


def test_the_other_apis_name_their_own_field(http):
    part = {"type": "input_image", "image_url": data_url(b"junk")}
    error = http.post("/v1/responses", json={"input": [user(part)]}).json()["error"]
    assert error["message"].startswith("input has an image that is not a JPEG")
    block = {"type": "image", "source": {"type": "base64", "data": encoded(b"junk")}}
    error = http.post("/v1/messages", json={"messages": [user(block)]}).json()["error"]
    assert error["message"].startswith("messages has an image that is not a JPEG")


def test_the_python_client_takes_bytes_paths_urls_blocks_and_pil_images(front, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(JPEG)
    turned = SAMPLES["jpeg turned 6"]
    parts = [{"type": "image", "image": each} for each in (PNG, path, Image.open(io.BytesIO(turned)))]
    blocks = {"role": "user", "blocks": [pb.ContentBlock(image={"data": JPEG})]}
    with tercet.Client(front.grpc_address) as client:
        assert client.model_info().input_kinds == ["token_ids", "image", "prompt_embeds"]
        client.chat([user(*parts, image_url(data_url(PNG))), blocks])
        first, second, from_pil, *rest = files_of(front.last_request)
        assert [first, second, *rest] == [PNG, JPEG, PNG, JPEG]
        np.testing.assert_array_equal(open_image(from_pil), open_image(turned))
        for part, cause in (
            ({"type": "image", "image": str(path)}, "must be a file's bytes"),
            ({"type": "image", "image": tmp_path / "missing"}, "cannot be read"),
            ({"type": "input_audio"}, "audio and video are not supported"),
        ):
            with pytest.raises(tercet.TercetError, match=cause):
                client.chat([user(part)])


def test_tercet_generate(front, tmp_path, capsys):
    (path := tmp_path / "a.png").write_bytes(PNG)
    command = ["generate", "What is it?", "--address", front.grpc_address]
    assert main([*command, "--image", str(path), "--image", data_url(JPEG)]) == 0
    assert capsys.readouterr().out == "Hello\n"
    assert files_of(front.last_request) == [PNG, JPEG]


@pytest.mark.slow
def test_tercet_chat_attaches_files_only_at_a_terminal(front, tmp_path):
    (png := tmp_path / "a.png").write_bytes(PNG)
    (jpeg := tmp_path / "b c.jpg").write_bytes(JPEG)
    command = [*TERCET, "chat", "--address", front.grpc_address, "--image", png]
    lines = f"One\n/image {tmp_path}/missing\n/image '{jpeg}'\nTwo\n"
    subprocess.run(command, input=lines, capture_output=True, text=True, check=True, timeout=60)
    assert files_of(front.last_request) == [PNG]

    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{lines}\x04".encode())
    run = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert files_of(front.last_request) == [PNG, JPEG]
    assert "cannot read the image" in run.stderr


@pytest.mark.slow
def test_the_examples_of_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").write_bytes(JPEG)
    names = {}
    with media_front(tmp_path, width=576) as front:
        for example in (each for each in examples() if (each.page, each.language) == ("images.md", "python")):
            exec(compile(aimed_at(front, example.text), str(example), "exec"), names)
    assert capsys.readouterr().out == "Hello\n" * 4
