"""Structural tags allow what XGrammar, which defines them, allows."""

import json
import random

import pytest
from llguidance import LLMatcher

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.input_processing.grammar_choice import read_grammar
from tercet_scheduler.structured_output.compiled_grammar import define_for, load_vocabulary, make_matcher
from tercet_scheduler.structured_output.spec import GrammarError
from tercet_scheduler.text.tokenizer import Tokenizer
from tests.support.fake_engine import Bench, chat
from tests.support.tiny_tokenizers import EOS, write_folder

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMA = {"$defs": {"d": DIGIT}, "type": "array", "items": {"$ref": "#/$defs/d"}, "maxItems": 2}
JSON, TEXT = {"type": "json_schema", "json_schema": SCHEMA}, {"type": "any_text"}


def const(value):
    return {"type": "const_string", "value": value}


def tag(begin="<f=a>", content=JSON, end="</f>"):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def triggered(**fields):
    return {"type": "triggered_tags", "triggers": ["<f="], "tags": [tag(), tag("<f=b>", TEXT)]} | fields


def sequence(*elements):
    return {"type": "sequence", "elements": elements}


A, B = "<f=a>[1]</f>", "<f=b>x < y</f>"
# A format, texts that fit it, and texts that do not.
CASES = {
    "triggered": (triggered(), ["", "a <f", f"é {A} and\n{B}{A}."], ["<f=c>", "<f=a>[x]</f>", "<f=a>[1]"]),
    "required": (triggered(at_least_one=True), [A, f"{A} or {B} "], ["", "Hi", f"Hi {A}"]),
    "once": (triggered(stop_after_first=True), ["Hi", f"Hi {A}"], [f"{A}.", A + B]),
    "exactly one": (triggered(at_least_one=True, stop_after_first=True), [A, B], ["", f" {A}", A + B]),
    "excludes": (triggered(excludes=["no"]), [f"n {A}o", "<f=b>no</f>"], ["a no"]),
    "nested": (tag("(", triggered(), ")"), ["()", f"(a {A} b)"], ["(a) b)", "(a"]),
    "thinking": (
        sequence(tag("<t>", TEXT, ["</t>", "!"]), JSON),
        ["<t>a</b</t>[]", "<t>![1, 2]"],
        ["<t>!![]", "[]"],
    ),
    "text, then a tag": (sequence(TEXT, tag(), const(""), const("."), TEXT), [f"a<f{A}.b"], ["a", A]),
    "regex": (
        tag("<", {"type": "regex", "pattern": "[a-z]+"}, "end"),
        ["<aend", "<eenend"],
        ["<end", "<Aend"],
    ),
    "grammar": (
        tag("<", {"type": "grammar", "grammar": 'root ::= "{" root "}" | "x"'}, ">"),
        ["<x>", "<{{x}}>"],
        ["<{x>"],
    ),
    "or": ({"type": "or", "elements": [const('a\n"'), JSON]}, ['a\n"', "[3]"], ["", "a"]),
    "separated": (
        {"type": "tags_with_separator", "tags": [tag()], "separator": ";"},
        ["", A, f"{A};{A}"],
        [f"{A};", A + A],
    ),
    "repeats": (
        sequence(
            {"type": "repeat", "min": 2, "max": 3, "content": const("a")},
            {"type": "optional", "content": const("b")},
            {"type": "star", "content": const("c")},
            {"type": "plus", "content": const("d")},
        ),
        ["aad", "aaabccdd"],
        ["ad", "aaaad", "aabbd", "aab"],
    ),
    "dispatch": ({"type": "dispatch", "rules": [["n=", JSON]]}, ["a", "a n=[1] n=[]b"], ["n=1"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_folder(folder, tags="special")
    return folder


class Compiler:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self._vocabulary = load_vocabulary(self.tokenizer.to_json(), [EOS])

    def matcher(self, document):
        outputs = pb.StructuredOutputs(structural_tag=json.dumps(document))
        spec = read_grammar(outputs, self.tokenizer.added_tokens).spec
        return make_matcher(self._vocabulary, define_for(self._vocabulary, spec))

    def accepts(self, matcher: LLMatcher, text):
        matcher = matcher.deep_copy()
        token_ids = self.tokenizer.encode(text, add_special_tokens=False)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def compiler(folder):
    return Compiler(folder)


@pytest.mark.parametrize("name", CASES)
def test_what_a_format_allows(compiler, name):
    format, fitting, others = CASES[name]
    matcher = compiler.matcher({"type": "structural_tag", "format": format})
    assert [text for text in fitting + others if compiler.accepts(matcher, text)] == fitting


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_xgrammar_agrees_and_accepts_whatever_the_masks_allow(compiler, name):
    import xgrammar
    from xgrammar.testing import _is_grammar_accept_string as xgrammar_accepts

    format, fitting, others = CASES[name]
    document = {"type": "structural_tag", "format": format}
    grammar = xgrammar.Grammar.from_structural_tag(json.dumps(document))
    assert [text for text in fitting + others if xgrammar_accepts(grammar, text)] == fitting
    rng, matcher, texts = random.Random(0), compiler.matcher(document), fitting + others
    for _ in range(300):
        first, second = rng.choice(texts), rng.choice(texts)
        text = first[: rng.randint(0, len(first))] + second[rng.randint(0, len(second)) :]
        assert not compiler.accepts(matcher, text) or xgrammar_accepts(grammar, text), text


def test_the_older_form_with_many_tags_and_markers_that_are_special_tokens(compiler):
    structures = [{"begin": f"<tool_call>f{i}:", "schema": SCHEMA, "end": "</tool_call>"} for i in range(128)]
    matcher = compiler.matcher({"structures": structures, "triggers": ["<tool"]})
    assert compiler.accepts(matcher, "Hi <tool_call>f127:[1]</tool_call> there")
    assert not compiler.accepts(matcher, "Hi <tool_call>f128:[1]</tool_call>")
    assert not compiler.accepts(matcher, "Hi <tools")


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        (None, "format is malformed"),
        (tag(content={"type": "any_tokens"}), "content has the type 'any_tokens', which is not supported"),
        (JSON | {"style": "qwen_xml"}, "style is malformed or not supported"),
        (TEXT | {"max_tokens": 3}, "max_tokens is malformed or not supported"),
        (triggered(triggers=["<g"]), "no trigger is a prefix of the begin '<f=a>'"),
        (sequence(TEXT, JSON), "free text must be followed"),
        ({"type": "repeat", "min": 3, "max": 2, "content": JSON}, "above its max"),
    ],
)
def test_refusals_name_their_cause(compiler, format, cause):
    with pytest.raises(GrammarError, match=cause):
        compiler.matcher({"format": format})


async def test_a_chat_is_bound_once_its_reasoning_has_closed(folder):
    outputs = {"structural_tag": json.dumps({"format": triggered()})}
    output = f"<f=c></think>\n\nHello {A} world"
    choice = await Bench(folder).reply(output, chat(think=True), structured_outputs=outputs)
    assert (choice.reasoning, choice.text) == ("<f=c>", f"Hello {A} world")
