"""The pooling routes and calls, over fake workers."""

import asyncio
import base64
import dataclasses

import grpc
import httpx
import numpy as np
import openai
import pytest
import schemathesis

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_common.pooling.config import TextInputs
from tercet_common.pooling.params import PoolingParams
from tercet_scheduler import limits
from tests.frontend.test_http_fuzz import CHECKS, fuzz
from tests.pooling.conftest import CLASSIFIER, MAX_TOKENS, pooling_cell, sent
from tests.support.fake_cell import fake_cell
from tests.support.fake_pooling import EMBEDDER, RERANKER

TEXTS = ["A prism refracts light.", "", "Bread rises in a warm oven.", "naïve café"]
LONG = "one two three four " * 20
CLS, SEP = 101, 102
PAIR = {"query": "light", "documents": ["a", "b c d", "e f", "g h"]}


def vectors_of(cell, texts, size=16):
    ids = [np.array(cell.tokenizer.encode(text).ids) for text in texts]
    counts = np.array([np.bincount(each % 16, minlength=16)[:size] for each in ids], float)
    return (counts / np.linalg.norm(counts, axis=1, keepdims=True)).astype(np.float32)


def by_length(sequence):
    return [len(sequence.token_ids) / 4]


def refusal(cell, path, **body):
    response = cell.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_every_encoding_has_the_same_bits(embedder):
    expected = vectors_of(embedder, TEXTS)
    with openai.OpenAI(base_url=f"{embedder.http_url}/v1", api_key="unused", max_retries=0) as client:
        reply = client.embeddings.create(model="fake", input=TEXTS)
    floats = embedder.http.post("/v1/embeddings", json={"input": TEXTS}, headers={"x-request-id": "mine"})
    packed = embedder.http.post("/v1/embeddings", json={"input": TEXTS, "encoding_format": "base64"}).json()
    over_grpc = embedder.client.embed(TEXTS)
    for vectors in (
        [each.embedding for each in reply.data],
        [each["embedding"] for each in floats.json()["data"]],
        [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in packed["data"]],
        [list(each.values) for each in over_grpc.embeddings],
    ):
        np.testing.assert_array_equal(np.array(vectors, np.float32), expected)
    num_tokens = sum(len(embedder.tokenizer.encode(text)) for text in TEXTS)
    assert reply.usage.total_tokens == over_grpc.summary.usage.prompt_tokens == num_tokens
    assert (floats.json()["id"], floats.headers["x-request-id"], reply.model) == ("embd-mine", "mine", "fake")


def test_dimensions_and_the_activation(embedder):
    (cut,) = embedder.http.post("/v1/embeddings", json={"input": TEXTS[0], "dimensions": 8}).json()["data"]
    np.testing.assert_array_equal(np.float32(cut["embedding"]), vectors_of(embedder, TEXTS[:1], 8)[0])
    (raw,) = embedder.client.embed("a b c", use_activation=False).embeddings
    assert sum(raw.values) == 5


@pytest.mark.parametrize(
    ("body", "token_ids"),
    [
        ({"input": [CLS, 7, SEP]}, [CLS, 7, SEP]),
        ({"input": [[CLS, 7, SEP]], "add_special_tokens": True}, [CLS, 7, SEP]),
        ({"input": [7, 8], "add_special_tokens": True}, [CLS, 7, 8, SEP]),
        ({"input": [7, 8], "add_special_tokens": False}, [7, 8]),
        ({"input": [CLS, 7, 8, 9, SEP], "truncate_prompt_tokens": 4}, [CLS, 7, 8, SEP]),
        ({"input": "a b c", "truncate_prompt_tokens": 4, "truncation_side": "left"}, [CLS, 1038, 1039, SEP]),
        ({"input": "a", "add_special_tokens": False}, [1037]),
        ({"input": "b", "instruction": "a "}, [CLS, 1037, 1038, SEP]),
        ({"input": "a" + " " * 9000, "user": "me", "other": 1, "task": None}, [CLS, 1037, SEP]),
    ],
)
def test_what_an_input_runs_as(embedder, body, token_ids):
    assert embedder.http.post("/v1/embeddings", json=body).status_code == 200
    assert sent(embedder) == [token_ids]


