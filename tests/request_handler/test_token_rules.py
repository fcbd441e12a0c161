"""allowed_token_ids, bad_words and thinking_token_budget: what their masks let a model write."""

import json

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_runtime.vllm_bridge import plugin
from tercet_scheduler import limits
from tercet_scheduler.errors import Reason, RequestError
from tests.support.fake_engine import VOCAB_SIZE, Bench, chat
from tests.support.tiny_tokenizers import END_OF_TURN, EOS, write_folder

THOUGHT = "Hello world two three four five the quick brown fox"
ANSWER = "\n\nHello"


def allowed_next(bench, sequence_id):
    matcher, output = bench.engine.matchers[sequence_id], bench.engine.outputs[sequence_id]
    is_first = len(output) == len(bench.engine.requests[sequence_id].resumed_token_ids)
    masks = matcher.next_masks([] if is_first else output[-1:]) if matcher else []
    bits = int.from_bytes(masks[0], "little") if masks else -1
    return [each for each in range(VOCAB_SIZE) if bits >> each & 1]


async def allowed_after(bench, token_ids, prompt="Hello", **fields):
    with await bench.start(prompt, resume_token_ids=token_ids, temperature=0, **fields):
        return set(allowed_next(bench, len(bench.engine.requests) - 1))


async def think(bench, thought, answer=ANSWER, prompt=None, **fields):
    """The choice of a model that writes `thought` for as long as it may, and `answer` once it is stopped."""
    wanted, was_stopped = [*bench.ids(thought), EOS], False
    with await bench.start(prompt or chat(think=True), **fields) as generation:
        sequence_id = len(bench.engine.requests) - 1
        while sequence_id in bench.engine.outputs:
            allowed = allowed_next(bench, sequence_id)
            if len(allowed) == 1 and allowed != wanted[:1]:
                if not was_stopped:
                    wanted, was_stopped = [*bench.ids(answer), EOS], True
                bench.engine.step(sequence_id, allowed)
            else:
                assert wanted[0] in allowed
                bench.engine.step(sequence_id, [wanted.pop(0)])
        return (await generation.collect()).choices[0]


async def thinking_in_prompt(bench):
    """The tokens of the template's line break after <think>."""
    token_ids = (await bench.submit(chat(think=True))).prompt_token_ids
    return token_ids[::-1].index(bench.ids("<think>")[-1])


@pytest.fixture(scope="module")
def thinker(tiny_folder):
    """Its markers are text of several tokens."""
    return Bench(tiny_folder, tool_call_parser="hermes")


async def test_a_request_without_rules_has_no_masks(bench):
    request = await bench.submit(chat(think=True), thinking_token_budget=-1, bad_words=[])
    assert (request.rules, bench.engine.matchers[len(bench.engine.requests) - 1]) == (None, None)


async def test_only_the_listed_tokens_are_allowed(bench):
    fields = {"allowed_token_ids": {"ids": [VOCAB_SIZE - 1, 7, 7, 0]}}
    assert await allowed_after(bench, [7], **fields) == {0, 7, VOCAB_SIZE - 1}
    error = await bench.refusal(resume_token_ids=[7, 8], temperature=0, **fields)
    assert (error.field, "8 at position 1" in error.message) == ("resume_token_ids", True)


async def test_a_bad_words_last_token_is_banned_after_its_others(bench):
    (hello,), (*start, last) = bench.ids("Hello"), bench.ids("xyzzy")
    everything, fields = set(range(VOCAB_SIZE)), {"bad_words": ["Hello", " xyzzy"]}
    assert await allowed_after(bench, [], **fields) == everything - {hello}
    assert await allowed_after(bench, [9, *start], **fields) == everything - {hello, last}
    assert await allowed_after(bench, [*start, 9], **fields) == everything - {hello}
    assert last in await allowed_after(bench, start[1:], start[:1], **fields)  # The prompt does not count.


