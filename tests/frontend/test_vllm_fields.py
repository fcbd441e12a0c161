"""vLLM's own request fields and routes, over HTTP and in the Python client."""

import json

import pytest

import tercet
from tercet.v1 import worker_pb2
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tests.support.fake_cell import fake_cell
from tests.support.tiny_tokenizers import BOS, write_folder

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
LISTED = {"logprob_token_ids": [5000, 42, 7, 7], "allowed_token_ids": [42], "max_tokens": 1}
AS_IDS = {"return_tokens_as_token_ids": True}
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "const_string", "value": "b"}, "end": "</a>"}


def test_listed_tokens_take_the_place_of_the_likeliest(fake, http):
    names = ["token_id:42", "token_id:5000", "token_id:7"]
    (choice,) = http.post(TEXT, json={"prompt": "Hi", "logprobs": 0} | LISTED | AS_IDS).json()["choices"]
    assert sorted(choice["logprobs"]["top_logprobs"][0]) == names
    (choice,) = http.post(CHAT, json={"messages": HI, "logprobs": True} | LISTED | AS_IDS).json()["choices"]
    assert [each["token"] for each in choice["logprobs"]["content"][0]["top_logprobs"]] == names
    assert http.post(TEXT, json={"prompt": "Hi"} | LISTED).json()["error"]["param"] == "logprob_token_ids"


def test_the_python_client_sends_them_all(fake):
    with tercet.Client(fake.grpc_address) as client:
        reply = client.generate([5, 6, 7], truncate_prompt_tokens=2, truncation_side="right", **LISTED)
        (choice,) = reply.choices
        assert (choice.prompt_token_ids, choice.token_ids) == ([5, 6], [42])
        assert [(each.token_id, each.rank) for each in choice.logprobs[0].top] == [(5000, 0), (42, 0), (7, 0)]
        banned = [fake.tokenizer.decode([1001])]
        assert client.generate([1000], bad_words=banned, max_tokens=1).choices[0].token_ids == [1002]
        outputs = {"structural_tag": {"format": TAG}}
        assert client.generate("Hi", structured_outputs=outputs).choices[0].text == "<a>b</a>"
        for field, value in {
            "thinking_token_budget": 5,
            "allowed_token_ids": [],
            "truncation_side": "up",
        }.items():
            with pytest.raises(tercet.TercetError, match=field):
                client.generate("Hi", **{field: value})


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "structural_tag", "format": TAG}},
        {"structured_outputs": {"structural_tag": {"type": "structural_tag", "format": TAG}}},
    ],
)
def test_a_structural_tag_in_either_place(http, fields):
    reply = http.post(CHAT, json={"messages": HI} | fields).json()
    assert reply["choices"][0]["message"]["content"] == "<a>b</a>"


def test_a_message_may_have_a_role_of_the_templates_own(fake, http):
    reply = http.post("/tokenize", json={"messages": [{"role": "ipython", "content": "4"}]}).json()
    assert "ipython\n4" in fake.tokenizer.decode(reply["tokens"])


@pytest.mark.parametrize(("route", "body"), [(TEXT, {"prompt": "Hi"}), (CHAT, {"messages": HI})])
def test_invocations_takes_either_body(http, route, body):
    direct, invoked = (
        http.post(each, json=body | {"max_tokens": 3}).json() for each in (route, "/invocations")
    )
    assert (invoked["object"], invoked["choices"]) == (direct["object"], direct["choices"])
    assert http.post("/invocations", json=body | {"top_p": "a"}).json()["error"]["param"] == "top_p"


def test_the_tokenizers_settings_and_more_alternatives_each_need_a_flag(http):
    assert "--enable-tokenizer-info-endpoint" in http.get("/tokenizer_info").json()["error"]["message"]
    every = {"prompt": "Hi", "max_tokens": 1, "logprobs": -1} | AS_IDS
    assert "--max-logprobs" in http.post(TEXT, json=every).json()["error"]["message"]
    with fake_cell(enable_tokenizer_info_endpoint=True, workers=[{"max_logprobs": 49152}]) as cell:
        info = http.get(f"{cell.http_url}/tokenizer_info")
        (choice,) = http.post(cell.http_url + TEXT, json=every).json()["choices"]
    assert (info.json()["eos_token"], "im_start" in info.json()["chat_template"]) == ("<|im_end|>", True)
    assert "snapshots" not in info.text
    assert len(choice["logprobs"]["top_logprobs"][0]) == 49152


