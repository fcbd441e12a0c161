"""The table of HTTP routes, and the OpenAPI document that is generated from it."""

import importlib.metadata
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.frontend.anthropic import reply_types as anthropic_types
from tercet_scheduler.frontend.anthropic.request import MessagesRequest
from tercet_scheduler.frontend.http import admin_routes
from tercet_scheduler.frontend.http.body_fields import Body
from tercet_scheduler.frontend.http.budget_middleware import BudgetMiddleware
from tercet_scheduler.frontend.http.error_responder import ErrorResponder, route_of
from tercet_scheduler.frontend.http.errors import INTERNAL_ERROR, HttpError
from tercet_scheduler.frontend.http.rendered_requests import RenderedRequest
from tercet_scheduler.frontend.http.routes import Routes
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.frontend.openai import reply_types, requests
from tercet_scheduler.frontend.pooling import replies
from tercet_scheduler.frontend.pooling import requests as pooling_requests
from tercet_scheduler.frontend.responses import reply_types as responses_types
from tercet_scheduler.frontend.responses.request import ResponsesRequest
from tercet_scheduler.memory_budget import MemoryBudget

_SCHEMA_REF = "#/components/schemas/{model}"
_ID_PARAMETER = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
_TEXT: dict[str, Any] = {"content": {"text/plain": {}}}
_FAILURES = {
    400: "The request is at fault; the error names the field.",
    403: "The call is not allowed here, with that key, or for that path.",
    404: "The model is not served here, or the response is not stored.",
    408: "The headers or the body took too long to arrive.",
    413: "The body is too large.",
    429: "The queue or the memory for clients is full.",
    500: "One worker after another died while it ran the request, or the server failed.",
    503: "No worker can take the request, or the cell is paused or shutting down.",
}


