"""Fake workers that take new weights. Weights are a number, by which the worker counts."""

import asyncio

from tercet.v1 import worker_pb2
from tercet_common import model_files
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder
from tests.support.fake_worker import FakeWorker, worker_info

FIRST = 1  # The weights of --model.


class UpdatableWorker(FakeWorker):
    """`folders` has the weights in each path, and stands for a disk that workers may share."""

    def __init__(self, folders, model=MODEL, **fields):
        tokenizer = model_files.tokenizer_fingerprint(text_folder(model))
        info = worker_info(**{"tokenizer_fingerprint": tokenizer, "takes_new_weights": True} | fields)
        super().__init__(info, lambda sequence: sequence.token_ids[-1] + int(self.info.weights_fingerprint))
        self.folders = folders
        self.is_slow = False  # Its loads do not end.
        self.num_loads = 0
        self.staged = None
        self._loading = None
        self.forget_updates()

    def forget_updates(self):
        self.info.weights_fingerprint = str(FIRST)
        self.info.ClearField("last_update")

    async def restart(self):
        """As a process does, with its original --model."""
        await self.stop()
        self._drop()
        self.forget_updates()
        await self.start(int(self.address.rpartition(":")[2]))

    def take_weights(self, request, outbox):
        match request.WhichOneof("body"):
            case "stage_weights":
                self._drop()
                self._loading = asyncio.create_task(self._load(request.stage_weights, outbox))
            case "switch_weights":
                assert request.switch_weights.fingerprint == self.staged
                self.info.weights_fingerprint = self.staged
                self.info.last_update.CopyFrom(request.switch_weights.update)
                self._drop()
            case "drop_weights":
                self._drop()
            case _:
                return False
        return True

    def _drop(self):
        self.staged = None
        if self._loading:
            self._loading.cancel()

    async def _load(self, stage, outbox):
        self.num_loads += 1
        while self.is_slow:  # noqa: ASYNC110 (set from other threads)
            await asyncio.sleep(0.005)
        answer = worker_pb2.WeightsStaged(load_id=stage.load_id, path=stage.path)
        if stage.path in self.folders:
            answer.fingerprint = self.staged = str(self.folders[stage.path])
        else:
            answer.error, answer.is_outside = "It is not a folder.", stage.path.startswith("..")
        outbox.put_nowait(worker_pb2.StepResponse(weights_staged=answer))
