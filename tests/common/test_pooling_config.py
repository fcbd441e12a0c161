"""Reading a checkpoint's pooling. tests/worker/test_pooling.py checks what is computed from it."""

import json

import pytest

from tercet_common.errors import StartupError
from tercet_common.model_files import fetch
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.reading import read_pooling
from tercet_common.settings import ModelSource, PoolingSettings

BERT = {"architectures": ["BertModel"], "hidden_size": 8, "max_position_embeddings": 514, "vocab_size": 9}
CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "id2label": {"1": "good", "0": "bad"}}
DECODER = {"architectures": ["Qwen3ForCausalLM"]}
VOCABULARY = {"tokenizer.json": {"model": {"vocab": {"no": 3, "yes": 5, "Yes": 6}}}}
DENSE = {"in_features": 8, "out_features": 4}


def modules(*kinds, pooling=None):
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": kind} for kind in kinds]
    first = {"type": "sentence_transformers.models.Transformer", "path": ""}
    return {"modules.json": [first, *listed], "Pooling/config.json": pooling or {"pooling_mode": "mean"}}


@pytest.fixture
def read(tmp_path):
    def read(config, files, **flags):
        for name, content in {"config.json": BERT | config, **files}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(content))
        flags = {
            name: json.dumps(value) if isinstance(value, dict) else value for name, value in flags.items()
        }
        source = ModelSource(model=str(tmp_path), hf_overrides=flags.pop("hf_overrides", None))
        return read_pooling(fetch(source, weights=False), PoolingSettings(**flags))

    return read


@pytest.mark.parametrize(
    ("config", "files", "flags", "expected"),
    [
        (
            {},
            {},
            {},
            {"modes": ("mean",), "uses_activation": False, "max_positions": 514, "has_token_types": True},
        ),
        (
            {"architectures": ["XLMRobertaForMaskedLM"]},
            {},
            {},
            {"architecture": "XLMRobertaModel", "max_positions": 512},
        ),
        (
            DECODER,
            {},
            {"convert": "embed"},
            {"modes": ("lasttoken",), "can_split": True, "has_token_types": False},
        ),
        (DECODER | {"is_causal": False}, {}, {"runner": "pooling"}, {"modes": ("mean",), "is_encoder": True}),
        (
            {},
            modules(
                "Pooling",
                "Normalize",
                pooling={"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True},
            )
            | {
                "sentence_bert_config.json": {"max_seq_length": 77},
                "tokenizer_config.json": {"model_max_length": 9},
            },
            {},
            {"modes": ("cls", "max"), "size": 16, "uses_activation": True, "max_input_tokens": 77},
        ),
        ({}, {"tokenizer_config.json": {"model_max_length": 1e30}}, {}, {"max_input_tokens": None}),
        (
            {},
            modules("Pooling", "Dropout", "Dense", "Normalize") | {"Dense/config.json": DENSE},
            {"pooler_config": {"pooling_type": "CLS", "use_activation": False, "dimensions": 3}},
            {"modes": ("cls",), "size": 4, "uses_activation": False, "dimensions": 3},
        ),
        (CLASSIFIER, {}, {}, {"activation": "softmax", "labels": ("bad", "good"), "modes": ("cls",)}),
        (CLASSIFIER, {}, {"convert": "embed"}, {"architecture": "BertModel", "size": 8}),
        (CLASSIFIER | {"problem_type": "multi_label_classification"}, {}, {}, {"activation": "sigmoid"}),
        (
            CLASSIFIER | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}},
            {},
            {},
            {"activation": "tanh"},
        ),
        (DECODER, VOCABULARY, {"convert": "classify"}, {"score_token_ids": (5,), "baseline_token_id": 3}),
        (
            DECODER,
            VOCABULARY,
            {
                "convert": "classify",
                "hf_overrides": {"classifier_from_token": ["Yes"], "method": "no_post_processing"},
            },
            {"score_token_ids": (6,), "baseline_token_id": None, "activation": "sigmoid"},
        ),
        (
            DECODER,
            modules("LogitScore")
            | {"LogitScore/config.json": {"true_token_id": 7, "false_token_id": 2}}
            | {"sentence_bert_config.json": {"transformer_task": "text-generation"}}
            | {
                "config_sentence_transformers.json": {
                    "model_type": "CrossEncoder",
                    "activation_fn": "torch.nn.Identity",
                }
            },
            {},
            {"task": "classify", "score_token_ids": (7,), "baseline_token_id": 2, "activation": "identity"},
        ),
    ],
)
def test_what_is_read(config, files, flags, expected, read):
    pooling = read(config, files, **flags)
    assert {name: getattr(pooling, name) for name in expected} == expected
    assert PoolingConfig.decode(pooling.encode()) == pooling