def test_a_long_input_is_refused_unless_it_may_be_cut(embedder):
    error = refusal(embedder, "/v1/embeddings", input=["a", LONG])
    assert (error["param"], error["code"]) == ("input[1]", "context_length_exceeded")
    assert "input[1] has 82 tokens. This model's maximum context length is 32 tokens" in error["message"]
    assert not sent(embedder)
    reply = embedder.client.embed(["a", LONG, LONG * 1000], truncate_prompt_tokens=-1)
    assert (reply.summary.truncated_inputs, reply.summary.usage.prompt_tokens) == (2, 3 + 2 * MAX_TOKENS)
    assert all(each[-1] == SEP for each in sent(embedder))


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"input": None}, "input", "exactly one of input and messages"),
        ({"input": []}, "input", "is empty"),
        ({"input": [[CLS, SEP], []]}, "input[1]", "is empty"),
        ({"input": "", "add_special_tokens": False}, "input", "leaves no token to pool"),
        ({"input": ["a", 1]}, "input", "must be a string"),
        (
            {"input": [[9906, 1917]]},
            "input[0]",
            "check_embedding_ctx_length=False",
        ),  # tiktoken's "Hello world"
        ({"input": [[32, 94710]]}, "input[0]", "to 30521. If they are another tokenizer's"),
        ({"input": [CLS]}, "input", "lack this model's special tokens, [101, ..., 102]"),
        ({"input": LONG * 1000}, "input", f"has {len(LONG) * 1000} characters"),
        ({"input": [""] * (limits.MAX_POOLED_INPUTS + 1)}, "input", "the limit is 16384"),
        ({"input": [""] * 2000, "instruction": " " * 60000}, "input", "characters in all"),
        ({"instruction": " " * (limits.MAX_INSTRUCTION_CHARS + 1)}, "instruction", "the limit is 65536"),
        ({"input": [CLS, SEP], "instruction": "a"}, "instruction", "is only for text"),
        ({"input": None, "messages": [{"role": "user", "content": "a"}]}, "messages", "no chat template"),
        ({"dimensions": 0}, "dimensions", "must be from 1 to 16"),
        ({"truncate_prompt_tokens": 33}, "truncate_prompt_tokens", "must be -1 or from 1 to 32"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "leaves no room for text"),
        ({"prompt_name": "query"}, "prompt_name", "has no named prompts"),
        ({"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs", "go through no template"),
        ({"encoding_format": "bytes"}, "encoding_format", "'float' or 'base64'"),
        ({"embed_dtype": "float16"}, "embed_dtype", "not supported"),
        ({"dimension": 8}, "dimension", "did you mean dimensions?"),
        ({"normalize": False}, "normalize", "did you mean use_activation?"),
        ({"input_type": "query"}, "input_type", "did you mean prompt_name?"),
    ],
)
def test_a_bad_field_is_named_and_nothing_runs(embedder, body, param, cause):
    error = refusal(embedder, "/v1/embeddings", **{"input": "a"} | body)
    assert error["param"] == param and cause in error["message"], error
    assert not sent(embedder)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(reranker, path):
    reranker.worker.script = by_length
    documents = [*PAIR["documents"][:3], {"text": "g h"}]
    results = reranker.http.post(path, json=PAIR | {"documents": documents, "top_n": 3}).json()["results"]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (1, "b c d"),
        (2, "e f"),
        (3, "g h"),
    ]
    assert results[0]["relevance_score"] == pytest.approx(1 / (1 + np.exp(-7 / 4)))
    bare = reranker.http.post(path, json=PAIR | {"return_documents": False}).json()["results"]
    over_grpc = reranker.client.rerank(**PAIR).results
    assert bare == [{"index": each.index, "relevance_score": each.relevance_score} for each in over_grpc]


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")])
def test_scores_of_one_query_or_of_one_for_each_document(reranker, names):
    reranker.worker.script = by_length
    for queries, expected in [("a", [5 / 4, 6 / 4]), (["a b c", "a"], [7 / 4, 6 / 4])]:
        body = dict(zip(names, (queries, ["b", "c d"]), strict=True)) | {"use_activation": False}
        assert [each["score"] for each in reranker.http.post("/score", json=body).json()["data"]] == expected
        assert reranker.client.score(queries, ["b", "c d"], use_activation=False).scores == expected
    for texts, param in [((["a", "b"], ["c"]), names[0]), (("a", ["b", LONG]), f"{names[1]}[1]")]:
        assert refusal(reranker, "/v1/score", **dict(zip(names, texts, strict=True)))["param"] == param


