"""The handler of each HTTP route."""

import asyncio
import uuid
from collections.abc import Awaitable
from importlib import metadata
from typing import cast

import orjson
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import memory_estimates
from tercet_scheduler.errors import Reason, RequestError, bad_field, quoted
from tercet_scheduler.frontend.anthropic.reply_types import TokenCount
from tercet_scheduler.frontend.anthropic.request import MessageOptions, MessagesRequest
from tercet_scheduler.frontend.anthropic.writer import MessageWriter
from tercet_scheduler.frontend.cell_client import CellClient
from tercet_scheduler.frontend.http.admin_routes import AdminRoutes
from tercet_scheduler.frontend.http.body_reader import BodyReader
from tercet_scheduler.frontend.http.budget_middleware import reservation_of
from tercet_scheduler.frontend.http.error_responder import mark_recorded
from tercet_scheduler.frontend.http.field_names import FieldPaths, with_http_names
from tercet_scheduler.frontend.http.generation_response import GenerationResponse
from tercet_scheduler.frontend.http.rendered_requests import describe_prompts
from tercet_scheduler.frontend.openai import reply_types, requests
from tercet_scheduler.frontend.openai.reply_writers import ChatWriter, CompletionWriter
from tercet_scheduler.frontend.pooling.routes import PoolingRoutes
from tercet_scheduler.frontend.responses.reply_types import DeletedResponse
from tercet_scheduler.frontend.responses.request import ResponseOptions, ResponsesRequest
from tercet_scheduler.frontend.responses.tenant_responses import TenantResponses
from tercet_scheduler.frontend.responses.writer import ResponsesWriter
from tercet_scheduler.memory_budget import Use
from tercet_scheduler.output_processing.generation import Generation
from tercet_scheduler.request_handler import RequestHandler

_INLINE_RENDERED_TOKENS = 32 * 1024


