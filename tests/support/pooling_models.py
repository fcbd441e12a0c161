"""Tiny random pooling models, saved by transformers and by sentence-transformers, and what those compute."""

import contextlib
import json
from typing import NamedTuple

import numpy as np
from tokenizers import processors

from tercet_common.pooling.params import PoolingParams
from tercet_common.settings import ModelSource, WorkerSettings
from tests.support.checkpoints import edit_config
from tests.support.pooling_engine import pooling_engine
from tests.support.tiny_tokenizers import byte_level

MAX_TOKENS = 60
TEXTS = [
    "Hello",
    "the quick brown fox jumps over the lazy dog, and then one two three four five more dogs, all lazy too",
    "",
    "naïve café in Oslo",
    "One two three four five. " * 20,  # It is truncated.
    "weather days",
]
PAIRS = list(zip(TEXTS[::-1], [text or "none" for text in TEXTS], strict=True))

_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_SETTINGS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "max_position_embeddings": 67},
    "xlm-roberta": {"type_vocab_size": 1, "max_position_embeddings": 67},
    "modernbert": {
        "local_attention": 8,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 0,
        "sep_token_id": 1,
    },
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
}


def save_model(folder, auto_class, model_type, **settings):
    """Save with transformers alone. `auto_class` is a name such as AutoModel."""
    import torch
    import transformers

    tokenizer = byte_level()
    tokenizer.add_tokens(["yes", "no"])
    specials = [("<s>", 0), ("</s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", specials
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (model_type == "bert")]
    transformers.TokenizersBackend(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<|end|>",
        model_max_length=MAX_TOKENS,
        model_input_names=names,
    ).save_pretrained(folder)
    ids = {"vocab_size": tokenizer.get_vocab_size(), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
    values = ids | _SIZES | {"max_position_embeddings": 64} | _SETTINGS[model_type] | settings
    model = getattr(transformers, auto_class).from_config(
        transformers.AutoConfig.for_model(model_type, **values)
    )
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(
            float(parameter.ndim == 1 and name.endswith("weight")), 0.15, generator=generator
        )
    model.save_pretrained(folder)
    return folder


def save_embedder(folder, model_type, modes, *later, include_prompt=True, settings=None, **options):
    """Save with sentence-transformers. `later` are modules, and `options` those of SentenceTransformer."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    transformer = Transformer(str(save_model(folder / "base", "AutoModel", model_type, **settings or {})))
    modules = [transformer, Pooling(_SIZES["hidden_size"], modes, include_prompt), *later]
    SentenceTransformer(modules=modules, **options).save(str(folder), create_model_card=False)
    return folder


def as_qwen3_embedding(folder):
    """The published layout: a causal model's name and no prefix on its tensors, with the older files."""
    edit_config(folder, architectures=["Qwen3ForCausalLM"])
    (folder / "sentence_bert_config.json").unlink()
    pooling = {
        "word_embedding_dimension": 64,
        "pooling_mode_mean_tokens": False,
        "pooling_mode_lasttoken": True,
    }
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return folder


class Reference(NamedTuple):
    prompts: list
    params: list
    values: np.ndarray


def embeddings(name, texts=TEXTS, **options):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(name), device="cpu")
    prompt = model.prompts.get(model.default_prompt_name)
    return _reference(model, texts, prompt, model.encode(texts, **options))


def scores(name, pairs=PAIRS, **options):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(str(name), device="cpu")
    # One by one: its padding on the left would move a decoder's positions.
    return _reference(
        model, pairs, None, model.predict(pairs, batch_size=1, **options).reshape(len(pairs), -1)
    )


def _reference(model, inputs, prompt, values):
    """Take the token ids from sentence-transformers, as a frontend would make them."""
    prompts, params = [], []
    skips_prompt = not all(getattr(module, "include_prompt", True) for module in model)
    for each in inputs:
        features = model.preprocess([each], prompt=prompt)
        prompts.append(features["input_ids"][0].tolist())
        second = int(features["token_type_ids"].argmax()) if "token_type_ids" in features else 0
        skipped = int(features["prompt_length"]) if skips_prompt else 0
        params.append(PoolingParams(second_segment_start=second, num_skipped_tokens=skipped))
    return Reference(prompts, params, values)


def load(name, cache, **settings):
    """Load a replica as a worker does."""
    from tercet_worker.loading import load_replica

    source = ModelSource(model=str(name), hf_overrides=settings.pop("hf_overrides", None))
    return load_replica(WorkerSettings(source=source, compilation_cache_dir=str(cache), **settings))


@contextlib.asynccontextmanager
async def served(*replicas):
    from tests.worker.test_families_in_a_cell import InProcess

    fingerprint = replicas[0].info().tokenizer_fingerprint
    async with pooling_engine(*map(InProcess, replicas), tokenizer_fingerprint=fingerprint) as engine:
        yield engine
