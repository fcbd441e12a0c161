"""After an update, a prefill and a decode worker give the tokens and logprobs of a fresh cell."""

import os
import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import LoraModule, ModelSource, WorkerSettings
from tercet_runtime import compilation_counter
from tercet_worker.loading import load_replica
from tests.support.checkpoints import tiny_checkpoint
from tests.support.endpoints import wait_until
from tests.support.haste import one_torch_thread  # noqa: F401
from tests.support.peft_adapters import PeftAdapters
from tests.support.processes import START_SECONDS, tercet
from tests.support.tiny_tokenizers import write_folder
from tests.weight_updates.conftest import num_live, refusal, trainers_cell
from tests.worker.test_families_in_a_cell import InProcess

pytestmark = pytest.mark.slow

PROMPTS = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (50, 33)]
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 4, "kv_cache_tokens": 2048, "dtype": "float32"}


class Killable(ExitStack):
    """A worker's own process."""

    errors = ()

    def __init__(self, *arguments):
        super().__init__()
        self._arguments = arguments
        self._begin(0)

    def kill_and_restart(self):
        self.close()
        self._begin(self.address.rpartition(":")[2])

    async def start(self):
        pass

    stop = start

    def _begin(self, port):
        self.command = self.enter_context(tercet("worker", *self._arguments, f"--grpc-port={port}"))
        self.address = self.command.wait_for(r"127\.0\.0\.1:\d+")[0]


def generate(cell, prompt, max_tokens=12, model=None):
    options = {"temperature": 1, "seed": 5, "ignore_eos": True, "logprobs": 2, "model": model}
    return cell.client.generate(prompt, max_tokens=max_tokens, **options)


def test_under_load_and_when_a_worker_is_killed(tmp_path, threads):
    # The cell starts from bfloat16, and the trainer saves float32.
    for seed, (name, dtype) in enumerate([("first", "bfloat16"), ("second", "float32")]):
        (folder := tmp_path / name).mkdir()
        sizes = {"vocab_size": write_folder(folder).get_vocab_size(), "max_position_embeddings": 1024}
        tiny_checkpoint(folder, "llama", dtype=dtype, seed=seed, num_hidden_layers=1, **sizes)
    os.truncate(shutil.copytree(folder, tmp_path / "truncated") / "model.safetensors", 50_000)
    model = str(tmp_path / "first")
    settings = SIZES | {"weights_dir": str(tmp_path), "compilation_cache_dir": str(tmp_path / "compiled")}

    def worker_of(name, **changes):
        source = ModelSource(model=str(tmp_path / name))
        return InProcess(load_replica(WorkerSettings(source=source, **settings | changes)))

    prefill, expected = worker_of("first", role="prefill"), {}
    for fresh in (prefill, worker_of("second", weights_dir=None)):
        with trainers_cell([fresh], model=model) as cell:
            replies = [generate(cell, prompt) for prompt in PROMPTS]
            expected[replies[0].weight_version] = [reply.choices for reply in replies]
    old, new = expected
    assert expected[old] != expected[new]

    def keep_asking(index):
        while not stop.is_set():
            reply = generate(cell, PROMPTS[index])
            assert reply.choices == expected[reply.weight_version][index]

    stop, compilations = threading.Event(), compilation_counter.count()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with Killable(model, "--role=decode", *flags) as decode:
        decode.command.wait_for("Ready")
        with trainers_cell([prefill, decode], model=model, min_handover_tokens=1) as cell:
            clients = [threads.submit(keep_asking, index) for index in range(len(PROMPTS))]
            try:
                assert "Cannot read" in refusal(cell.client.update_weights_from_disk, "truncated").message
                stream = cell.client.stream_generate(PROMPTS[0], max_tokens=900, ignore_eos=True, logprobs=0)
                assert next(stream).weight_version == old
                update = threads.submit(cell.client.update_weights_from_disk, "second")
                wait_until(
                    lambda: update.done() or cell.status().weight_update_state > pb.WEIGHT_UPDATE_STATE_IDLE
                )
                decode.kill_and_restart()
                assert update.result().weight_version == new
            finally:
                stop.set()
            for client in clients:
                client.result()

            wait_until(lambda: num_live(cell) == 2, START_SECONDS)
            for name, version in [(None, new), ("first", old)]:
                if name:
                    cell.client.update_weights_from_disk(name)
                handovers = cell.metric("tercet_handovers_total")
                assert [generate(cell, prompt).choices for prompt in PROMPTS] == expected[version]
                assert cell.metric("tercet_handovers_total") == handovers + len(PROMPTS)
            cell.wait_idle()
        assert "Importing vLLM" not in decode.command.output
    assert compilation_counter.count() == compilations


def test_an_adapter_in_use_stays_on_top_of_the_new_weights(tmp_path):
    for seed, name in enumerate(["first", "second"]):
        (folder := tmp_path / name).mkdir()
        vocab_size = write_folder(folder).get_vocab_size()
        tiny_checkpoint(folder, "llama", seed=seed, num_hidden_layers=1, vocab_size=vocab_size)
    adapter = PeftAdapters(folder, tmp_path / "adapters", {"tuned": {"r": 4}}).folders["tuned"]

    def cell_on(name):
        model = str(tmp_path / name)
        settings = SIZES | {"enable_lora": True, "weights_dir": str(tmp_path)}
        worker = InProcess(load_replica(WorkerSettings(source=ModelSource(model=model), **settings)))
        return trainers_cell(
            [worker], model=model, lora_modules=(LoraModule(name="tuned", path=str(adapter)),)
        )

    def with_and_without(cell):
        return [generate(cell, PROMPTS[0], model=model).choices for model in ("tuned", None)]

    with cell_on("second") as fresh:
        expected = with_and_without(fresh)
    assert expected[0] != expected[1]
    with cell_on("first") as cell:
        assert with_and_without(cell)[0] != expected[0]
        cell.client.update_weights_from_disk("second")
        assert with_and_without(cell) == expected
