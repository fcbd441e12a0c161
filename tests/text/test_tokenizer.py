"""Token ids against transformers', for each way in which a checkpoint keeps its tokenizer."""

import json
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest
from transformers import AutoTokenizer

from tercet.v1 import inference_pb2 as pb
from tercet_common.errors import StartupError
from tercet_scheduler.input_processing.grammar_choice import read_grammar
from tercet_scheduler.structured_output.compiler import GrammarCompiler
from tercet_scheduler.text.tokenizer import Tokenizer
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder
from tests.support.tiny_tokenizers import write_folder

SENTENCEPIECE_MODEL = files("mistral_common") / "data" / "tokenizer.model.v1"
FRAGMENTS = [
    *(
        "user",
        "Hello",
        "world",
        "it's",
        "naïve",
        "e\u0301",
        "한국어",
        "🧪",
        "12345",
        "▁",
        "<",
        "|>",
        ".",
        "\0",
    ),
    *(" ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0"),
    *("<s>", "</s>", "<unk>", "<|im_start|>", "<|im_end|>", "<plain>", "<stripping>", "<|im_"),
]


def edit_config(folder, **fields):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def add_in_config_only(folder, first_id):
    tokens = [
        {"content": "<|im_start|>", "special": True, "normalized": False},
        {"content": "<plain>", "special": False, "normalized": True},
        {"content": "<stripping>", "special": True, "normalized": False, "lstrip": True, "rstrip": True},
    ]
    edit_config(folder, added_tokens_decoder=dict(enumerate(tokens, first_id)))


def byte_level_json(folder):
    for path in text_folder(MODEL).glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    add_in_config_only(folder, 49152)


def vocab_and_merges(folder):
    write_folder(folder, tokenizer_class="GPT2Tokenizer").model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    add_in_config_only(folder, len(json.loads((folder / "vocab.json").read_text())))


def sentencepiece_model(folder, **config):
    shutil.copyfile(SENTENCEPIECE_MODEL, folder / "tokenizer.model")
    edit_config(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True, **config)
    add_in_config_only(folder, 32000)


def saved_sentencepiece(folder, *, legacy):
    """As transformers 4 saved it: the normalizer in tokenizer.json puts a space after every added token."""
    sentencepiece_model(folder, legacy=legacy)
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    path = folder / "tokenizer.json"
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    older = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    path.write_text(json.dumps(json.loads(path.read_text()) | older))


