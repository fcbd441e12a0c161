"""The route that feeds the page's live view. It needs the API key, and is no part of the public API."""

import orjson
from google.protobuf.json_format import MessageToDict
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from tercet_scheduler.frontend.cell_client import CellClient

# The counters that the view shows and GetStatus lacks. Each is the metric `tercet_NAME_total`.
_COUNTERS = (
    "prompt_tokens",
    "cached_tokens",
    "preemptions",
    "migrations",
    "handovers",
    "kv_transfer_bytes",
    "kv_transfer_seconds",
    "kv_transfer_failures",
)


def add_status_route(app: Starlette, cell: CellClient) -> None:
    async def page_status(request: Request) -> Response:
        report = MessageToDict(
            await cell.status(), always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        totals = await cell.totals()
        counters = {name: totals[name] for name in _COUNTERS}
        headers = {"cache-control": "no-store"}
        return Response(orjson.dumps(report | counters), headers=headers, media_type="application/json")

    app.add_route("/page/status", page_status, include_in_schema=False)