@pytest.mark.slow
async def test_bad_words_are_tokenized_as_vllm_does():
    plugin.activate()
    from vllm import SamplingParams
    from vllm.tokenizers import get_tokenizer

    from tests.support.endpoints import MODEL
    from tests.support.fake_cell import text_folder

    words = ["Paris", " the", "New York", "unbelievably", "é", "1984", "🧪"]
    params = SamplingParams(bad_words=words)
    params.update_from_tokenizer(get_tokenizer(str(text_folder(MODEL))))
    rules = (await Bench(text_folder(MODEL), vocab_size=49152).submit(bad_words=words)).rules
    banned = {(each,) for each in range(49152) if not rules.allowed >> each & 1}
    banned |= {(*before, last) for before, lasts in rules.bad_endings.items() for last in lasts}
    assert banned == set(map(tuple, params.bad_words_token_ids))


async def test_a_token_must_pass_the_format_too_and_a_complete_format_may_end(bench):
    a, b, z = (bench.ids(each)[0] for each in "abz")
    fields = {"allowed_token_ids": {"ids": [a, z]}}
    assert await allowed_after(bench, [], structured_outputs={"regex": "[ab]"}, **fields) == {a}
    ends = await allowed_after(bench, [a], structured_outputs={"regex": "ab?"}, **fields)
    assert ends == {EOS, END_OF_TURN}
    with pytest.raises(RequestError, match="allowed_token_ids leaves no token to sample that the format"):
        await allowed_after(bench, [a], structured_outputs={"regex": "ab"}, **fields)
    assert await allowed_after(bench, [a], structured_outputs={"regex": "a[ab]"}, bad_words=["aa"]) == {b}


@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"allowed_token_ids": {}}, "allowed_token_ids", "is empty"),
        ({"allowed_token_ids": {"ids": [VOCAB_SIZE]}}, "allowed_token_ids", "out of vocabulary"),
        ({"allowed_token_ids": {"ids": [-1]}}, "allowed_token_ids", "out of vocabulary"),
        ({"allowed_token_ids": {"ids": [EOS]}, "min_tokens": 1}, "allowed_token_ids", "min_tokens"),
        ({"allowed_token_ids": {"ids": [EOS]}, "bad_words": ["</s>"]}, "bad_words", "no token"),
        ({"bad_words": ["a", " "]}, "bad_words[1]", "whitespace"),
        ({"bad_words": ["a"] * (limits.MAX_BAD_WORDS + 1)}, "bad_words", "129 entries"),
        ({"bad_words": ["z" * 600] * 2}, "bad_words", "1200 tokens"),
        ({"thinking_token_budget": -2}, "thinking_token_budget", "-1 for no limit"),
        ({"logprob_token_ids": [VOCAB_SIZE]}, "logprob_token_ids", "out of vocabulary"),
        ({"logprob_token_ids": [1] * 257}, "logprob_token_ids", "257 entries"),
        ({"logprob_token_ids": [1], "echo": True, "max_tokens": 0}, "logprob_token_ids", "max_tokens is 0"),
        ({"truncation_side": 9}, "truncation_side", "is 9"),
    ],
)
async def test_refusals_name_their_cause(bench, fields, field, cause):
    error = await bench.refusal(**fields)
    assert (error.reason, error.field, cause in error.message) == (Reason.INVALID, field, True)


async def test_a_budget_needs_a_model_that_reasons_or_a_flag(tmp_path):
    write_folder(tmp_path, chat_template="{{ messages[0].content }}")
    error = await Bench(tmp_path).refusal(chat(), thinking_token_budget=5)
    assert (error.field, "--reasoning-parser" in error.message) == ("thinking_token_budget", True)
    choice = await think(
        Bench(tmp_path, reasoning_parser="mistral"), f"[THINK]{THOUGHT}", "Hello", thinking_token_budget=1
    )
    assert (choice.reasoning, choice.text) == ("Hello", "Hello")


