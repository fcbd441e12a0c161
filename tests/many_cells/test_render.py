"""A /render route gives the token ids that its request runs with, and refuses what that would refuse."""

import base64
import dataclasses
import io

import httpx
import pytest

from tercet_scheduler.core.inputs.images import Tower
from tercet_scheduler.engine.prompt_inputs import read_inputs
from tests.support.endpoints import wait_until
from tests.support.fake_cell import fake_cell
from tests.support.image_samples import SAMPLES
from tests.support.media_front import WIDTH, media_front

KEYS = ("first-key", "second-key")
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
BODIES = [
    ("/v1/completions", {"prompt": "Once upon a time", "max_tokens": 2}),
    ("/v1/completions", {"prompt": ["one two three", "four"], "truncate_prompt_tokens": 2, "max_tokens": 1}),
    ("/v1/completions", {"prompt": [5, 6, 7], "stream": True, "cache_salt": "mine", "max_tokens": 1}),
    ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 1, "logit_bias": {"9": 0.1}, "seed": -7}),
    (
        "/v1/chat/completions",
        {
            "messages": CHAT,
            "tools": [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
            "max_completion_tokens": 1,
        },
    ),
    ("/v1/responses", {"instructions": "Be brief.", "input": "Why?", "max_output_tokens": 1}),
    ("/v1/messages", {"system": "Be brief.", "messages": CHAT[1:], "max_tokens": 1}),
]


def client_of(cell, key=None):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=cell.http_url, headers=headers, timeout=60, trust_env=False)


def render(http, path, body):
    reply = http.post(f"{path}/render", json=body).raise_for_status().json()
    assert isinstance(reply, list) == (path == "/v1/completions")
    return reply if isinstance(reply, list) else [reply]


@pytest.fixture(scope="module")
def cell():
    settings = {"api_key": KEYS, "keyless_metrics": True, "tool_call_parser": "hermes", "seed": 5}
    with fake_cell(max_client_memory=2**26, **settings) as running:
        yield running


@pytest.fixture
def http(cell):
    with client_of(cell, KEYS[0]) as client:
        yield client
    wait_until(lambda: not cell.sample("tercet_client_memory_bytes"))


def prompts_run(cell, http, path, body):
    cell.worker.plans.clear()
    http.post(path, json=body).raise_for_status()
    return [list(added.token_ids) for plan in cell.worker.plans for added in plan.added]


@pytest.mark.parametrize(("path", "body"), BODIES)
def test_the_token_ids_are_those_that_the_worker_gets(cell, http, path, body):
    cell.worker.plans.clear()
    rendered = render(http, path, body)
    assert not cell.worker.plans
    assert [each["token_ids"] for each in rendered] == prompts_run(cell, http, path, body)
    assert len({each["request_id"] for each in rendered}) == len(rendered)


def test_a_stored_response_is_rendered_only_for_its_own_key(cell, http):
    first = http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 2}).json()
    body = {"input": "And?", "previous_response_id": first["id"], "max_output_tokens": 1}
    assert [render(http, "/v1/responses", body)[0]["token_ids"]] == prompts_run(
        cell, http, "/v1/responses", body
    )
    with client_of(cell, KEYS[1]) as other:
        assert other.post("/v1/responses/render", json=body).status_code == 404


def test_options_have_their_defaults_and_the_clients_own_salt(http):
    body = {"messages": CHAT, "temperature": 0.7, "stop": "\n", "cache_salt": "mine", "priority": -2}
    (rendered,) = render(http, "/v1/chat/completions", body)
    assert (rendered["cache_salt"], rendered["priority"], rendered["features"]) == ("mine", -2, None)
    expected = {
        "temperature": 0.7,
        "stop": ["\n"],
        "seed": None,
        "max_tokens": 8192 - len(rendered["token_ids"]),
    }
    assert rendered["sampling_params"].items() >= expected.items()


