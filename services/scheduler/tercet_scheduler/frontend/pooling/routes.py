"""The handler of each pooling route."""

from collections.abc import Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from tercet_scheduler import memory_estimates
from tercet_scheduler.errors import RequestError
from tercet_scheduler.frontend.http.body_reader import BodyReader
from tercet_scheduler.frontend.http.budget_middleware import reservation_of
from tercet_scheduler.frontend.http.error_responder import mark_recorded
from tercet_scheduler.frontend.http.field_names import FieldPaths, with_http_names
from tercet_scheduler.frontend.http.request_id import request_id_headers
from tercet_scheduler.frontend.pooling import replies, requests
from tercet_scheduler.input_processing.pooling.requests import PoolingRequest
from tercet_scheduler.memory_budget import Use
from tercet_scheduler.output_processing.pooling_result import PoolingResult
from tercet_scheduler.pooling_handler import PoolingHandler


class PoolingRoutes:
    """Docstrings of the public methods describe the routes in /openapi.json."""

    def __init__(self, handler: PoolingHandler, reader: BodyReader) -> None:
        self._handler = handler
        self._read = reader.read

    async def embeddings(self, request: Request) -> Response:
        """Gives a vector for each input. It needs an embedding model."""
        proto, kept = await self._read(
            request,
            requests.EmbeddingRequest,
            lambda body: (body.to_proto(), (body.renamed_fields(), body.encoding_format)),
        )
        names, encoding = kept
        write = partial(replies.write_embeddings, as_base64=encoding == "base64")
        return await self._answer(request, proto, names, write)

    async def classify(self, request: Request) -> Response:
        """Gives each input's score for each label. It needs a classifier."""
        proto, names = await self._read(
            request, requests.ClassificationRequest, lambda body: (body.to_proto(), body.renamed_fields())
        )
        return await self._answer(request, proto, names, replies.write_classifications)

    async def score(self, request: Request) -> Response:
        """Scores each document against its query. It needs a reranker or an embedding model."""
        proto, names = await self._read(
            request, requests.ScoreRequest, lambda body: (body.to_proto(), body.renamed_fields())
        )
        return await self._answer(request, proto, names, replies.write_scores)

    async def rerank(self, request: Request) -> Response:
        """Sorts documents by their relevance to a query. It needs a reranker or an embedding model."""
        proto, returns_documents = await self._read(
            request,
            requests.RerankRequest,
            lambda body: (body.to_proto(), body.return_documents is not False),
        )
        if returns_documents:
            reservation_of(request).hold(Use.HISTORY, memory_estimates.of_whole_reply(proto))
        documents = proto.documents if returns_documents else ()
        write = partial(replies.write_ranking, top_n=proto.top_n, documents=documents)
        return await self._answer(request, proto, {}, write)

    async def _answer(
        self,
        request: Request,
        proto: PoolingRequest,
        names: FieldPaths,
        write: Callable[[PoolingResult], bytes],
    ) -> Response:
        def respond(result: PoolingResult) -> Response:
            response = Response(write(result), media_type="application/json")
            response.raw_headers += request_id_headers(result.summary.request_id)
            return response

        proto.options.request_id = request.headers.get("x-request-id", proto.options.request_id)
        mark_recorded(request.scope)
        try:
            return await self._handler.pool(proto, respond, reservation_of(request), request.headers)
        except RequestError as error:
            raise with_http_names(error, names) from None