@pytest.mark.parametrize("budget", [0, 1, 4])
async def test_the_reasoning_ends_at_its_budget(any_bench, budget):
    in_prompt = await thinking_in_prompt(any_bench)
    choice = await think(any_bench, THOUGHT, thinking_token_budget=budget)
    kept = any_bench.ids(THOUGHT)[: max(0, budget - in_prompt)]
    assert choice.token_ids[:] == [*kept, *any_bench.ids("</think>"), *any_bench.ids(ANSWER), EOS]
    assert choice.text == "Hello"


async def test_a_model_may_open_its_own_reasoning_but_only_at_the_start(thinker):
    opened = await think(thinker, f"\n<think>{THOUGHT}", prompt=chat(), thinking_token_budget=2)
    assert (opened.reasoning, opened.text) == ("Hello world", "Hello")
    for prompt, text in ((chat(), f"Say <think>{THOUGHT}"), (chat("<think>"), THOUGHT)):
        assert (await think(thinker, text, prompt=prompt, thinking_token_budget=2)).text == text


@pytest.mark.parametrize("budget", [3, 5, 100])
async def test_a_closer_that_the_model_began_or_wrote_is_not_repeated(thinker, budget):
    choice = await think(thinker, f"Hello</think>\n\n{THOUGHT}", thinking_token_budget=budget)
    assert (choice.reasoning, choice.text) == ("Hello", THOUGHT)


async def test_a_text_prompts_own_reasoning_counts(thinker):
    choice = await think(
        thinker, THOUGHT, prompt="<think>a</think><think>Hello world", thinking_token_budget=3
    )
    assert choice.text == f"Hello</think>{ANSWER}"
    assert (await think(thinker, THOUGHT, prompt="<think>a</think>", thinking_token_budget=0)).text == THOUGHT


async def test_a_format_binds_after_a_forced_closer_which_waits_for_a_whole_character(any_bench):
    fields = {
        "structured_outputs": {"regex": "Hello"},
        "thinking_token_budget": await thinking_in_prompt(any_bench) + 1,
    }
    with await any_bench.start(
        chat(think=True), resume_token_ids=any_bench.ids("🧪"), temperature=0, **fields
    ):
        assert allowed_next(any_bench, len(any_bench.engine.requests) - 1) == any_bench.ids("</think>")[:1]
    assert (await think(any_bench, THOUGHT, **fields)).text == "Hello"


async def test_the_closer_is_forced_whatever_else_bans_it(thinker):
    fields = {"allowed_token_ids": {"ids": [7]}, "bad_words": ["</think>"], "thinking_token_budget": 2}
    closer = thinker.ids("</think>")
    assert await allowed_after(thinker, [7, *closer[:-1]], chat(think=True), **fields) == {closer[-1]}
    assert await allowed_after(thinker, [7, *closer], chat(think=True), **fields) == {7}


async def test_no_closer_lands_inside_a_call(thinker):
    arguments = {"city": THOUGHT}
    call = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"
    prompt = chat(think=True, tools=[pb.Tool(name="weather")])
    choice = await think(thinker, call, prompt=prompt, thinking_token_budget=16)
    assert json.loads(choice.tool_calls[0].arguments_json) == arguments


async def test_gpt_oss_ends_its_analysis(tmp_path):
    markers = [
        f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
    ]
    write_folder(tmp_path, markers=markers, generation_config={"eos_token_id": [EOS]})
    answer = "<|start|>assistant<|channel|>final<|message|>Hello"
    thought = f"<|channel|>analysis<|message|>{THOUGHT}"
    choice = await think(Bench(tmp_path), thought, answer, chat(), thinking_token_budget=2)
    assert (choice.reasoning, choice.text) == ("Hello world", "Hello")


async def test_truncating_on_the_right_keeps_the_start(bench):
    right = {"truncation_side": pb.TRUNCATION_SIDE_RIGHT, "truncate_prompt_tokens": 3}
    assert list((await bench.submit([5, 6, 7, 8], **right)).prompt_token_ids) == [5, 6, 7]
    assert (await bench.reply("", "Hello world three", echo=True, **right)).text == "Hello world"
    choice = await bench.reply("Hello", chat(think=True), **right)  # It no longer ends in <think>.
    assert (choice.reasoning, choice.text) == ("", "Hello")