def test_rendering_does_not_use_up_the_seeds_of_later_requests():
    seeds = []
    for num_renders in (0, 2):
        with fake_cell(seed=5) as cell, client_of(cell) as http:
            for _ in range(num_renders):
                render(http, *BODIES[0])
            seeds.append(http.post(BODIES[0][0], json=BODIES[0][1]).json()["seed"])
    assert seeds[0] == seeds[1]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": ""}),
        ("/v1/completions", {"prompt": [1] * 9000}),
        ("/v1/completions", {"prompt": "a", "model": "another"}),
        ("/v1/chat/completions", {"messages": CHAT, "temperature": 9}),
        ("/v1/chat/completions", {"messages": CHAT, "max_token": 9}),
        ("/v1/responses", {"input": 5}),
        ("/v1/messages", {"messages": [], "max_tokens": 1}),
    ],
)
def test_a_bad_request_gets_the_error_that_running_it_would(http, path, body):
    rendered, run = http.post(f"{path}/render", json=body), http.post(path, json=body)
    assert run.status_code in (400, 404)
    assert (rendered.status_code, rendered.json()) == (run.status_code, run.json())


def test_a_reply_is_charged_to_the_memory_budget(http):
    body = {"prompt": [[1] * 8000] * 100}
    assert len(render(http, "/v1/completions", {"prompt": body["prompt"][:10]})) == 10
    refusal = http.post("/v1/completions/render", json=body)
    assert refusal.is_client_error and "memory" in refusal.text


def test_only_the_metrics_need_no_key(cell):
    with client_of(cell) as stranger:
        assert {stranger.post(f"{path}/render", json=body).status_code for path, body in BODIES} == {401}
        assert {stranger.get(path).status_code for path in ("/v1/models", "/metrics/")} == {401}
        assert stranger.post("/metrics").status_code == 401
        assert "vllm:num_requests_waiting" in stranger.get("/metrics").raise_for_status().text


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with media_front(tmp_path_factory.mktemp("qwen3_vl")) as running:
        (feature,), engine = running.bench.ids("<|image_pad|>"), running.bench.engine
        engine.model = dataclasses.replace(engine.model, tower=Tower(feature, 0, 4096, False, 1, 0))
        yield running


def chat_with_images(*names):
    urls = [f"data:image/png;base64,{base64.b64encode(SAMPLES[name]).decode()}" for name in names]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]}


def test_images_have_the_places_and_hashes_that_the_engine_gives_them(front):
    body = chat_with_images("png turned", "jpeg")
    with client_of(front) as http:
        (rendered,) = render(http, "/v1/chat/completions", body)
        http.post("/v1/chat/completions", json=body).raise_for_status()
    ((spans, views),) = read_inputs([front.last_request], front.bench.engine.model)
    assert rendered["token_ids"] == list(front.last_request.prompt_token_ids)
    assert rendered["features"]["mm_hashes"] == {"image": [each.content_hash.hex() for each in spans]}
    places = rendered["features"]["mm_placeholders"]["image"]
    assert [(each["offset"], each["length"]) for each in places] == [each.span[1:3] for each in spans]
    counts = [sum(each["is_embed"] or [True] * each["length"]) for each in places]
    assert counts == [view.num_features for view in views] and len(counts) == 2


@pytest.mark.slow
def test_prompt_embeddings_are_refused(front):
    import torch

    torch.save(torch.zeros(3, WIDTH), file := io.BytesIO())
    with client_of(front) as http:
        refusal = http.post(
            "/v1/completions/render", json={"prompt_embeds": base64.b64encode(file.getvalue()).decode()}
        )
    assert refusal.status_code == 400 and "no token ids" in refusal.text


@pytest.mark.slow
def test_vllms_own_type_reads_every_reply(http, front):
    from tercet_runtime.vllm_bridge import plugin

    plugin.activate()
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

    replies = [each for path, body in BODIES for each in render(http, path, body)]
    with client_of(front) as other:
        replies += render(other, "/v1/chat/completions", chat_with_images("jpeg"))
    for reply in replies:
        assert reply.keys() <= GenerateRequest.model_fields.keys()
        read = GenerateRequest.model_validate(reply)
        assert read.token_ids == reply["token_ids"]
        for name, value in reply["sampling_params"].items():
            own = getattr(read.sampling_params, name)
            assert (own == value) or (name, own) == ("logit_bias", {9: 0.1}), name
    assert read.features.mm_placeholders["image"][0].length > 0
