"""Published models behind `tercet serve` at its default flags, and applications that use them."""

import json
import re
import shlex
import subprocess

import httpx
import numpy as np
import pytest

import tercet
from tests.agents.conftest import python_clients  # noqa: F401
from tests.agents.sandbox import Sandbox, require_namespaces
from tests.pooling.conftest import MINI_LM
from tests.support.endpoints import MODEL
from tests.support.examples import aimed_at, examples
from tests.support.pooling_models import TEXTS
from tests.support.processes import served

pytestmark = pytest.mark.slow

E5, RERANKER = "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
LONG = "Light is refracted when it passes from one medium into another. " * 50  # Past every model's longest.
INPUTS = [*TEXTS, LONG, "  MIXED Case,\ttabs\nand [SEP] 光 🙂 "]
*SHORT_EXAMPLES, LANGCHAIN_EXAMPLE = (
    each.text for each in examples() if (each.page, each.language) == ("embeddings.md", "python")
)


@pytest.fixture(scope="module")
def mini_lm():
    with served(model=MINI_LM) as cell:
        yield cell


@pytest.fixture(scope="module")
def cross_encoder():
    with served(model=RERANKER) as cell:
        yield cell


def post(cell, path, **body):
    body["truncate_prompt_tokens"] = -1
    reply = httpx.post(cell.http_url + path, json=body, timeout=120, trust_env=False)
    return reply.raise_for_status().json()


def assert_matches(cell, expected, together, alone):
    print(f"within {np.abs(together - expected).max():.1e}")
    np.testing.assert_allclose(together, expected, atol=1e-4, rtol=0)
    np.testing.assert_array_equal(alone, together)
    assert cell.metric("tercet_compilations_total") == cell.compilations_when_ready


def assert_vectors_match(cell, name, prompt=None):
    from sentence_transformers import SentenceTransformer

    reply = post(cell, "/v1/embeddings", input=INPUTS, instruction=prompt)
    assert reply["truncated_inputs"] == 1
    with tercet.Client(cell.grpc_address) as client:
        replies = [client.embed(text, truncate_prompt_tokens=-1, instruction=prompt) for text in INPUTS]
    expected = SentenceTransformer(name, device="cpu").encode(INPUTS, prompt=prompt, batch_size=1)
    together = np.float32([each["embedding"] for each in reply["data"]])
    assert_matches(cell, expected, together, [each.embeddings[0].values for each in replies])


def test_mini_lm(mini_lm):
    assert_vectors_match(mini_lm, MINI_LM)


def test_e5():
    with served(model=E5) as cell:
        assert_vectors_match(cell, E5, "query: ")


def test_the_cross_encoder(cross_encoder):
    from sentence_transformers import CrossEncoder

    pairs = [*(("What bends light?", text) for text in INPUTS), (LONG, LONG[20:])]
    queries, documents = zip(*pairs, strict=True)
    together = [
        each["score"] for each in post(cross_encoder, "/score", queries=queries, documents=documents)["data"]
    ]
    with tercet.Client(cross_encoder.grpc_address) as client:
        alone = [client.rerank(*pair, truncate_prompt_tokens=-1).results[0].relevance_score for pair in pairs]
    expected = CrossEncoder(RERANKER, device="cpu").predict(pairs, batch_size=1)
    assert_matches(cross_encoder, expected, np.float32(together), alone)


def test_the_suggested_commands_and_the_docs(mini_lm, cross_encoder, capsys):
    for cell, field in [(mini_lm, "embedding"), (cross_encoder, "probs")]:
        command = shlex.split(re.search(r"Try: +(curl .*)", cell.command.output)[1])
        assert field in json.loads(subprocess.check_output([*command, "-s", "--noproxy", "*"]))["data"][0]
    for example in SHORT_EXAMPLES:
        exec(aimed_at(mini_lm, example).replace("127.0.0.1:50052", cross_encoder.grpc_address), {})
    size, first, _ = capsys.readouterr().out.splitlines()
    assert size == "384" and first.endswith("A prism refracts light.")


def test_langchain_indexes_retrieves_reranks_and_answers(mini_lm, cross_encoder, python_clients, tmp_path):  # noqa: F811
    require_namespaces()
    with served("--max-num-seqs=1", "--max-num-batched-tokens=16", "--kv-cache-tokens=512") as chat:
        sandbox = Sandbox(
            tmp_path, mini_lm.http_url, [python_clients], [cross_encoder.http_url, chat.http_url]
        )
        (sandbox.workspace / "example.py").write_text(LANGCHAIN_EXAMPLE)
        output = sandbox.run(f"python -m tests.pooling.retrieval_app example.py {MODEL}")
    report = json.loads(output.splitlines()[-1])
    print(report)
    assert report["found"] == ["The lab's laser is green.", "The lab's door is red."]
    assert [report["best"], *report["best_by_client"]] == ["The lab's laser is green."] * 4
    assert "green" in report["answer"].lower()
    assert all("check_embedding_ctx_length=False" in each for each in report["refusals"])
