"""What a request becomes, and why one is refused."""

import json
import math
import subprocess
import sys

import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.errors import StartupError
from tercet_scheduler import limits
from tercet_scheduler.errors import Reason, RequestError
from tests.support.fake_engine import CONTEXT, VOCAB_SIZE, Bench, chat
from tests.support.tiny_tokenizers import BOS, END_OF_TURN, EOS, write_folder

OUT_OF_RANGE = {
    "temperature": [-0.1, 2.1, math.nan, math.inf],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 1.1, math.nan],
    "top_k": [-2],
    "presence_penalty": [-2.1, math.nan, math.inf],
    "frequency_penalty": [2.1, math.nan, -math.inf],
    "repetition_penalty": [0, -1, math.nan, math.inf],
    "n": [0, -1, limits.MAX_N + 1],
    "max_tokens": [0, -1, CONTEXT + 1],
    "min_tokens": [-1, CONTEXT],
    "logprobs": [-1, 21],
    "prompt_logprobs": [-1, 21],
    "truncate_prompt_tokens": [0, -2, CONTEXT + 1],
}


@pytest.mark.parametrize("field", OUT_OF_RANGE)
async def test_a_value_out_of_range_is_refused_by_name(bench, field):
    for value in OUT_OF_RANGE[field]:
        refusal = await bench.refusal(**{field: value})
        assert (refusal.reason, refusal.field) == (Reason.INVALID, field)
        assert refusal.message.startswith(f"{field} is {value}")


@pytest.mark.parametrize(
    ("fields", "field", "mention"),
    [
        ({"prompts": []}, "prompts", "at least 1"),
        ({"prompts": [{"text": "a"}] * (limits.MAX_PROMPTS + 1)}, "prompts", limits.MAX_PROMPTS),
        ({"prompts": [{"text": "a"}, {}]}, "prompts[1]", "token_ids"),
        ({"prompts": [{"text": "", "add_special_tokens": False}]}, "prompts[0].text", "empty"),
        ({"prompt": ""}, "prompts[0].text", "empty"),
        ({"prompt": []}, "prompts[0].token_ids", "empty"),
        ({"prompt": [5] * CONTEXT}, "prompts[0].token_ids", CONTEXT),
        ({"prompt": "a!" * CONTEXT}, "prompts[0].text", f"{2 * CONTEXT + 1} tokens"),
        ({"prompt": "a" * 1_000_000}, "prompts[0].text", "1000000 characters"),
        (
            {"prompt": "a" * 5_000_000, "truncate_prompt_tokens": 5},
            "prompts[0].text",
            limits.MAX_PROMPT_CHARS,
        ),
        ({"prompt": [5, -1]}, "prompts[0].token_ids", -1),
        ({"prompt": [VOCAB_SIZE]}, "prompts[0].token_ids", VOCAB_SIZE - 1),
        ({"stop_token_ids": [-1]}, "stop_token_ids", -1),
        ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", VOCAB_SIZE - 1),
        ({"stop_token_ids": range(10, 137)}, "stop_token_ids", limits.MAX_STOP_TOKEN_IDS - 2),
        ({"logit_bias": {-1: 1}}, "logit_bias", -1),
        ({"logit_bias": {VOCAB_SIZE: 1}}, "logit_bias", VOCAB_SIZE - 1),
        ({"logit_bias": {5: math.nan}}, "logit_bias", "nan"),
        ({"logit_bias": dict.fromkeys(range(2000), 1)}, "logit_bias", limits.MAX_BIAS_ENTRIES),
        ({"stop": ["a", ""]}, "stop[1]", "empty"),
        ({"stop": ["a" * 2000]}, "stop[0]", limits.MAX_STOP_STRING_CHARS),
        ({"stop": ["a"] * 100}, "stop", limits.MAX_STOP_STRINGS),
        ({"min_tokens": 6, "max_tokens": 5}, "min_tokens", "max_tokens, 5"),
        ({"request_id": "a" * 300}, "request_id", limits.MAX_LABEL_CHARS),
        ({"cache_salt": "a" * 300}, "cache_salt", limits.MAX_LABEL_CHARS),
        (
            {"prompts": [{"token_ids": {"ids": [5] * 2000}}] * 20, "n": 128},
            "prompts",
            limits.MAX_TOTAL_PROMPT_TOKENS,
        ),
        (
            {"prompt": [5] * 2000, "n": 128, "prompt_logprobs": 20},
            "prompt_logprobs",
            limits.MAX_TOTAL_PROMPT_LOGPROBS,
        ),
        (
            {
                "prompt": chat(messages=[{"role": "assistant", "content": "a" * 140_000}]),
                "n": 128,
                "echo": True,
                "truncate_prompt_tokens": 5,
            },
            "echo",
            limits.MAX_TOTAL_ECHO_CHARS,
        ),
        ({"prompt": chat(messages=[])}, "prompts[0].chat.messages", "empty"),
        ({"prompt": chat(messages=[{"role": "cat\n"}])}, "prompts[0].chat.messages[0].role", r"'cat\n'"),
        (
            {"prompt": chat(add_generation_prompt=True, continue_final_message=True)},
            "prompts[0].chat.continue_final_message",
            "both",
        ),
        *(
            (
                {"prompt": chat(chat_template_kwargs_json=text)},
                "prompts[0].chat.chat_template_kwargs_json",
                mention,
            )
            for text, mention in [
                ("[]", "object"),
                ('{"a": "\\ud800"}', "JSON"),
                ('{"messages": 1}', "messages"),
            ]
        ),
    ],
)
async def test_a_refusal_names_the_field_and_the_limit(bench, fields, field, mention):
    refusal = await bench.refusal(**fields)
    assert (refusal.reason, refusal.field) == (Reason.INVALID, field)
    assert str(mention) in refusal.message