class Routes:
    """Docstrings of the public methods describe the routes in /openapi.json."""

    def __init__(self, handler: RequestHandler, cell: CellClient, *, stores_responses: bool) -> None:
        self._handler = handler
        self._cell = cell
        self._stores_responses = stores_responses
        self._version = metadata.version("tercet")
        reader = BodyReader()
        self._read = reader.read
        self.pooling = PoolingRoutes(handler.pooling, reader)
        self.admin = AdminRoutes(handler.admin, cell.status, reader)

    async def completions(self, request: Request) -> Response:
        """Continues one prompt or several."""
        return await self._complete(request, requests.CompletionRequest)

    async def chat_completions(self, request: Request) -> Response:
        """Writes the assistant's next message."""
        return await self._complete(request, requests.ChatRequest)

    async def invocations(self, request: Request) -> Response:
        """SageMaker's route: chat if the body has `messages`, and otherwise completions."""
        return await self._complete(request, cast(type[requests.GenerationBody], requests.InvocationRequest))

    async def create_response(self, request: Request) -> Response:
        """Writes the assistant's next items, in OpenAI's Responses API."""
        proto, options = await self._read_response(request)
        generation = await self._start(request, proto, options.renamed)
        writer = ResponsesWriter(generation, options, self._stored(request))
        return GenerationResponse(generation, writer, options.renamed, stream=options.stream)

    async def get_response(self, request: Request) -> Response:
        """Gives a stored response again."""
        if request.query_params.get("stream", "false") != "false":
            raise bad_field("stream", "is not supported for a stored response")
        reservation = reservation_of(request)
        body = await self._stored(request).get_body(request.path_params["id"], "id")
        reservation.hold(Use.HISTORY, len(body))  # The store may drop it while a slow client reads.
        return Response(body, media_type="application/json")

    async def delete_response(self, request: Request) -> Response:
        """Removes a response from the store."""
        response_id = request.path_params["id"]
        await self._stored(request).delete(response_id, "id")
        return _json(DeletedResponse(id=response_id, object="response", deleted=True))

    async def create_message(self, request: Request) -> Response:
        """Writes the assistant's next message, in Anthropic's Messages API."""
        proto, options = await self._read_message(request)
        generation = await self._start(request, proto, options.renamed)
        writer = MessageWriter(generation, options)
        return GenerationResponse(generation, writer, options.renamed, stream=options.stream)

    async def render_completions(self, request: Request) -> Response:
        """Gives the token ids that /v1/completions would run with, for each prompt."""
        return await self._render_completion(request, requests.CompletionRequest)

    async def render_chat(self, request: Request) -> Response:
        """Gives the token ids that /v1/chat/completions would run with."""
        return await self._render_completion(request, requests.ChatRequest)

    async def render_response(self, request: Request) -> Response:
        """Gives the token ids that /v1/responses would run with."""
        proto, options = await self._read_response(request)
        return await self._render(request, proto, options.renamed, stream=options.stream)

    async def render_message(self, request: Request) -> Response:
        """Gives the token ids that /v1/messages would run with."""
        proto, options = await self._read_message(request)
        return await self._render(request, proto, options.renamed, stream=options.stream)

    async def count_tokens(self, request: Request) -> Response:
        """Counts the tokens of the prompt that /v1/messages would run for the same body."""
        proto, names = await self._read(
            request, MessagesRequest, lambda body: (body.to_tokenize_proto(), body.renamed_fields())
        )
        response = await _with_http_field_names(names, self._handler.tokenize(proto, reservation_of(request)))
        return _json(TokenCount(input_tokens=len(response.token_ids)))

    async def tokenize(self, request: Request) -> Response:
        """Gives the token ids of a prompt or a conversation."""
        proto, names = await self._read(
            request, requests.TokenizeRequest, lambda body: (body.to_proto(), body.renamed_fields())
        )
        response = await _with_http_field_names(names, self._handler.tokenize(proto, reservation_of(request)))
        reservation_of(request).hold(Use.REPLY, memory_estimates.of_whole_reply(response))
        return _json(
            reply_types.Tokenized(
                count=len(response.token_ids),
                max_model_len=response.max_model_len,
                tokens=list(response.token_ids),
                token_strs=list(response.token_strs) if proto.return_token_strs else None,
            )
        )

    async def detokenize(self, request: Request) -> Response:
        """Gives the text of token ids."""
        proto, names = await self._read(
            request, requests.DetokenizeRequest, lambda body: (body.to_proto(), body.renamed_fields())
        )
        reservation = reservation_of(request)
        response = await _with_http_field_names(names, self._handler.detokenize(proto, reservation.tenant))
        reservation.hold(Use.REPLY, memory_estimates.of_whole_reply(response))
        return _json(reply_types.Detokenized(prompt=response.text))

    async def tokenizer_info(self) -> Response:
        """Gives the tokenizer's settings and the chat template, with --enable-tokenizer-info-endpoint."""
        if (info := self._handler.tokenizer_info) is None:
            raise HTTPException(404, "Not served without --enable-tokenizer-info-endpoint")
        return Response(info, media_type="application/json")

    async def load_lora_adapter(self, request: Request) -> Response:
        """Reads a PEFT adapter from within --lora-dir, and answers once requests can name it."""
        proto, _ = await self._read(
            request, requests.LoadLoraAdapterRequest, lambda body: (body.to_proto(), None)
        )
        await self._handler.adapters.load(proto)
        return _vllm_success_text(proto.lora_name, "added")

    async def unload_lora_adapter(self, request: Request) -> Response:
        """Takes an adapter's name away. Requests that have begun with it finish with it."""
        proto, _ = await self._read(
            request, requests.UnloadLoraAdapterRequest, lambda body: (body.to_proto(), None)
        )
        await self._handler.adapters.unload(proto)
        return _vllm_success_text(proto.lora_name, "removed")

    async def models(self) -> Response:
        """Lists the names that requests may use."""
        names = [*self._handler.served_model_names, *self._handler.adapters.names]
        return _json(reply_types.ModelList(object="list", data=self._cards(names)))

    async def model(self, request: Request) -> Response:
        """Describes one served name."""
        name = request.path_params["id"]
        if name not in self._handler.served_model_names and name not in self._handler.adapters.names:
            raise RequestError(Reason.NOT_FOUND, f"model {quoted(name)} does not exist here", "model")
        return _json(self._cards([name])[0])

    async def health(self) -> Response:
        """200 only while a request can be served."""
        if not self._cell.is_ready:
            raise RequestError(Reason.UNAVAILABLE, "no worker is live, or the cell is shutting down")
        return Response()

    async def livez(self) -> Response:
        """200 while the scheduler answers, with or without workers."""
        return Response()

    async def version(self) -> Response:
        """Gives Tercet's version."""
        return _json(reply_types.Version(version=self._version))

    async def metrics(self) -> Response:
        """The cell's metrics, in Prometheus's text format."""
        text = await self._cell.metrics()
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def _complete(self, request: Request, model: type[requests.GenerationBody]) -> Response:
        proto, kept = await self._read(
            request, model, lambda body: (body.to_proto(), (body.renamed_fields(), body.reply_options()))
        )
        names, options = kept
        generation = await self._start(request, proto, names)
        writer = (ChatWriter if options.is_chat else CompletionWriter)(
            generation, options, has_metrics=self._handler.has_reply_metrics
        )
        return GenerationResponse(generation, writer, names, stream=options.stream)

    async def _start(self, request: Request, proto: pb.GenerateRequest, names: FieldPaths) -> Generation:
        proto.request_id = request.headers.get("x-request-id", proto.request_id)
        mark_recorded(request.scope)
        starting = self._handler.generate(proto, reservation_of(request), request.headers)
        return await _with_http_field_names(names, starting)

    async def _render_completion(self, request: Request, model: type[requests.GenerationBody]) -> Response:
        proto, kept = await self._read(
            request, model, lambda body: (body.to_proto(), (body.renamed_fields(), body.reply_options()))
        )
        names, options = kept
        return await self._render(request, proto, names, stream=options.stream, is_list=not options.is_chat)

    async def _render(
        self,
        request: Request,
        proto: pb.GenerateRequest,
        names: FieldPaths,
        *,
        stream: bool,
        is_list: bool = False,
    ) -> Response:
        proto.request_id = request.headers.get("x-request-id", proto.request_id) or uuid.uuid4().hex
        prepared = await _with_http_field_names(names, self._handler.render(proto, reservation_of(request)))

        def write() -> Response:
            replies = describe_prompts(proto, prepared, stream=stream)
            return _json(replies if is_list else replies[0])

        has_images = any(each.spans for each in prepared.prompts)  # Their files must be hashed.
        is_large = (
            has_images or sum(len(each.token_ids) for each in prepared.prompts) > _INLINE_RENDERED_TOKENS
        )
        return await asyncio.to_thread(write) if is_large else write()

    async def _read_response(self, request: Request) -> tuple[pb.GenerateRequest, ResponseOptions]:
        stored = self._stored(request)
        proto, options = await self._read(request, ResponsesRequest, lambda body: body.convert(stored))
        reservation_of(request).hold(Use.HISTORY, options.num_bytes)
        self._cap_max_tokens(proto)
        return proto, options

    async def _read_message(self, request: Request) -> tuple[pb.GenerateRequest, MessageOptions]:
        proto, options = await self._read(
            request, MessagesRequest, lambda body: (body.to_proto(), body.reply_options())
        )
        self._cap_max_tokens(proto)
        return proto, options

    def _stored(self, request: Request) -> TenantResponses:
        return TenantResponses(self._cell, reservation_of(request).tenant, is_enabled=self._stores_responses)

    def _cap_max_tokens(self, proto: pb.GenerateRequest) -> None:
        """Agents ask for as many tokens as a hosted model may write, which can be past the whole context."""
        if (model := self._handler.model) and proto.max_tokens > model.max_sequence_len:
            proto.max_tokens = model.max_sequence_len

    def _cards(self, names: list[str]) -> list[reply_types.Model]:
        model = self._handler.model
        return [
            reply_types.Model(
                id=name,
                object="model",
                created=self._cell.started,
                owned_by="tercet",
                root=self._handler.served_model_names[0],
                parent=self._handler.adapters.parent_of(name),
                max_model_len=model.max_sequence_len if model else None,
                task=model.task if model else None,
            )
            for name in names
        ]


async def _with_http_field_names[T](names: FieldPaths, answer: Awaitable[T]) -> T:
    try:
        return await answer
    except RequestError as error:
        raise with_http_names(error, names) from None


def _json(reply: object) -> Response:
    return Response(orjson.dumps(reply), media_type="application/json")


def _vllm_success_text(lora_name: str, change: str) -> Response:
    return PlainTextResponse(f"Success: LoRA adapter '{lora_name}' {change} successfully.")