def create_app(
    routes: Routes,
    budget: MemoryBudget,
    connections: ConnectionTracker,
    errors: ErrorResponder,
    upload_seconds: float,
) -> FastAPI:
    app = FastAPI(
        title="Tercet",
        version=importlib.metadata.version("tercet"),
        docs_url=None,  # FastAPI's pages load scripts from elsewhere. frontend/page serves /docs.
        redoc_url=None,
        redirect_slashes=False,
        default_response_class=Response,
        generate_unique_id_function=lambda route: route.name,
    )
    bodies: list[type[Body]] = []
    handlers: list[Callable[..., Any]] = []

    def without_body(
        method: str, path: str, handler: Callable[..., Any], reply: dict[str, Any], *failures: int
    ) -> None:
        # A parameter that FastAPI knew of would add a 422 to the document, which is never sent.
        extra = {"parameters": [_ID_PARAMETER]} if "{id" in path else None
        app.add_api_route(
            path, handler, methods=[method], responses=_responses(reply, failures), openapi_extra=extra
        )

    get, delete = partial(without_body, "GET"), partial(without_body, "DELETE")

    def post(
        path: str,
        handler: Callable[..., Any],
        body: type[Body],
        reply: dict[str, Any],
        *,
        is_admin: bool = False,
        error: type = reply_types.ErrorReply,
    ) -> None:
        # Handlers parse their own bodies, within limits, so FastAPI has to be told what those are.
        has_twin = handler in handlers  # OpenAPI wants another id for each of its paths.
        name = handler.__name__ + path.replace("/", "_") if has_twin else None
        bodies.append(body)
        handlers.append(handler)
        content = {"application/json": {"schema": {"$ref": _SCHEMA_REF.format(model=body.__name__)}}}
        extra = {"requestBody": {"required": True, "content": content}}
        failures = tuple(status for status in _FAILURES if is_admin or status != 403)
        app.post(path, name=name, responses=_responses(reply, failures, error), openapi_extra=extra)(handler)

    completion = _streamable(reply_types.Completion, "`[DONE]`")
    chat = _streamable(reply_types.ChatCompletion, "`[DONE]`")
    post("/v1/completions", routes.completions, requests.CompletionRequest, completion)
    post("/v1/chat/completions", routes.chat_completions, requests.ChatRequest, chat)
    either = _streamable(reply_types.Completion | reply_types.ChatCompletion, "`[DONE]`")
    post("/invocations", routes.invocations, requests.ChatRequest, either)  # Or a completion's body.
    response = _streamable(responses_types.Response, "`response.completed` or `response.incomplete`")
    post("/v1/responses", routes.create_response, ResponsesRequest, response)
    get("/v1/responses/{id}", routes.get_response, {"model": responses_types.Response}, 400, 404, 429)
    delete("/v1/responses/{id}", routes.delete_response, {"model": responses_types.DeletedResponse}, 404, 429)
    anthropic = partial(post, body=MessagesRequest, error=anthropic_types.AnthropicErrorReply)
    message = _streamable(anthropic_types.AnthropicMessage, "`message_stop`")
    anthropic("/v1/messages", routes.create_message, reply=message)
    anthropic("/v1/messages/count_tokens", routes.count_tokens, reply={"model": anthropic_types.TokenCount})
    rendered = {"model": RenderedRequest}
    each_rendered = {"model": list[RenderedRequest]}
    post("/v1/completions/render", routes.render_completions, requests.CompletionRequest, each_rendered)
    post("/v1/chat/completions/render", routes.render_chat, requests.ChatRequest, rendered)
    post("/v1/responses/render", routes.render_response, ResponsesRequest, rendered)
    anthropic("/v1/messages/render", routes.render_message, reply=rendered)
    pooling = routes.pooling
    post(
        "/v1/embeddings",
        pooling.embeddings,
        pooling_requests.EmbeddingRequest,
        {"model": replies.EmbeddingList},
    )
    for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
        post(path, pooling.rerank, pooling_requests.RerankRequest, {"model": replies.Ranking})
    for path in ("/score", "/v1/score"):
        post(path, pooling.score, pooling_requests.ScoreRequest, {"model": replies.ScoreList})
    classes = {"model": replies.ClassificationList}
    post("/classify", pooling.classify, pooling_requests.ClassificationRequest, classes)
    post("/tokenize", routes.tokenize, requests.TokenizeRequest, {"model": reply_types.Tokenized})
    post("/detokenize", routes.detokenize, requests.DetokenizeRequest, {"model": reply_types.Detokenized})
    get("/tokenizer_info", routes.tokenizer_info, {"model": reply_types.TokenizerInfo}, 404)
    admin = partial(post, reply=_TEXT, is_admin=True)
    admin("/v1/load_lora_adapter", routes.load_lora_adapter, requests.LoadLoraAdapterRequest)
    admin("/v1/unload_lora_adapter", routes.unload_lora_adapter, requests.UnloadLoraAdapterRequest)
    trainer, updated = routes.admin, admin_routes.WeightsUpdated
    update = partial(post, body=admin_routes.UpdateWeightsRequest, is_admin=True, error=updated)
    update(admin_routes.UPDATE_PATH, trainer.update_weights_from_disk, reply={"model": updated})
    without_body("POST", "/pause", trainer.pause, {"model": admin_routes.PauseChanged}, 400, 403)
    without_body("POST", "/resume", trainer.resume, {"model": admin_routes.PauseChanged}, 403)
    without_body(
        "POST", "/reset_prefix_cache", trainer.reset_prefix_cache, {"model": admin_routes.CacheReset}, 403
    )
    get("/is_paused", trainer.is_paused, {"model": admin_routes.PauseState}, 403)
    get("/weight_info", trainer.weight_info, {"model": admin_routes.WeightInfo}, 403)
    for path in admin_routes.GPU_TRANSFER_PATHS:
        app.add_route(path, trainer.refuse_gpu_transfer, ["POST"], include_in_schema=False)
    get("/v1/models", routes.models, {"model": reply_types.ModelList})
    get("/v1/models/{id:path}", routes.model, {"model": reply_types.Model}, 404)
    get("/health", routes.health, {}, 503)
    get("/livez", routes.livez, {})
    for method in ("GET", "POST"):
        answers = _responses({}, (503,))
        app.add_api_route(
            "/ping", routes.health, methods=[method], name=f"ping_{method.lower()}", responses=answers
        )
    get("/version", routes.version, {"model": reply_types.Version})
    get("/metrics", routes.metrics, _TEXT)

    _, schemas = models_json_schema(
        [(body, "validation") for body in dict.fromkeys(bodies)], ref_template=_SCHEMA_REF
    )
    components = app.openapi()["components"]["schemas"]
    assert components.keys().isdisjoint(schemas["$defs"]), "a body and a reply have a type of the same name"
    components.update(schemas["$defs"])

    async def answer_failure(request: Request, error: Exception) -> Response:
        return errors.response(request.scope, _http_error(request, error))

    app.add_middleware(BudgetMiddleware, budget, connections, errors, upload_seconds)
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, answer_failure)
    return app


def _streamable(model: object, last_event: str) -> dict[str, Any]:
    description = f"The reply or, with `stream`, its events. A complete stream ends with {last_event}."
    return {"model": model, "description": description, "content": {"text/event-stream": {}}}


def _responses(
    reply: dict[str, Any], failures: tuple[int, ...], error: type = reply_types.ErrorReply
) -> dict[int | str, dict[str, Any]]:
    return {200: reply, **{status: {"model": error, "description": _FAILURES[status]} for status in failures}}


def _http_error(request: Request, error: Exception) -> HttpError:
    if isinstance(error, RequestError):
        return HttpError.of(error)
    if isinstance(error, HTTPException):  # No route has the path, or none has it with this method.
        reason = Reason.NOT_FOUND if error.status_code == 404 else Reason.INVALID
        message = f"{error.detail}: {route_of(request.scope)}"
        return HttpError(reason, error.status_code, message, headers=error.headers or {})
    return INTERNAL_ERROR  # Starlette raises it again, for the log.