def test_a_pair_has_token_types_and_limits_of_its_own(reranker):
    reply = reranker.client.rerank("a b c", ["d e f", "g"], max_tokens_per_query=2, max_tokens_per_doc=1)
    assert sent(reranker) == [[CLS, 1037, 1038, SEP, 1040, SEP], [CLS, 1037, 1038, SEP, 1043, SEP]]
    params = {new.head_params for plan in reranker.worker.plans for new in plan.added}
    assert params == {PoolingParams(second_segment_start=4).encode()}
    assert reply.summary.truncated_inputs == 2
    # LangChain's CohereRerank always sends this limit, and Cohere's service cuts a document to fit.
    assert reranker.client.rerank("a", ["b", LONG], max_tokens_per_doc=4000).summary.truncated_inputs == 1


def test_an_embedding_model_scores_by_the_cosine(embedder):
    query, *documents = vectors_of(embedder, ["light", *TEXTS])
    scores = embedder.client.score("light", TEXTS, use_activation=False).scores
    np.testing.assert_allclose(scores, documents @ query, atol=1e-6)
    assert [embedder.client.score("light", text, use_activation=False).scores[0] for text in TEXTS] == scores
    assert refusal(embedder, "/v1/rerank", query=LONG, documents="a")["param"] == "query"


def test_named_prompts_messages_and_another_similarity():
    text = TextInputs(prompts={"query": "a ", "passage": "b "}, default_prompt_name="passage")
    config = dataclasses.replace(EMBEDDER, text=text, similarity="manhattan", uses_activation=False)
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}{{ ' e' * add_generation_prompt }}{{ more }}"
    )
    with pooling_cell(config, chat_template=template) as cell:
        messages = [{"role": "user", "content": "d"}]
        cell.client.embed("c")
        cell.client.embed("c", prompt_name="query")
        cell.client.embed("c", instruction="")
        assert cell.client.score("c", "c").scores == [-2]
        cell.client.embed({"messages": messages, "add_generation_prompt": True})
        cell.http.post("/v1/embeddings", json={"messages": messages, "chat_template_kwargs": {"more": " f"}})
        texts = [cell.tokenizer.decode(each) for each in sent(cell)]
        assert texts == ["b c", "a c", "c", "a c", "b c", "d e", "d f"]
        assert cell.http.post("/tokenize", json={"prompt": "c"}).json()["tokens"] == sent(cell)[0]
        assert list(cell.client.model_info().pooling.prompt_names) == ["passage", "query"]


def test_classification():
    with pooling_cell(CLASSIFIER) as cell:
        cell.worker.script = lambda sequence: np.eye(3)[len(sequence.token_ids) % 3]
        data = cell.http.post("/classify", json={"input": ["a", "a b c"]}).json()["data"]
        assert [(each["label"], each["num_classes"]) for each in data] == [("no", 3), ("yes", 3)]
        assert data[0]["probs"] == pytest.approx(np.array([np.e, 1, 1]) / (np.e + 2))
        over_grpc = cell.client.classify(["a", "a b c"]).classifications
        assert [(each.label, each.probs) for each in over_grpc] == [(e["label"], e["probs"]) for e in data]
        assert "each of 3 labels. Use /classify" in refusal(cell, "/v1/rerank", **PAIR)["message"]