LAYOUTS = {
    "byte-level tokenizer.json": byte_level_json,
    "vocab.json and merges.txt": vocab_and_merges,
    "tokenizer.model": sentencepiece_model,
    "saved SentencePiece": lambda folder: saved_sentencepiece(folder, legacy=False),
    "saved legacy SentencePiece": lambda folder: saved_sentencepiece(folder, legacy=True),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {name: tmp_path_factory.mktemp("tokenizer") for name in LAYOUTS}
    for name, folder in made.items():
        LAYOUTS[name](folder)
    return made


def encode(folder, text):
    return Tokenizer(folder).encode(text, add_special_tokens=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_texts_get_transformers_token_ids(folders, layout):
    ours, theirs = Tokenizer(folders[layout]), AutoTokenizer.from_pretrained(folders[layout])
    rng = random.Random(0)
    texts = ["".join(rng.choices(FRAGMENTS, k=rng.randrange(12))) for _ in range(1000)]
    for add in (False, True):
        with ThreadPoolExecutor(2) as threads:
            actual = list(threads.map(lambda text, add=add: ours.encode(text, add_special_tokens=add), texts))
        assert actual == [theirs.encode(text, add_special_tokens=add) for text in texts]
    assert [ours.decode(token_ids) for token_ids in actual] == theirs.batch_decode(actual)
    assert ours.token_id("<stripping>") in ours.special_ids
    assert ours.token_id("<plain>") not in ours.special_ids


def test_a_token_that_only_the_config_adds_is_one_token(folders):
    assert encode(folders["byte-level tokenizer.json"], "<plain>") == [49152]


@pytest.mark.parametrize("layout", ["tokenizer.model", "saved SentencePiece"])
def test_sentencepiece_puts_no_space_after_an_added_token(folders, layout):
    assert encode(folders[layout], "<|im_start|>user") == [32000, 1838]


@pytest.mark.parametrize("layout", ["tokenizer.model", "vocab.json and merges.txt"])
async def test_a_grammar_works_without_tokenizer_json(folders, layout):
    tokenizer = Tokenizer(folders[layout])
    compiler = GrammarCompiler(tokenizer.to_json(), [tokenizer.token_id("</s>")])
    compiled = await compiler.compile(read_grammar(pb.StructuredOutputs(regex="Hello"), {})[0], "regex")
    mask = np.unpackbits(np.frombuffer(compiled.matcher.compute_bitmask(), np.uint8), bitorder="little")
    allowed = set(map(tokenizer.token_bytes, np.flatnonzero(mask).tolist()))
    assert b"Hello" in allowed
    assert all(b"Hello".startswith(each) for each in allowed)


def test_truncation_in_the_file_cuts_no_prompt(tmp_path):
    library = write_folder(tmp_path)
    whole = library.encode("Hello world " * 9, add_special_tokens=False).ids
    library.enable_truncation(4)
    library.enable_padding(length=64)
    library.save(str(tmp_path / "tokenizer.json"))
    assert encode(tmp_path, "Hello world " * 9) == whole


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["tokenizer_config.json", "vocab.json", "merges.txt"])
def test_a_byte_order_mark_changes_no_token(tmp_path, name, encoding):
    vocab_and_merges(tmp_path)
    clean = encode(tmp_path, "Hello<plain> naïve")
    (tmp_path / name).write_text((tmp_path / name).read_text("utf-8"), encoding)
    assert encode(tmp_path, "Hello<plain> naïve") == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("merges.txt", None, "vocab.json with merges.txt"),
        ("tokenizer_config.json", '{"a": 1,}', r"cannot read \S+tokenizer_config.json"),
        ("tokenizer_config.json", '{"tokenizer_class": "LlamaTokenizer"}', "no vocabulary that Llama"),
        ("tokenizer_config.json", '{"tokenizer_class": "ByT5Tokenizer"}', "there is no tokenizer.json"),
    ],
)
def test_an_unusable_tokenizer_stops_start_up(tmp_path, name, content, cause):
    vocab_and_merges(tmp_path)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=cause):
        Tokenizer(tmp_path)


def test_a_checkpoints_own_code_is_never_run(tmp_path):
    auto_map = {"AutoTokenizer": ["own.OwnTokenizer", None]}
    library = write_folder(tmp_path, tokenizer_class="OwnTokenizer", auto_map=auto_map)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert encode(tmp_path, "Hello") == library.encode("Hello", add_special_tokens=False).ids
    (tmp_path / "tokenizer.json").unlink()
    shutil.copyfile(SENTENCEPIECE_MODEL, tmp_path / "tokenizer.model")
    with pytest.raises(StartupError, match="own code, which is never run"):
        Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_tokenizers_load_and_templates_render_without_torch(folders):
    code = """
import sys
from pathlib import Path
from tercet_scheduler import front_main, main
from tercet_scheduler.text.chat_template import load_chat_template
from tercet_scheduler.text.tokenizer import Tokenizer
from tercet_scheduler.text.without_torch import hide_model_libraries
hide_model_libraries()
for folder in sys.argv[1:]:
    load_chat_template(Tokenizer(Path(folder)), "{{ messages[0].content }}")
print(*(name for name, module in sys.modules.items() if module))
"""
    arguments = [folders["byte-level tokenizer.json"], folders["tokenizer.model"]]
    result = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert {"transformers", "torch", "jax", "vllm"}.intersection(result.stdout.split()) == {"transformers"}
