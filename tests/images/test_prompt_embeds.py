"""Prompt embeddings reach the engine from real `torch.save` files and from packed arrays."""

import base64
import contextlib
import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_common.inputs.embedding_width import read_embedding_width
from tercet_common.inputs.span_data import EmbedsData
from tercet_scheduler.frontend.openai.torch_file import read_torch_file
from tercet_scheduler.input_processing.media.blocks import read_embeds
from tercet_scheduler.text.tokenizer import Tokenizer
from tests.support.image_samples import SAMPLES
from tests.support.media_front import WIDTH, media_bench
from tests.support.tiny_tokenizers import byte_level, write_folder

ROWS = torch.randn(5, WIDTH, generator=torch.Generator().manual_seed(0))


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return file.getvalue()


def encoded(value):
    return base64.b64encode(saved(value)).decode()


def repacked(file, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as source, zipfile.ZipFile(result, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, change(name.partition("/")[2], source.read(name)))
    return result.getvalue()


def with_pickle(source):
    return repacked(saved(ROWS), lambda name, data: source if name == "data.pkl" else data)


def rows_of(span):
    return EmbedsData.decode(span.data).rows()


def packed(rows):
    return pb.PromptEmbeds(data=rows.numpy().tobytes(), dtype=pb.EMBEDS_DTYPE_FLOAT32, width=rows.shape[1])


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_what_torch_saves_is_read_as_torch_would(dtype, protocol):
    rows = ROWS.to(dtype)
    for tensor in (
        rows,
        rows[None],
        rows.T,
        rows[1::2, 3:],
        torch.nn.Parameter(rows),
        rows[:1].expand(2, -1),
    ):
        embeds = read_embeds("", read_torch_file(saved(tensor, pickle_protocol=protocol))).data
        np.testing.assert_array_equal(embeds.rows(), tensor.detach().float().reshape(tensor.shape[-2:]))


def test_a_pickle_that_would_run_code_runs_nothing(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ValueError, match=r"its pickle names '_?io\.open'"):
        read_torch_file(saved(Payload()))
    with pytest.raises(ValueError, match="must be one dense tensor"):
        read_torch_file(pickle.dumps(Payload()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (saved(ROWS[:1].clone().expand(2**30, -1)), "more values than it stores"),
        (repacked(saved(ROWS), lambda name, data: data[:-4] if name == "data/0" else data), "more values"),
        (repacked(saved(torch.zeros(2**17, 8)), compression=zipfile.ZIP_DEFLATED), "not compressed"),
        (with_pickle(b"\x80\x02)r\xff\xff\xff\x0f."), "one dense tensor"),  # A memo of 2**28 entries.
        (with_pickle(b"\x80\x02X\xff\xff\xff\x7fa."), "one dense tensor"),  # A string of 2 GiB.
        (with_pickle(b"\x80\x04\x95\xff\xff\xff\x7f\0\0\0\0)."), "one dense tensor"),  # A frame as large.
        (saved(torch.sparse_coo_tensor([[0], [0]], [1.0], (30000, 30000), check_invariants=True)), "dense"),
        (saved(ROWS.int()), "names 'torch.IntStorage'"),
        (saved({"rows": ROWS}), "one dense tensor"),
        (saved(torch._neg_view(ROWS)), "one dense tensor"),
        (saved(ROWS, _use_new_zipfile_serialization=False), "one dense tensor"),
        (saved(ROWS[0]), r"shape \[tokens, width\], not \[8\]"),
        (saved(ROWS[:0]), r"not \[0, 8\]"),
        (saved(torch.stack([ROWS, ROWS])), r"not \[2, 5, 8\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_without_a_large_allocation(file, cause):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=cause):
            read_torch_file(file)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


_PICKLE = zipfile.ZipFile(io.BytesIO(saved(ROWS))).read("archive/data.pkl")


@pytest.mark.slow
@settings(max_examples=300, deadline=None, database=None)
@given(st.integers(0, len(_PICKLE) - 1), st.binary(min_size=1, max_size=2))
def test_a_damaged_pickle_gives_a_refusal_or_values_of_the_file(place, damage):
    with contextlib.suppress(ValueError):
        embeds = read_torch_file(with_pickle(_PICKLE[:place] + damage + _PICKLE[place + 1 :]))
        assert set(np.frombuffer(embeds.data, "<f4")) <= set(ROWS.numpy().flat)


def test_completions_take_one_or_several_before_any_text(front, http):
    reply = http.post("/v1/completions", json={"prompt": "", "prompt_embeds": encoded(ROWS)}).json()
    assert (len(reply["choices"]), reply["usage"]["prompt_tokens"]) == (1, 5)
    body = {"prompt": "Hi", "prompt_embeds": [encoded(ROWS), encoded(ROWS[:2].bfloat16())]}
    assert len(http.post("/v1/completions", json=body).json()["choices"]) == 3
    first, second, text = front.bench.engine.requests[-3:]
    assert (list(first.prompt_token_ids), first.spans[0][:3]) == ([0] * 5, ("prompt_embeds", 0, 5))
    np.testing.assert_array_equal(rows_of(first.spans[0]), ROWS)
    np.testing.assert_array_equal(rows_of(second.spans[0]), ROWS[:2].bfloat16().float())
    assert not text.spans


def test_a_chat_mixes_embeddings_with_text_and_images(front, http):
    def part(rows):
        return {"type": "prompt_embeds", "data": encoded(rows)}

    url = "data:image/bmp;base64," + base64.b64encode(SAMPLES["bmp"]).decode()
    content = [{"type": "image_url", "image_url": url}, part(ROWS[2:]), {"type": "text", "text": "Hello"}]
    messages = [{"role": "system", "content": [part(ROWS[:2])]}, {"role": "user", "content": content}]
    http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
    image = "<|vision_start|>" + "<|image_pad|>" * 24 + "<|vision_end|>"
    assert front.last_prompt == f"<s>system:\n<s><s><|end|>user:\n{image}<s><s><s>Hello<|end|>assistant:\n"
    first, middle, last = front.last_request.spans
    assert middle.kind == "image" and last.start == middle.start + 25
    np.testing.assert_array_equal(np.concatenate([rows_of(first), rows_of(last)]), ROWS)


def test_text_after_embeddings_gets_no_space_of_its_own(tmp_path):
    def spaces_the_start():
        tokenizer = byte_level()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("Ġ", prepend_scheme="first")
        return tokenizer

    write_folder(tmp_path, spaces_the_start)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.encode("fox", add_special_tokens=False)) == " fox"
    assert tokenizer.decode(tokenizer.encode_continuation("fox")) == "fox"


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"prompt_embeds": [encoded(ROWS), encoded(ROWS[:, :7])]}, "prompt_embeds[1]", "width 7, but"),
        ({"prompt_embeds": encoded(ROWS.log().bfloat16())}, "prompt_embeds", "NaN or infinite"),
        ({"prompt_embeds": encoded(ROWS.double() * 1e300)}, "prompt_embeds", "NaN or infinite"),
        ({"prompt_embeds": encoded(torch.ones(2048, WIDTH))}, "prompt_embeds", "maximum context length is"),
        ({"prompt_embeds": "?"}, "prompt_embeds", "not valid base64"),
        ({"prompt_embeds": encoded(ROWS), "echo": True}, "echo", "cannot be used with prompt embeddings"),
        ({"prompt_embeds": encoded(ROWS), "prompt": ["a", ""]}, "prompt[1]", "is empty"),
        ({"prompt_embeds": []}, "prompt", "prompt or prompt_embeds must be provided"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_embeddings_get_a_400(http, fields, param, cause):
    reply = http.post("/v1/completions", json=fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert cause in reply.json()["error"]["message"]


async def test_packed_arrays_are_checked(bench, folder):
    for embeds, cause in (
        (pb.PromptEmbeds(data=bytes(32), width=8), "no dtype"),
        (pb.PromptEmbeds(dtype=pb.EMBEDS_DTYPE_FLOAT16, width=8), "no rows"),
        (pb.PromptEmbeds(data=bytes(31), dtype=pb.EMBEDS_DTYPE_FLOAT16, width=8), "not whole rows"),
        (pb.PromptEmbeds(data=bytes(32), dtype=pb.EMBEDS_DTYPE_FLOAT16), "not whole rows of 0"),
    ):
        assert cause in (await bench.refusal(prompts=[{"prompt_embeds": embeds}])).message
    error = await media_bench(folder, kinds=()).refusal(prompts=[{"prompt_embeds": packed(ROWS)}])
    assert "--enable-prompt-embeds" in error.message


@pytest.mark.parametrize(
    ("config", "width"),
    [
        ({"model_type": "gpt2", "n_embd": 24}, 24),
        ({"model_type": "opt", "hidden_size": 48, "word_embed_proj_dim": 16}, 16),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 4096),
        ({"model_type": "not_in_transformers", "hidden_size": 40}, 40),
    ],
)
def test_the_width_is_found_however_the_config_gives_it(tmp_path, config, width):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_embedding_width(tmp_path) == width


async def test_truncation_keeps_the_last_rows(bench):
    request = await bench.submit(prompts=[{"prompt_embeds": packed(ROWS)}], truncate_prompt_tokens=2)
    assert (len(request.prompt_token_ids), request.spans[0][1:3]) == (2, (0, 2))
    np.testing.assert_array_equal(rows_of(request.spans[0]), ROWS[3:])


async def test_truncation_on_the_right_keeps_the_first_rows(bench):
    right = {"truncate_prompt_tokens": 2, "truncation_side": "TRUNCATION_SIDE_RIGHT"}
    request = await bench.submit(prompts=[{"prompt_embeds": packed(ROWS)}], **right)
    assert (len(request.prompt_token_ids), request.spans[0][1:3]) == (2, (0, 2))
    np.testing.assert_array_equal(rows_of(request.spans[0]), ROWS[:2])


def test_the_python_client_packs_arrays_tensors_and_lists(front):
    rows = ROWS.bfloat16().float()
    forms = [rows.numpy(), rows.bfloat16()[None], torch.nn.Parameter(rows.T).T, rows.double(), rows.tolist()]
    with tercet.Client(front.grpc_address) as client:
        client.generate([{"prompt_embeds": each} for each in forms])
        client.chat([{"role": "user", "content": [{"type": "prompt_embeds", "data": rows.half().numpy()}]}])
        for request in front.bench.engine.requests[-6:]:
            np.testing.assert_array_equal(rows_of(request.spans[0]), rows)
        for bad, cause in ((rows.int(), "must hold floats"), (rows[0], "shape"), ([[1], []], "one length")):
            with pytest.raises(tercet.TercetError, match=cause):
                client.generate({"prompt_embeds": bad})
