"""Images and prompt embeddings beside the options that change a model's weights or its mesh."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import LoraModule, ModelSource, WorkerSettings
from tercet_worker.loading import load_replica
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_cell import cell_of
from tests.support.tiny_tokenizers import write_folder
from tests.support.vision_models import assert_is_transformers, chat, photo, vision_checkpoint
from tests.worker.test_families_in_a_cell import InProcess

pytestmark = pytest.mark.slow

PARTS = ["Hello world", photo(40, 24), "One two."]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return vision_checkpoint(tmp_path_factory.mktemp("llava"), "llava")


@pytest.fixture
def worker_of(tmp_path):
    def worker_of(folder, **options):
        limits = {
            "max_num_seqs": 2,
            "max_num_batched_tokens": 8,
            "max_burst_tokens": 1,
            "kv_staging_tokens": 0,
        }
        settings = WorkerSettings(
            source=ModelSource(model=str(folder)), compilation_cache_dir=str(tmp_path), **limits | options
        )
        return InProcess(load_replica(settings))

    return worker_of


def ask(cell, prompt, **options):
    request = pb.GenerateRequest(
        prompts=[prompt], temperature=0, max_tokens=6, logprobs=0, ignore_eos=True, **options
    )
    return cell.stub.Generate(request, timeout=120)


def test_an_adapter_changes_the_language_model_and_shares_the_images_features(llava, worker_of, tmp_path):
    import peft
    from transformers import AutoModelForMultimodalLM

    config = peft.LoraConfig(r=4, target_modules=r".*language_model.*\.(v|up)_proj", init_lora_weights=False)
    tuned = peft.get_peft_model(AutoModelForMultimodalLM.from_pretrained(llava, dtype="float32"), config)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    tuned.merge_and_unload().save_pretrained(merged := shutil.copytree(llava, tmp_path / "merged"))

    worker = worker_of(llava, dtype="float32", enable_lora=True)
    with cell_of(
        [worker], model=str(llava), lora_modules=(LoraModule(name="tuned", path=str(adapter)),)
    ) as cell:
        assert_is_transformers(ask(cell, chat(*PARTS)), llava, PARTS)
        assert_is_transformers(ask(cell, chat(*PARTS), model="tuned"), merged, PARTS)
        assert cell.metric("tercet_image_views_encoded_total") == 1


@pytest.mark.parametrize(
    "options", [{"quantization": "int8"}, {"load_format": "dummy"}], ids=["int8", "dummy"]
)
def test_the_image_reaches_a_model_with_other_weights(options, llava, worker_of):
    with cell_of([worker_of(llava, **options)], model=str(llava)) as cell:
        first, again, other = (ask(cell, chat(photo(40, 24, seed))).choices for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize("model_type", ["llava", "qwen3_vl"])
def test_a_model_that_gives_eagle3_its_hidden_states_takes_images(model_type, worker_of, tmp_path_factory):
    folder = vision_checkpoint(tmp_path_factory.mktemp(model_type), model_type, num_hidden_layers=4)
    with cell_of([worker_of(folder, dtype="float32", speculative="eagle3")], model=str(folder)) as cell:
        assert_is_transformers(ask(cell, chat(*PARTS)), folder, PARTS)


def test_a_text_models_own_embeddings_stand_for_its_tokens_on_two_ranks(worker_of, tmp_path):
    folder = tmp_path / "llama"
    folder.mkdir()
    tiny_checkpoint(folder, "llama", vocab_size=write_folder(folder).get_vocab_size())
    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].float().numpy()
    prompts = [list(range(start, start + 19)) for start in (5, 40, 90)]
    rows = [
        pb.Prompt(prompt_embeds={"data": table[each].tobytes(), "dtype": "EMBEDS_DTYPE_FLOAT32", "width": 64})
        for each in prompts
    ]
    worker = worker_of(folder, dtype="float32", enable_prompt_embeds=True, data_parallel_size=2)
    with cell_of([worker], model=str(folder)) as cell, ThreadPoolExecutor() as clients:
        expected = [ask(cell, pb.Prompt(token_ids={"ids": each})).choices[0].logprobs for each in prompts]
        assert [reply.choices[0].logprobs for reply in clients.map(ask, [cell] * len(rows), rows)] == expected
