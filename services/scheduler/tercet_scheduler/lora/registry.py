"""The LoRA adapters that requests can name, and the calls that load and unload them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb
from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.settings import LoraModule, SchedulerSettings
from tercet_scheduler import limits
from tercet_scheduler.core.lora_adapter import Adapter
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import Reason, RequestError, bad_field, quoted
from tercet_scheduler.lora.errors import AdapterError, OutsideError
from tercet_scheduler.lora.folder import Folder
from tercet_scheduler.lora.loading import LoadedAdapter, check_fit, read_adapter
from tercet_scheduler.thread_pool import FairThreadPool

logger = logging.getLogger(__name__)

_MAX_PATH_CHARS = 4096


class _Entry(NamedTuple):
    loaded: LoadedAdapter
    description: pb.LoraAdapter
    parent: str


class AdapterRegistry:
    """Holds the matrices, so a worker that joins later gets the same ones even if the files have changed."""

    def __init__(self, settings: SchedulerSettings, served_model: Callable[[], ServedModel]) -> None:
        self.base_names = settings.base_names
        self.tell_fronts: Callable[[], Awaitable[None]] | None = None  # Awaited after each change.
        self._served_model = served_model
        self._root = _find_root(settings.lora_dir) if settings.lora_dir else None
        self._entries: dict[str, _Entry] = {}
        self._loading = asyncio.Lock()  # One at a time, so that what a load has checked stays true.
        # A read outlasts a caller who gives up, and the next must still wait for it.
        self._reader = FairThreadPool("loading", 1)
        for module in settings.lora_modules:
            self._add_at_start(module, settings.source.download_dir)
        self._unchecked = list(self._entries)

    @property
    def names(self) -> Collection[str]:
        return self._entries.keys()

    def find(self, name: str) -> Adapter:
        """Return an adapter for the engine. It may have been unloaded while its request was tokenized."""
        if name not in self._entries:
            raise RequestError(Reason.NOT_FOUND, f"the adapter {quoted(name)} has been unloaded", "model")
        return self._entries[name].loaded.adapter

    def parent_of(self, name: str) -> str | None:
        return entry.parent if (entry := self._entries.get(name)) else None

    def describe(self, name: str) -> pb.LoraAdapter:
        return self._entries[name].description

    def check_startup_adapters(self) -> None:
        """Check --lora-modules against the model once a worker has joined. A misfit stops the cell."""
        unchecked, self._unchecked = self._unchecked, []
        for name in unchecked:
            fit = self._served_model().lora_limits
            assert fit, "a worker without LoRA has joined"
            try:
                check_fit(self._entries[name].loaded.shapes, fit)
            except AdapterError as error:
                self._entries.clear()  # A request may still come before the scheduler has stopped.
                raise StartupError(f"--lora-modules: {_cannot_load(name, error)}") from None

    async def load(self, request: pb.LoadLoraAdapterRequest) -> pb.LoadLoraAdapterResponse:
        root, name, path = self._require_root(), request.lora_name, request.lora_path
        if not 0 < len(path) <= _MAX_PATH_CHARS or "\0" in path:
            raise bad_field("lora_path", f"must be a path of 1 to {_MAX_PATH_CHARS} characters")
        async with self._loading:
            await self._load(name, Folder(root / path, root), may_replace=request.load_inplace)
        response = pb.LoadLoraAdapterResponse(adapter=self.describe(name))
        await self._announce_change()
        return response

    async def unload(self, request: pb.UnloadLoraAdapterRequest) -> pb.UnloadLoraAdapterResponse:
        self._require_root()
        self._served_model()  # Raises until a worker has joined and --lora-modules has been checked.
        if self._entries.pop(name := request.lora_name, None) is None:
            raise RequestError(Reason.NOT_FOUND, f"no adapter is named {quoted(name)}", "lora_name")
        logger.info("unloaded the adapter %r", name)
        await self._announce_change()
        return pb.UnloadLoraAdapterResponse()

    async def _announce_change(self) -> None:
        """The caller's next request may go to any front."""
        if self.tell_fronts:
            await self.tell_fronts()

    async def _load(self, name: str, folder: Folder, *, may_replace: bool) -> None:
        if problem := self._problem_with(name, may_replace=may_replace):
            raise bad_field("lora_name", problem)
        read = partial(read_adapter, name, folder, self._served_model().lora_limits, self._free_bytes(name))
        try:
            self._add(await self._reader.run(read, 0), None)
        except AdapterError as error:
            reason = Reason.FORBIDDEN if isinstance(error, OutsideError) else Reason.INVALID
            raise RequestError(reason, _cannot_load(name, error), "lora_path") from None

    def _add_at_start(self, module: LoraModule, download_dir: str | None) -> None:
        if problem := self._problem_with(module.name, may_replace=False):
            raise StartupError(f"--lora-modules: an adapter's name {problem}")
        folder = Folder(model_files.fetch_adapter(module.path, download_dir))
        try:
            self._add(
                read_adapter(module.name, folder, None, self._free_bytes(module.name)), module.base_model_name
            )
        except AdapterError as error:
            raise StartupError(f"--lora-modules: {_cannot_load(module.name, error)}") from None

    def _add(self, loaded: LoadedAdapter, parent: str | None) -> None:
        name, lora_rank = loaded.adapter.name, max(each.lora_rank for each in loaded.shapes)
        description = pb.LoraAdapter(name=name, rank=lora_rank, digest=loaded.adapter.digest.hex())
        self._entries[name] = _Entry(loaded, description, parent or self.base_names[0])
        logger.info("loaded the adapter %r, of rank %d", name, lora_rank)

    def _free_bytes(self, name: str) -> int:
        others = (entry.loaded.num_bytes for other, entry in self._entries.items() if other != name)
        return limits.MAX_TOTAL_ADAPTER_BYTES - sum(others)

    def _problem_with(self, name: str, *, may_replace: bool) -> str | None:
        # The metric lists names with commas between.
        if not 0 < len(name) <= limits.MAX_LABEL_CHARS or "," in name or not name.isprintable():
            return f"must be 1 to {limits.MAX_LABEL_CHARS} printable characters, with no comma"
        if name in self.base_names:
            return f"is {name!r}, which names the base model"
        if name in self._entries:
            return None if may_replace else f"is {name!r}, which another adapter has"
        if len(self._entries) == limits.MAX_ADAPTERS:
            return f"would be one more than the limit of {limits.MAX_ADAPTERS} adapters"
        return None

    def _require_root(self) -> Path:
        if self._root is None:
            raise RequestError(
                Reason.FORBIDDEN, "adapters are loaded and unloaded only in a cell that has --lora-dir"
            )
        return self._root


def _find_root(lora_dir: str) -> Path:
    if not (root := Path(lora_dir).expanduser()).is_dir():
        raise StartupError(f"--lora-dir {lora_dir!r} is not a folder")
    return root.resolve()


def _cannot_load(name: str, error: AdapterError) -> str:
    return f"the adapter {name!r} cannot be loaded: {error}"
