"""`tercet.LLM`'s calls, on the real scheduler with a fake worker."""

import json
import math
import signal
import threading

import pytest

import tercet
from tercet import LoRARequest, PoolingParams, SamplingParams, StructuredOutputsParams
from tercet.utils.print_utils import print_embeddings
from tests.lora.folders import write_adapter
from tests.pooling.conftest import CLASSIFIER, pooling_cell
from tests.support.endpoints import wait_until
from tests.support.fake_cell import EOS, fake_cell
from tests.support.fake_device import fake_logprob
from tests.support.fake_pooling import EMBEDDER, RERANKER
from tests.support.tiny_tokenizers import write_folder

HELLO = [{"role": "user", "content": "Hello"}]


def llm_on(cell, **keywords):
    class Running:
        def __init__(self, flags):
            self.flags = flags

        def connect(self):
            return tercet.Client(cell.grpc_address, api_key="key")

        def check_running(self):
            assert not cell.has_stopped

    class OnFakeCell(tercet.LLM):
        _start_cell = Running

    return OnFakeCell("fake", **keywords)


@pytest.fixture
def llm(cell):
    return llm_on(cell)


def test_more_prompts_than_the_queue_holds_come_back_in_order(llm, capsys):
    starts = range(1000, 1100)
    results = llm.generate([{"prompt_token_ids": [start]} for start in starts], SamplingParams(n=2))
    assert [[(each.index, each.token_ids) for each in result.outputs] for result in results] == [
        [(index, list(range(start + 1, start + 17))) for index in (0, 1)] for start in starts
    ]
    assert "100/100" in capsys.readouterr().err
    assert llm.generate([], use_tqdm=False) == [] and "Processed" not in capsys.readouterr().err


def test_a_result_has_vllms_fields(llm, cell):
    cell.say("One two three")
    params = [SamplingParams(logprobs=2, prompt_logprobs=0), SamplingParams(stop=" three")]
    scored, stopped = llm.generate(["Count for me:", {"prompt": "Again"}], params)
    (output,), prompt_ids = scored.outputs, cell.tokenizer.encode("Count for me:").ids
    assert (scored.prompt, scored.prompt_token_ids, scored.finished) == ("Count for me:", prompt_ids, True)
    assert (output.text, output.finish_reason, output.stop_reason) == ("One two three", "stop", None)
    assert [next(iter(each)) for each in output.logprobs] == output.token_ids
    assert output.logprobs[1][output.token_ids[1]].decoded_token == " two"
    assert output.cumulative_logprob == sum(fake_logprob(len(prompt_ids) + each) for each in range(4))
    assert [each and list(each) for each in scored.prompt_logprobs] == [
        None,
        *([id_] for id_ in prompt_ids[1:]),
    ]
    (output,) = stopped.outputs
    assert (output.text, output.stop_reason) == ("One two", " three")
    assert (output.logprobs, output.cumulative_logprob, stopped.prompt_logprobs) == (None, None, None)


@pytest.mark.parametrize("max_tokens", [None, 10**6])
def test_a_limit_past_the_context_stops_at_its_end(llm, max_tokens):
    (result,) = llm.generate([1000, 1001], SamplingParams(max_tokens=max_tokens, detokenize=False))
    (output,) = result.outputs
    assert (len(output.token_ids), output.finish_reason, output.text) == (510, "length", "")


def test_a_chat_keeps_its_thinking_and_its_calls_in_the_text(llm, cell):
    text = '<think>Hm.</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    cell.say(text)
    tools = [{"type": "function", "function": {"name": "look_it_up"}}]
    (result,) = llm.chat(HELLO, SamplingParams(max_tokens=99), tools=tools)
    assert (result.outputs[0].text, result.outputs[0].token_ids[-1]) == (text, EOS)
    assert "look_it_up" in result.prompt and result.prompt.endswith(
        "Hello<|im_end|>\n<|im_start|>assistant\n"
    )
    first, second = llm.chat([HELLO, [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]])
    assert (first.prompt.count("Hello"), second.prompt.count("Hello")) == (1, 2)


def test_structured_outputs(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["red", "blue"]))
    assert llm.chat(HELLO, params)[0].outputs[0].text in ("red", "blue")


def test_a_script_gets_the_same_seeds_in_every_run(cell):
    def seeds(**keywords):
        llm = llm_on(cell, **keywords)
        results = llm.generate(["a"] * 3, [SamplingParams(), SamplingParams(seed=7), SamplingParams()])
        return [each.seed for each in (*results, *llm.generate("a"))]

    assert seeds() == seeds(seed=0) != seeds(seed=1)
    assert len(set(seeds())) == 4 and seeds()[1] == 7