async def test_the_kv_pool_limits_a_prompt_as_the_context_does(tiny_folder):
    bench = Bench(tiny_folder, kv_cache_tokens=64)
    assert "is 64 tokens (all that the KV pool holds)" in (await bench.refusal([5] * 64)).message
    assert (await bench.submit([5] * 60)).max_tokens == 4
    assert bench.handler.model_info().max_model_len == 64


async def test_options_reach_the_job(bench):
    same = {
        "seed": 7,
        "temperature": 0.5,
        "top_k": 3,
        "top_p": 0.25,
        "min_p": 0.125,
        "min_tokens": 2,
        "logprobs": 0,
        "prompt_logprobs": 4,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "repetition_penalty": 1.5,
    }
    sent = await bench.submit(
        [5, 6],
        max_tokens=9,
        priority=-3,
        cache_salt="s",
        logit_bias={9: -1e300, 8: 0.5},
        stop_token_ids=[7],
        **same,
    )
    assert (list(sent.prompt_token_ids), sent.max_tokens, sent.priority, sent.cache_salt) == (
        [5, 6],
        9,
        -3,
        ":s",  # After its API key's scope, which is empty in a cell with no key.
    )
    assert sent.stop_token_ids == {EOS, END_OF_TURN, 7}
    assert sent.sampling == type(sent.sampling)(
        bias_token_ids=[8, 9], bias_values=[0.5, -100], stop_token_ids=[EOS, END_OF_TURN, 7], **same
    )


async def test_extreme_values_survive_float32(bench):
    sampling = (
        await bench.submit(temperature=1e-300, top_p=1e-300, repetition_penalty=1e-300, top_k=-1)
    ).sampling
    assert min(sampling.temperature, sampling.top_p, sampling.repetition_penalty) > 1e-30
    assert sampling.top_k == 0
    assert (await bench.submit(repetition_penalty=1e300)).sampling.repetition_penalty < 1e30
    assert (await bench.submit(temperature=0)).sampling.temperature == 0


async def test_a_request_without_a_seed_is_told_its_own(bench):
    seeds = set()
    for fields in ({}, {}, {"seed": -1}):
        with await bench.start(**fields) as generation:
            assert generation.seed == bench.engine.requests[-1].sampling.seed < 2**53
            seeds.add(generation.seed)
    assert len(seeds) == 3
    assert [(await bench.submit(seed=seed)).sampling.seed for seed in (0, -2)] == [0, 2**64 - 2]


async def test_the_context_cuts_max_tokens_and_truncation_keeps_the_end(bench):
    assert (await bench.submit([5] * 2000, max_tokens=100)).max_tokens == CONTEXT - 2000
    assert list((await bench.submit([5, 6, 7], truncate_prompt_tokens=2)).prompt_token_ids) == [6, 7]
    sent = await bench.submit([5] * 5000 + [6], truncate_prompt_tokens=-1)
    assert (len(sent.prompt_token_ids), sent.prompt_token_ids[-1], sent.max_tokens) == (CONTEXT - 1, 6, 1)


