"""What a frontend can ask of the cell's adapters, wherever they are held."""

from collections.abc import Collection
from typing import Protocol

from tercet.v1 import inference_pb2 as pb


class Adapters(Protocol):
    base_names: tuple[str, ...]  # Of the model itself.

    @property
    def names(self) -> Collection[str]: ...

    def parent_of(self, name: str) -> str | None:
        """The model that an adapter changes, or None if the name is no adapter's."""

    def describe(self, name: str) -> pb.LoraAdapter: ...

    async def load(self, request: pb.LoadLoraAdapterRequest) -> pb.LoadLoraAdapterResponse: ...

    async def unload(self, request: pb.UnloadLoraAdapterRequest) -> pb.UnloadLoraAdapterResponse: ...