def test_how_text_is_prepared(read):
    files = modules("Pooling", pooling={"pooling_mode": "cls", "include_prompt": False})
    files["config_sentence_transformers.json"] = {
        "prompts": {"q": "Q: ", "d": None},
        "default_prompt_name": "q",
    }
    files["sentence_bert_config.json"] = {
        "do_lower_case": True,
        "modality_config": {"message": {"method": "forward"}},
    }
    text = read({}, files).text
    assert (text.prompts, text.default_prompt_name) == ({"q": "Q: ", "d": ""}, "q")
    assert (text.pools_prompt, text.lowers_case, text.chat_template_kwargs) == (False, True, {})


def test_a_model_that_generates_has_no_pooling(read):
    assert read(DECODER, {}) is None
    assert read(DECODER, modules("Pooling"), runner="generate") is None


@pytest.mark.parametrize(
    ("config", "files", "flags", "cause"),
    [
        ({}, modules("Pooling", "Router"), {}, "the module Router after Pooling"),
        ({}, modules("Pooling", "Normalize", "Dense"), {}, "the module Dense after Normalize"),
        ({}, modules(), {}, "no Pooling module"),
        ({}, modules("Pooling", pooling={"pooling_mode": "median"}), {}, "the pooling mode 'median'"),
        ({}, {"modules.json": [{"type": "x", "path": "../other"}]}, {}, "each with a type and a subfolder"),
        ({}, {"modules.json": [{"type": "custom_st.Transformer", "path": ""}]}, {}, "custom_st.Transformer"),
        (
            {},
            modules("Pooling", "Dense") | {"Dense/config.json": {"in_features": "8"}},
            {},
            "must be a whole number",
        ),
        (
            {},
            modules("Pooling", "Dense") | {"Dense/config.json": DENSE | {"activation_function": "os.system"}},
            {},
            "the activation os.system",
        ),
        (
            {},
            modules("Pooling", "Dense") | {"Dense/config.json": DENSE, "Dense/pytorch_model.bin": ""},
            {},
            "has no model.safetensors",
        ),
        ({}, modules("Pooling") | {"sentence_bert_config.json": {"query_length": 32}}, {}, "`query_length`"),
        (
            {},
            modules("Pooling") | {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}},
            {},
            "Sparse",
        ),
        ({"position_embedding_type": "relative_key"}, {}, {}, "`position_embedding_type` 'relative_key'"),
        (
            {"architectures": ["BertForTokenClassification"]},
            {},
            {},
            "has a head that Tercet does not support",
        ),
        ({"architectures": ["ColQwen3"]}, {}, {"runner": "pooling"}, "cannot pool ColQwen3"),
        ({}, {}, {"convert": "classify"}, "BertModel has no weights that give scores"),
        ({}, {}, {"convert": "embed", "runner": "generate"}, "but --runner is generate"),
        ({}, {}, {"pooler_config": {"pooling_type": "ALL"}}, "--pooler-config has `pooling_type` 'ALL'"),
        ({}, {}, {"pooler_config": {"dimensions": 9}}, "dimensions must be from 1 to 8"),
        (DECODER, {}, {"pooler_config": {}}, "only for a pooling model"),
        (DECODER, {}, {"convert": "classify"}, "the token 'no', which the tokenizer lacks"),
        (CLASSIFIER | {"sbert_ce_default_activation_function": "my.Scale"}, {}, {}, "go through my.Scale"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, files, flags, cause, read):
    with pytest.raises(StartupError, match=cause):
        read(config, files, **flags)