async def test_text_and_chats_begin_with_one_bos(bench):
    for prompt in ("Hello", chat()):
        sent = await bench.submit(prompt)
        assert (sent.prompt_token_ids[0], sent.prompt_token_ids.count(BOS)) == (BOS, 1)
    assert (
        BOS
        not in (await bench.submit(prompts=[{"text": "Hello", "add_special_tokens": False}])).prompt_token_ids
    )


async def test_history_that_a_template_could_not_read_is_adapted(tiny_folder):
    template = "{% for m in messages %}{{ m.role }} {{ m.tool_calls[0].function.arguments }}{% endfor %}"
    bench = Bench(tiny_folder, chat_template=template)
    messages = [{"role": "developer", "tool_calls": [{"name": "f", "arguments_json": '{"cut sho'}]}]
    assert list((await bench.submit(chat(messages=messages))).prompt_token_ids) == bench.ids("system {}")
    assert "template fails" in (await bench.refusal(chat())).message


async def test_a_chat_without_a_template_names_the_flag(tmp_path):
    write_folder(tmp_path, chat_template=None)
    bench = Bench(tmp_path)
    assert "--chat-template" in (await bench.refusal(chat())).message
    assert not bench.handler.model_info().has_chat_template


async def test_defaults_come_from_the_generation_config(tmp_path):
    write_folder(
        tmp_path, generation_config={"temperature": 0.5, "top_k": 20, "top_p": None, "max_new_tokens": 7}
    )
    bench = Bench(tmp_path)
    sent = await bench.submit()
    assert (sent.sampling.temperature, sent.sampling.top_k, sent.sampling.top_p, sent.max_tokens) == (
        0.5,
        20,
        1,
        7,
    )
    sent = await bench.submit(temperature=0, top_k=0, max_tokens=9)
    assert (sent.sampling.temperature, sent.sampling.top_k, sent.max_tokens) == (0, 0, 9)
    sent = await Bench(tmp_path, generation_config="vllm").submit([5])
    assert (sent.sampling.temperature, sent.max_tokens, sent.stop_token_ids) == (
        1,
        CONTEXT - 1,
        {EOS, END_OF_TURN},
    )


@pytest.mark.parametrize(
    "config", [{"top_p": 7}, {"top_k": "9"}, {"max_new_tokens": 0}, {"eos_token_id": "x"}], ids=json.dumps
)
def test_a_bad_generation_config_stops_start_up(tmp_path, config):
    write_folder(tmp_path, generation_config=config)
    with pytest.raises(StartupError, match=f"generation_config.json, {next(iter(config))} is"):
        Bench(tmp_path)


def test_missing_or_damaged_files_stop_start_up(tmp_path, tiny_folder):
    with pytest.raises(StartupError, match="--generation-config"):
        Bench(tiny_folder, generation_config="nowhere")
    with pytest.raises(StartupError, match=r"no tokenizer\.json"):
        Bench(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(StartupError, match="cannot read"):
        Bench(tmp_path)


async def test_any_served_name_is_accepted_and_the_first_is_given(tiny_folder):
    bench = Bench(tiny_folder, served_model_name=("a", "b"))
    with await bench.start(model="b") as generation:
        assert generation.model == "a"
    assert (await bench.refusal(model="tiny")).reason is Reason.NOT_FOUND


async def test_tokenize_and_detokenize_round_trip_past_the_context(bench):
    text = "Hello 🧪" * CONTEXT
    tokens = await bench.handler.tokenize(
        pb.TokenizeRequest(prompt={"text": text}, return_token_strs=True), bench.reservation()
    )
    assert (tokens.token_strs, tokens.max_model_len) == (bench.tokenizer.encode(text).tokens, CONTEXT)
    reply = await bench.handler.detokenize(
        pb.DetokenizeRequest(token_ids=[*tokens.token_ids, VOCAB_SIZE - 1])
    )
    assert reply.text == "<s>" + text
    with pytest.raises(RequestError, match="-1"):
        await bench.handler.detokenize(pb.DetokenizeRequest(token_ids=[-1]))


def test_the_request_handler_and_the_engine_import_no_model_library():
    code = "import sys, tercet_scheduler.request_handler, tercet_scheduler.engine.engine; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "llguidance" in modules
    assert {"jax", "torch", "vllm", "transformers"}.isdisjoint(modules)
