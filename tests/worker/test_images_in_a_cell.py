"""Images and prompt embeddings keep the promise of identical tokens, in a real cell."""

import asyncio
import contextlib
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import worker_pb2
from tercet_common.errors import StartupError
from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS, EmbedsData, ImageData
from tercet_common.settings import ModelSource, WorkerSettings
from tercet_drafter.in_worker import load_drafter
from tercet_runtime import compilation_counter
from tercet_runtime.vllm_bridge import loader
from tercet_worker.loading import load_replica
from tests.support.endpoints import wait_until
from tests.support.fake_cell import cell_of
from tests.support.image_samples import png_header
from tests.support.step_client import StepClient, new_sequence
from tests.support.vision_models import assert_is_transformers, chat, photo, vision_checkpoint
from tests.worker.conftest import serving
from tests.worker.test_families_in_a_cell import InProcess

pytestmark = pytest.mark.slow

WIDE, TALL, OTHER = photo(48, 16), photo(30, 44, seed=1), photo(48, 16, seed=2)
EMBEDS = np.random.default_rng(0).normal(0, 0.2, (2, 37, 64)).astype(np.float32)
PARTS = [["Hello world", WIDE, "One two."], [TALL, "and", WIDE], ["Hello world", OTHER, "One two."]]
PROMPTS = [
    *(chat(*parts) for parts in PARTS),
    *(
        pb.Prompt(prompt_embeds={"data": each.tobytes(), "dtype": "EMBEDS_DTYPE_FLOAT32", "width": 64})
        for each in EMBEDS
    ),
]
OUTPUT_TOKENS = 40
ENCODED, HITS = "tercet_image_views_encoded_total", "tercet_encoder_cache_hits_total"


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Qwen3-VL has the most to get wrong: M-RoPE, and features that enter several layers."""
    folder = str(vision_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_vl"))
    return WorkerSettings(
        source=ModelSource(model=folder),
        dtype="float32",
        max_num_seqs=4,
        max_num_batched_tokens=24,
        kv_cache_tokens=208,  # Too few for the requests together.
        enable_prompt_embeds=True,
        speculative="draft",
        draft_model=folder,  # As a text model, which sees an image's placeholders.
        num_speculative_tokens=2,
        compilation_cache_dir=str(tmp_path_factory.mktemp("compiled")),
    )


@pytest.fixture(scope="module")
def workers(settings):
    """The second starts warm, and builds no model."""
    first = load_replica(dataclasses.replace(settings, role="prefill"))
    before = compilation_counter.count()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("load_model", "abstract_model"):
            patch.setattr(loader, name, lambda *_, **__: pytest.fail("it needed vLLM"))
        second = load_replica(dataclasses.replace(settings, role="decode"))
    assert compilation_counter.count() == before
    return [InProcess(first), InProcess(second)]


@pytest.fixture
def cell(settings, workers):
    with cell_of(workers[1:], model=settings.source.model) as cell:
        yield cell


@contextlib.contextmanager
def declaring(worker, **fields):
    """Makes a worker offer the scheduler less than it could do."""
    info = worker.replica._info
    saved = worker_pb2.WorkerInfo.FromString(info.SerializeToString())
    info.MergeFrom(worker_pb2.WorkerInfo(**fields))
    yield
    info.CopyFrom(saved)


def request_of(prompt, **options):
    defaults = {"temperature": 1, "seed": 5, "ignore_eos": True, "logprobs": 2, "max_tokens": OUTPUT_TOKENS}
    return pb.GenerateRequest(prompts=[prompt], **defaults | options)


def generate(cell, prompt, **options):
    return cell.stub.Generate(request_of(prompt, **options), timeout=120)


def one_by_one(cell):
    return [generate(cell, prompt).choices for prompt in PROMPTS]


def together(cell):
    with ThreadPoolExecutor() as clients:
        return [reply.choices for reply in clients.map(generate, [cell] * len(PROMPTS), PROMPTS)]


@pytest.fixture(scope="module")
def alone(settings, workers):
    with cell_of(workers[1:], model=settings.source.model, enable_prefix_caching=False) as cell:
        before, choices = compilation_counter.count(), one_by_one(cell)
    assert compilation_counter.count() == before
    return choices


def test_prompt_embeddings_and_their_logprobs_are_transformers(settings, alone):
    import torch
    from transformers import AutoModelForMultimodalLM

    model = AutoModelForMultimodalLM.from_pretrained(settings.source.model, dtype="float32")
    (choice,), given = alone[3], torch.from_numpy(EMBEDS[0])
    token_ids = torch.tensor(choice.token_ids)
    with torch.no_grad():
        embeds = torch.cat([given, model.get_input_embeddings()(token_ids)])
        logprobs = model(inputs_embeds=embeds[None]).logits[0, len(given) - 1 : -1].log_softmax(-1)
    expected = logprobs[range(OUTPUT_TOKENS), token_ids]
    np.testing.assert_allclose([entry.logprob for entry in choice.logprobs], expected, atol=1e-3, rtol=0)


def test_in_a_batch_that_is_preempted_with_a_cache_of_one_image(settings, workers, alone):
    tower = {"num_cache_blocks": -(-workers[1].replica.info().tower.max_view_features // 16)}
    with declaring(workers[1], tower=tower), cell_of(workers[1:], model=settings.source.model) as cell:
        assert together(cell) == alone
        assert cell.metric("tercet_preemptions_total") > 0
        cell.wait_idle()


@pytest.mark.parametrize("size", [1, 5, 13])
def test_cut_at_any_chunk_size(size, settings, workers, alone):
    with (
        declaring(workers[1], max_num_batched_tokens=size),
        cell_of(workers[1:], model=settings.source.model) as cell,
    ):
        assert one_by_one(cell) == alone


def test_the_watchdog_sees_an_images_decoding_and_its_cost(settings, workers, monkeypatch):
    replica, factors, were_watched = workers[1].replica, [], []
    watchdog, tower = replica._watchdog, replica.info().tower
    begin_step, preprocess = watchdog.begin_step, replica._preprocess
    monkeypatch.setattr(watchdog, "begin_step", lambda factor: (factors.append(factor), begin_step(factor)))

    def load(data):
        were_watched.append(threading.get_ident() in watchdog._waits)
        return preprocess(data)

    monkeypatch.setattr(replica, "_preprocess", load)
    with (
        declaring(workers[1], max_num_batched_tokens=1),
        cell_of(workers[1:], model=settings.source.model) as cell,
    ):
        generate(cell, PROMPTS[0], max_tokens=1)
    assert were_watched == [True]
    assert sum(factor > 1 for factor in factors) == 1
    assert not watchdog._factors
    assert tower.tokens_per_feature_pair > 0


def test_after_a_prefix_hit_which_only_the_same_image_or_embeddings_give(cell, alone):
    def hit_of(index):
        reply = generate(cell, PROMPTS[index])
        assert reply.choices == alone[index]
        return reply.usage.cached_tokens, cell.metric(ENCODED), cell.metric(HITS)

    # The first and the third have the same tokens, as do the last two.
    assert [hit_of(index) for index in (0, 0, 2, 3, 4, 3)] == [
        (0, 1, 0),
        (32, 1, 0),
        (0, 2, 0),
        (0, 2, 0),
        (0, 2, 0),
        (32, 2, 0),
    ]
    assert hit_of(1) == (0, 3, 1)
    generate(cell, PROMPTS[0], cache_salt="another")
    assert cell.metric(ENCODED) == 4


def test_through_fronts_in_other_processes(settings, workers, alone):
    with cell_of(workers[1:], model=settings.source.model, api_server_count=2) as cell:
        assert together(cell) == alone
        assert len(cell.status().fronts) == 2


def test_after_a_hand_over(settings, workers, alone):
    with cell_of(workers, model=settings.source.model, min_handover_tokens=1) as cell:
        assert one_by_one(cell) == alone
        assert (cell.metric("tercet_handovers_total"), cell.metric(ENCODED)) == (len(PROMPTS), 3)
        cell.wait_idle()


@pytest.mark.parametrize(
    ("index", "position"),
    [(1, 20), (1, 70), (3, 50)],
    ids=["within an image", "after images", "after embeddings"],
)
def test_after_its_worker_is_killed(index, position, settings, workers, alone, monkeypatch):
    head = workers[1].replica._head
    start = head.start

    async def start_or_die(step, batch):
        if step.rows[0].start >= position:
            await asyncio.shield(workers[1].stop())
        return await start(step, batch)

    monkeypatch.setattr(head, "start", start_or_die)
    with cell_of(workers, model=settings.source.model, min_handover_tokens=10**6) as cell:
        assert generate(cell, PROMPTS[index]).choices == alone[index]
        assert cell.metric("tercet_migrations_total") == 1


def test_in_bursts(cell, alone):
    assert generate(cell, PROMPTS[1], logprobs=None).choices[0].token_ids == alone[1][0].token_ids
    assert cell.metric("tercet_steps_total") < OUTPUT_TOKENS / 2


def test_with_drafts(settings, alone):
    drafting = InProcess(load_replica(dataclasses.replace(settings, draft_devices="worker"), load_drafter))
    with cell_of([drafting], model=settings.source.model) as cell:
        assert one_by_one(cell) == alone
        assert (
            0 < cell.metric("tercet_draft_tokens_accepted_total") < cell.metric("tercet_draft_tokens_total")
        )


def test_with_a_grammar_several_choices_and_prompt_logprobs(cell, settings):
    reply = generate(cell, PROMPTS[0], n=3, ignore_eos=False, structured_outputs={"regex": "(one|two) fox"})
    assert {choice.text for choice in reply.choices} <= {"one fox", "two fox"}
    assert cell.metric(ENCODED) == 1
    scored = generate(cell, PROMPTS[0], temperature=0, max_tokens=4, prompt_logprobs=0)
    assert_is_transformers(scored, settings.source.model, PARTS[0])
    assert len(scored.choices[0].prompt_logprobs) == scored.usage.prompt_tokens
    assert (cell.metric(ENCODED), cell.metric(HITS)) == (1, 1)


def test_an_image_that_fails_to_decode_fails_its_own_request_alone(cell, alone):
    with ThreadPoolExecutor() as clients:
        good = clients.submit(generate, cell, PROMPTS[0])
        with pytest.raises(grpc.RpcError) as failure:
            generate(cell, chat(WIDE, png_header(8, 8, pixels=b"junk")))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert failure.value.details().startswith("image 2 of the prompt is truncated or damaged")
    assert good.result().choices == alone[0]
    assert cell.metric("tercet_migrations_total") == 0
    cell.wait_idle()


def test_a_worker_with_other_processor_options_cannot_join(settings, workers):
    options = json.dumps({"max_pixels": 1024})
    with cell_of(workers[1:], model=settings.source.model, num_live=0, mm_processor_kwargs=options) as cell:
        wait_until(lambda: "its --mm-processor-kwargs is {} and" in cell.status().workers[0].detail)


def test_a_cache_that_is_too_small_is_refused(settings):
    with pytest.raises(StartupError, match="--encoder-cache-tokens must hold the largest view"):
        load_replica(dataclasses.replace(settings, encoder_cache_tokens=8))


@pytest.mark.parametrize(
    ("span", "view", "cause"),
    [
        (None, {"image_id": 9}, "view 0 of image 9 is not loaded"),
        (None, {"sequence_id": 2}, "sequence 2 has a view, and no row"),
        (None, {"block_ids": [10**6]}, "a view's blocks must hold"),
        ((IMAGE, b"?"), None, "an image's span is invalid"),
        ((IMAGE, ImageData(48, 48, "", b"").encode()), None, "an image has 36 features, and a span of 4"),
        ((PROMPT_EMBEDS, b"?"), None, "prompt embeddings is invalid"),
        ((PROMPT_EMBEDS, EmbedsData("float16", 1, bytes(8)).encode()), None, "must have 4 rows of 64"),
    ],
)
async def test_a_plan_that_breaks_the_rules_ends_the_stream(span, view, cause, workers):
    replica = workers[0].replica
    new = new_sequence(1, [replica.info().tower.feature_token_id] * 4)
    if span:
        new.spans.add(kind=span[0], length=4, data=span[1])
    views = [{"sequence_id": 1, "end": 4, "block_ids": [0]} | view] if view else []
    blocks = [{"counts": [1], "block_ids": [0]}]
    plan = worker_pb2.Plan(
        step_id=1, added=[new], sequence_ids=[1], num_tokens=[4], new_blocks=blocks, views=views
    )
    async with serving(replica) as worker:
        client = await StepClient.connect_when_free(worker.channel)
        await client.call.write(worker_pb2.StepRequest(plan=plan))
        with pytest.raises(grpc.aio.AioRpcError, match=cause):
            await client.call.read()