def test_a_call_that_the_model_cannot_answer_names_those_that_it_can(embedder, reranker):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for path, body in [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", chat),
        ("/v1/messages", chat),
    ]:
        assert "cannot generate text, since it gives embeddings" in refusal(embedder, path, **body)["message"]
    assert "Use /v1/embeddings" in refusal(embedder, "/classify", input="a")["message"]
    assert "Use /classify, /v1/rerank" in refusal(reranker, "/v1/embeddings", input="a")["message"]
    assert embedder.http.post("/v1/embeddings", json={"input": "a", "model": "other"}).status_code == 404
    with fake_cell() as cell, tercet.Client(cell.grpc_address) as client:
        with pytest.raises(tercet.TercetError, match="cannot embed, since it generates text"):
            client.embed("a")
        assert not client.model_info().HasField("pooling")
        assert (
            httpx.get(f"{cell.http_url}/v1/models", trust_env=False).json()["data"][0]["task"] == "generate"
        )
    assert embedder.http.get("/v1/models/fake").json()["task"] == "embed"
    assert reranker.client.model_info().pooling == pb.PoolingInfo(
        task="classify", size=1, labels=RERANKER.labels
    )


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (pb.EmbedRequest(), "prompts is empty"),
        (pb.EmbedRequest(prompts=[{}]), r"prompts\[0\] must have text"),
        (pb.EmbedRequest(prompts=[{"prompt_embeds": {}}]), "all that a pooling model takes"),
        (pb.EmbedRequest(prompts=[{"chat": {"messages": [{"parts": [{"image": {}}]}]}}]), "takes only text"),
        (pb.EmbedRequest(prompts=[{"text": "a"}], options={"truncation_side": 7}), "not a TruncationSide"),
        (pb.ScoreRequest(documents=["a"]), "queries has 0 entries"),
        (pb.RerankRequest(documents=["a"], top_n=-1), "top_n is -1"),
    ],
)
def test_what_only_grpc_can_get_wrong(embedder, request_, cause):
    with pytest.raises(grpc.RpcError, match=cause) as raised:
        getattr(embedder.stub, type(request_).__name__.removesuffix("Request"))(request_)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda client: client.embed(["a", 1.5]), "inputs[1]"),
        (lambda client: client.embed("a", top_n=1), "top_n"),
        (lambda client: client.classify("a", truncation_side=[]), "truncation_side"),
        (lambda client: client.score("a", [1]), "documents"),
        (lambda client: client.rerank(None, "a"), "query"),
    ],
)
def test_the_client_names_a_value_of_the_wrong_type(embedder, call, field):
    with pytest.raises(tercet.TercetError) as raised:
        call(embedder.client)
    assert raised.value.field == field


def test_the_asyncio_client(reranker):
    async def main():
        async with tercet.AsyncClient(reranker.grpc_address) as client:
            with pytest.raises(tercet.TercetError, match="cannot embed"):
                await client.embed("a")
            return await client.classify("a"), await client.score("a", "b"), await client.rerank("a", "b")

    reranker.worker.script = lambda sequence: [0]
    classes, scores, ranking = asyncio.run(main())
    assert classes.classifications[0].probs == scores.scores == [ranking.results[0].relevance_score] == [0.5]


@pytest.mark.parametrize(
    ("path", "valid"),
    [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", PAIR),
        ("/score", {"queries": "a", "documents": ["b"]}),
        ("/classify", {"input": "a"}),
    ],
)
@pytest.mark.slow
def test_any_body_is_served_or_refused_as_the_schema_says(embedder, reranker, path, valid):
    cell = embedder if path == "/v1/embeddings" else reranker
    operation = schemathesis.openapi.from_url(f"{cell.http_url}/openapi.json")[path]["POST"]
    case = operation.Case(body=valid, media_type="application/json")
    assert case.call_and_validate(checks=CHECKS).status_code == 200
    fuzz(operation, valid)
