"""A pooling model gets the token ids, types and prompt lengths that sentence-transformers does."""

import json

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import ModelSource, PoolingSettings, SchedulerSettings
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import RequestError
from tercet_scheduler.input_processing.pooling.model_text import ModelText
from tercet_scheduler.input_processing.pooling.reader import InputReader
from tercet_scheduler.input_processing.pooling.requests import read_task
from tercet_scheduler.input_processing.text_config import TextConfig
from tests.support import pooling_models as models
from tests.support.pooling_models import MAX_TOKENS, PAIRS, TEXTS, save_embedder, save_model

pytestmark = pytest.mark.slow

LONG = TEXTS[4]
ALL_PAIRS = [*PAIRS, (LONG, LONG), (LONG + "a", LONG), (LONG[:110], LONG), ("query", "")]
ASKING = (
    "{% for m in messages %}{{ m.role }}: {{ CONTENT }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>answer:{% endif %}"
)
FLAT, PARTS = (ASKING.replace("CONTENT", each) for each in ("m.content", "m.content[0].text"))


def read(folder, request, convert="auto", **settings):
    request.options.truncate_prompt_tokens = -1
    config = read_pooling(folder, PoolingSettings(convert=convert))
    model = ServedModel("any", 10**6, MAX_TOKENS, MAX_TOKENS, head_kind="pool", pooling=config)
    source = ModelSource(model=str(folder))
    text = TextConfig(folder, SchedulerSettings(source=source, worker_addresses=(), **settings))
    reader = InputReader(request, read_task(request, model), ModelText(text, config), model)
    return [each for batch in reader.batches() for each in batch.read()]


def assert_same(inputs, reference):
    assert [list(each.token_ids) for each in inputs] == reference.prompts
    assert [each.head_params for each in inputs] == [each.encode() for each in reference.params]
    assert any(each.is_truncated for each in inputs)


def embedding(**options):
    return pb.EmbedRequest(prompts=[{"text": text} for text in TEXTS], options=options)


def scoring(pairs=ALL_PAIRS, **options):
    queries, documents = zip(*pairs, strict=True)
    return pb.ScoreRequest(queries=queries, documents=documents, options=options)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_lower_case_and_a_default_prompt_that_is_not_pooled(tmp_path):
    prompts = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
    save_embedder(tmp_path, "bert", "mean", include_prompt=False, **prompts)
    edit(tmp_path / "sentence_bert_config.json", do_lower_case=True)
    assert_same(read(tmp_path, embedding()), models.embeddings(tmp_path))


@pytest.mark.parametrize(("model_type", "side"), [("bert", "right"), ("bert", "left"), ("roberta", "right")])
def test_pairs(tmp_path, model_type, side):
    save_model(tmp_path, "AutoModelForSequenceClassification", model_type, num_labels=1)
    edit(tmp_path / "tokenizer_config.json", truncation_side=side)
    request = scoring(truncation_side=f"TRUNCATION_SIDE_{side.upper()}")
    assert_same(read(tmp_path, request), models.scores(tmp_path, ALL_PAIRS))


@pytest.mark.parametrize("template", [FLAT, PARTS], ids=["flat", "parts"])
def test_a_decoder_reranker_keeps_the_end_of_its_template(tmp_path, template):
    from sentence_transformers import CrossEncoder

    base = save_model(tmp_path / "base", "AutoModelForCausalLM", "qwen3")
    (base / "chat_template.jinja").write_text(template)
    CrossEncoder(str(base), device="cpu").save(str(tmp_path), create_model_card=False)
    keywords = {"chat_template": {"add_generation_prompt": True}}
    edit(tmp_path / "sentence_bert_config.json", processing_kwargs=keywords)
    assert_same(read(tmp_path, scoring()), models.scores(tmp_path, ALL_PAIRS))
    (instructed,) = read(tmp_path, scoring([("a", "b")], instruction="one"))
    expected = CrossEncoder(str(tmp_path), device="cpu").preprocess([("a", "b")], prompt="one")["input_ids"]
    assert list(instructed.token_ids) == expected[0].tolist()


def test_a_template_that_would_drop_a_text_is_refused_and_the_flag_replaces_it(tmp_path):
    save_model(tmp_path, "AutoModelForCausalLM", "qwen3")
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(only_users)
    with pytest.raises(RequestError, match="--chat-template that takes the roles query and document"):
        read(tmp_path, scoring(), "classify")
    pair = "{{ messages[-2].content }}{{ messages[-1].content }}"
    (plain,) = read(tmp_path, scoring([("yes", "no")]), "classify", chat_template=pair)
    assert len(plain.token_ids) == 2
    with pytest.raises(RequestError, match="no place for an instruction"):
        read(tmp_path, scoring(instruction="Be fair"), "classify", chat_template=pair)