@pytest.mark.parametrize(("field", "value"), [("logprobs_mode", "raw_logits"), ("max_logprobs", 0)])
def test_a_cells_workers_agree_on_logprobs(field, value):
    workers, info = WorkerRegistry([], ""), {"protocol_version": PROTOCOL_VERSION, "cache_groups": [{}]}
    for address in "ab":
        workers.expect(address)
    workers.join("a", worker_pb2.WorkerInfo(**info), 16)
    with pytest.raises(ProtocolError, match=f"its --{field.replace('_', '-')} is {value} and the cell's"):
        workers.join("b", worker_pb2.WorkerInfo(**info, **{field: value}), 16)


@pytest.mark.parametrize(("seed", "name"), [(-(2**63) - 1, "greater_than_equal"), (2**63, "less_than_equal")])
def test_a_seed_out_of_range_is_refused_in_vllms_words(http, seed, name):
    error = http.post(CHAT, json={"messages": HI, "seed": seed}).json()["error"]
    assert (error["param"], name in error["message"]) == ("seed", True)


def test_echoed_logprobs_spell_the_text_without_an_added_bos(http, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tokenizer = write_folder(tmp_path)
    (word, *_) = tokenizer.encode("a", add_special_tokens=False).ids
    body = {
        "prompt": "a b",
        "echo": True,
        "logprobs": 0,
        "max_tokens": 3,
        "seed": 1,
        "return_token_ids": True,
    }
    with fake_cell(model=str(tmp_path), workers=[{"vocab_size": tokenizer.get_vocab_size()}]) as cell:
        cell.worker.script = lambda _: word
        whole, resumed, as_ids, given = (
            http.post(cell.http_url + TEXT, json=body | fields).json()["choices"][0]
            for fields in ({}, {"resume_token_ids": [word]}, AS_IDS, {"prompt": [BOS, word]})
        )
    tokens, offsets = whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"]
    assert ("".join(tokens), len(tokens)) == (whole["text"], len(whole["prompt_token_ids"]) + 3)
    assert (offsets[:2], resumed["logprobs"]["text_offset"]) == ([0, 0], offsets[-2:])
    assert (as_ids["logprobs"]["tokens"][0], given["logprobs"]["tokens"][0]) == (f"token_id:{BOS}", "<s>")


def test_a_reply_with_one_choice_has_vllms_metrics_if_the_cell_asks(http):
    body = {"messages": HI, "max_tokens": 4}
    assert "metrics" not in http.post(CHAT, json=body).json()
    with fake_cell(enable_per_request_metrics=True) as cell:
        whole, several, stream = (
            http.post(cell.http_url + CHAT, json=body | fields)
            for fields in ({}, {"n": 2}, {"stream": True, "max_tokens": 1})
        )
    metrics = whole.json()["metrics"]
    first, rest = metrics["time_to_first_token_ms"], metrics["generation_time_ms"]
    assert first > 0 and metrics["mean_itl_ms"] == pytest.approx(rest / 3)
    assert metrics["tokens_per_second"] == pytest.approx(4000 / (first + rest))
    assert metrics["time_to_first_content_token_ms"] is None and "metrics" not in several.json()
    streamed = json.loads(stream.text.split("data: ")[-2])["metrics"]
    assert streamed["time_to_first_content_token_ms"] == streamed["time_to_first_token_ms"]
    assert "mean_itl_ms" not in streamed


def test_a_chat_gives_its_prompts_text_and_runs_ids_in_place_of_its_messages(fake, http):
    def chat(**fields):
        asks = {"max_tokens": 1, "return_prompt_text": True, "return_token_ids": True}
        return http.post(CHAT, json={"messages": HI} | asks | fields).json()

    assert chat()["prompt_text"].endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    given = chat(kv_transfer_params={"prompt_token_ids": [1000, 2000]})
    assert (given["prompt_text"], given["choices"][0]["token_ids"]) == (
        fake.tokenizer.decode([1000, 2000]),
        [2001],
    )
    for params, cause in [
        ({"do_remote_decode": True}, "kv_transfer_params"),
        ({"prompt_token_ids": [1 << 30]}, "kv_transfer_params.prompt_token_ids"),
        ({"prompt_token_ids": []}, "is empty"),
    ]:
        assert cause in chat(kv_transfer_params=params)["error"]["message"]
