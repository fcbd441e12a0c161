"""The scheduler's flags that come from vLLM, through HTTP."""

import json

import httpx
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.errors import StartupError
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.input_processing.generation_config import load_defaults
from tercet_scheduler.input_processing.sampling_params import read_options
from tests.support.fake_cell import fake_cell

KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def flagged():
    with (
        fake_cell(
            api_key=("key",),
            root_path="/llm",
            chat_template="{{ first }} {{ second }} {{ messages[0].content }}",
            default_chat_template_kwargs='{"first": "one", "second": "two"}',
            override_generation_config='{"max_new_tokens": 3}',
        ) as cell,
        httpx.Client(base_url=cell.http_url, trust_env=False, verify=False) as http,
    ):
        cell.say("a b c d e f")
        yield http


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_routes_answer_with_and_without_the_root_path_and_keep_their_guard(flagged, prefix):
    assert flagged.get(f"{prefix}/v1/models").status_code == 401
    assert flagged.get(f"{prefix}/v1/models", headers=KEY).status_code == 200
    assert [flagged.request(method, f"{prefix}/ping").status_code for method in ("GET", "POST")] == [200, 200]
    openapi = flagged.get(f"{prefix}/openapi.json", headers=KEY).json()
    assert openapi["servers"] == [{"url": "/llm"}]
    assert flagged.get(f"{prefix}/version").json() == {"version": openapi["info"]["version"]}
    assert "<title>" in flagged.get(prefix, follow_redirects=True).text
    assert flagged.get(f"{prefix}/llmv1/models", headers=KEY).status_code == 404


@pytest.mark.parametrize(
    ("given", "prompt"),
    [({}, "one two Hi"), ({"second": "2"}, "one 2 Hi"), ({"first": None, "second": "auto"}, "one two Hi")],
)
def test_a_requests_template_variables_win_over_the_defaults(flagged, given, prompt):
    body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": given}
    tokens = flagged.post("/tokenize", json=body, headers=KEY).json()["tokens"]
    assert flagged.post("/detokenize", json={"tokens": tokens}, headers=KEY).json()["prompt"] == prompt


def test_a_default_that_the_template_could_not_get_stops_the_start():
    with (
        pytest.raises(StartupError, match="--default-chat-template-kwargs sets 'messages'"),
        fake_cell(default_chat_template_kwargs='{"messages": []}'),
    ):
        pass


@pytest.mark.parametrize(("asked", "count"), [(2, 2), (5, 3), (10**6, 3)])
def test_an_overridden_max_new_tokens_caps_every_request(flagged, asked, count):
    reply = flagged.post("/v1/completions", json={"prompt": "a", "max_tokens": asked}, headers=KEY).json()
    assert reply["usage"]["completion_tokens"] == count


def test_overrides_of_the_generation_config_go_over_whichever_defaults_are_chosen(tmp_path, caplog):
    own = {"temperature": 0.5, "top_k": 7, "top_p": 0.5, "max_new_tokens": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps(own))
    overrides = '{"temperature": 0, "top_p": null, "num_beams": 2}'
    auto, plain = (load_defaults(tmp_path, source, overrides) for source in ("auto", "vllm"))
    assert (auto.temperature, auto.top_k, auto.top_p, auto.max_tokens, auto.max_tokens_cap) == (
        0,
        7,
        1,
        9,
        None,
    )
    assert (plain.temperature, plain.top_k) == (0, 0)
    assert "num_beams in --override-generation-config is ignored" in caplog.text
    assert load_defaults(tmp_path / "model", str(tmp_path), None).max_tokens_cap == 9
    with pytest.raises(StartupError, match="in --override-generation-config, top_p is 2"):
        load_defaults(tmp_path, "auto", '{"top_p": 2}')


@pytest.mark.parametrize("source", ["auto", "vllm"])
def test_the_checkpoints_suppressed_tokens_get_the_lowest_bias_whatever_is_asked(tmp_path, source):
    (tmp_path / "generation_config.json").write_text('{"suppress_tokens": [7, 3, 100]}')
    request = pb.GenerateRequest(prompts=[pb.Prompt(text="a")], logit_bias={3: 50, 4: 1})
    model = ServedModel("Toy", vocab_size=100, max_model_len=64, kv_cache_tokens=64)
    sampling = read_options(request, load_defaults(tmp_path, source), frozenset(), model).sampling
    assert dict(zip(sampling.bias_token_ids, sampling.bias_values, strict=True)) == {3: -100, 4: 1, 7: -100}


@pytest.mark.parametrize("listed", [5, [-1], ["5"], [True], list(range(2000))])
def test_suppressed_tokens_that_are_not_a_list_of_ids_stop_the_start(tmp_path, listed):
    (tmp_path / "generation_config.json").write_text(json.dumps({"suppress_tokens": listed}))
    with pytest.raises(StartupError, match="suppress_tokens must be a list of up to 1024 token ids"):
        load_defaults(tmp_path, "auto")


def test_the_cells_seed_decides_those_of_unseeded_requests_and_no_other():
    def seeds(cell_seed, *asked):
        with fake_cell(seed=cell_seed) as cell, httpx.Client(trust_env=False, verify=False) as http:
            bodies = ({"prompt": "a", "max_tokens": 1, "seed": seed} for seed in asked)
            return [http.post(f"{cell.http_url}/v1/completions", json=body).json()["seed"] for body in bodies]

    first, second = seeds(0, None, None)
    assert first != second
    assert seeds(0, None, 5, -1) == [first, 5, second]
    assert seeds(1, None) != [first]