def test_the_default_parameters_are_the_checkpoints(tmp_path):
    write_folder(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 5, "max_new_tokens": 3}))
    with fake_cell(model=str(tmp_path)) as cell:
        llm = llm_on(cell)
        assert llm.get_default_sampling_params() == SamplingParams(top_k=5, max_tokens=3) != SamplingParams()
        assert len(llm.generate([10])[0].outputs[0].token_ids) == 3


def test_each_prompt_runs_with_its_own_adapter(llm, tmp_path):
    def first_tokens(adapters):
        results = llm.generate([[1000]] * len(adapters), lora_request=adapters)
        assert [each.lora_request for each in results] == adapters
        return [each.outputs[0].token_ids[0] for each in results]

    one, two = (LoRARequest("a", n, str(write_adapter(tmp_path / str(n), n))) for n in (1, 2))
    assert first_tokens([two, None, one]) == [1003, 1001, 1002]
    write_adapter(tmp_path / "1", 5)
    assert first_tokens([one]) == [1002]
    assert first_tokens([LoRARequest("a", 1, one.lora_path, load_inplace=True)]) == [1006]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", "b", "c " * 999]), r"maximum context length.* prompts\[2\]"),
        (lambda llm: llm.generate(["a", "b"], [None, SamplingParams(top_p=2)]), r"top_p.*in prompt 1"),
        (lambda llm: llm.generate("a", SamplingParams(n=17)), "max-queued-sequences"),
        (lambda llm: llm.generate(["a", "b"], [SamplingParams()]), "sampling_params has 1 items"),
        (lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {}}), "multi_modal_data is not"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"padding": True}), "padding is not"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "missing")), "adapter's folder"),
        (lambda llm: llm.chat(HELLO, chat_template="{{ x }}"), r"chat_template .* give it to LLM"),
        (lambda llm: llm.chat([{"role": "user", "content": [{"type": "input_audio"}]}]), "audio"),
        (lambda llm: llm.embed("a"), "generat"),
        (lambda llm: SamplingParams(logits_processors=[abs]), "logits_processors is not"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, cell, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(llm)
    cell.wait_idle()


def test_a_wrong_name_is_noticed(llm):
    with pytest.raises(ValueError, match="spaces_between_special_tokens=False"):
        SamplingParams(spaces_between_special_tokens=False)
    with pytest.raises(TypeError, match="max_new_tokens"):
        SamplingParams().max_new_tokens = 1
    with pytest.raises(AttributeError, match="AutoTokenizer"):
        llm.get_tokenizer()
    assert SamplingParams(cache_salt="s").clone().to_options()["cache_salt"] == "s"


def test_ctrl_c_cancels_the_call_and_keeps_the_cell(llm, cell):
    def interrupt():
        wait_until(lambda: cell.status().requests_running)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    cell.worker.paused = True
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            llm.generate(["a"] * 40)
    finally:
        signal.signal(signal.SIGINT, previous)
    wait_until(lambda: cell.status().requests_running + cell.status().requests_waiting == 0)
    cell.worker.paused = False
    assert llm.generate([1000])[0].outputs[0].token_ids[0] == 1001


def test_embed_gives_what_the_client_does(capsys):
    texts = [f"text {number}" for number in range(150)]
    with pooling_cell(EMBEDDER) as cell:
        llm = llm_on(cell)
        expected = [list(each.values) for each in cell.client.embed(texts).embeddings]
        assert [each.outputs.embedding for each in llm.embed(texts)] == expected
        raw, unit = llm.embed(texts[:2], pooling_params=[PoolingParams(use_activation=False), None])
        assert math.hypot(*raw.outputs.embedding) > 1.5 and unit.outputs.embedding == expected[1]
        with pytest.raises(ValueError, match=r"\[150\]"):
            llm.embed([*texts, "long " * 99])
        (cut,) = llm.embed("long " * 99, tokenization_kwargs={"truncate_prompt_tokens": -1})
        assert cut.outputs.hidden_size == EMBEDDER.size
    print_embeddings([1.0, 2.0, 3.0, 4.0, 5.0])
    assert capsys.readouterr().out == "Embeddings: [1.0, 2.0, 3.0, 4.0, ...] (size=5)\n"


def test_score_and_classify():
    documents = ["a " * (number % 9) + "b" for number in range(70)]
    with pooling_cell(RERANKER) as cell:
        cell.worker.script = lambda sequence: [len(sequence.token_ids) / 10]
        llm = llm_on(cell)
        for queries in ("q", documents[::-1]):
            expected = cell.client.score(queries, documents).scores
            assert [each.outputs.score for each in llm.score(queries, documents)] == list(expected)
        with pytest.raises(ValueError, match="data_1 has 2 items"):
            llm.score(["a", "b"], documents)
    with pooling_cell(CLASSIFIER) as cell:
        cell.worker.script = lambda sequence: [0, 0, math.log(2)]
        assert llm_on(cell).classify("a")[0].outputs.probs == pytest.approx([0.25, 0.25, 0.5])
