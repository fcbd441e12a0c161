"""vLLM's routes that load and unload LoRA adapters."""

from typing import Annotated

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.fronts.http.fields import Body, Unsupported
from tercet_scheduler.fronts.http.parsing import parse
from tercet_scheduler.lora.catalog import Catalog


class LoadLoraAdapterRequest(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None
    is_3d_lora_weight: Annotated[None, Unsupported(False)] = None


class UnloadLoraAdapterRequest(Body):
    lora_name: str
    lora_int_id: Annotated[None, Unsupported()] = None


class AdapterRoutes:
    """Docstrings of the methods describe the routes in /openapi.json. The replies are worded as vLLM's."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    async def load_lora_adapter(self, request: Request) -> Response:
        """Reads a PEFT adapter from within --lora-dir, and answers once requests can name it."""
        body = parse(LoadLoraAdapterRequest, request.state.body)
        await self._catalog.load(
            pb.LoadLoraAdapterRequest(
                lora_name=body.lora_name, lora_path=body.lora_path, load_inplace=body.load_inplace
            )
        )
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def unload_lora_adapter(self, request: Request) -> Response:
        """Takes an adapter's name away. Requests that have begun with it finish with it."""
        body = parse(UnloadLoraAdapterRequest, request.state.body)
        await self._catalog.unload(pb.UnloadLoraAdapterRequest(lora_name=body.lora_name))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
