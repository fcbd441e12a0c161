"""Implements tercet.v1.FrontService: lets fronts join the scheduler."""

import asyncio
import itertools
import logging
from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tercet.v1 import front_pb2
from tercet_common.cell_credentials import CellCredentials
from tercet_common.lifecycle import role_auth_interceptor
from tercet_common.rpc import UNLIMITED, RpcServer
from tercet_scheduler.link.accounts import Accounts
from tercet_scheduler.link.call_answers import CallAnswers
from tercet_scheduler.link.front_registry import FrontRegistry, JoinedFront
from tercet_scheduler.link.front_session import FrontSession
from tercet_scheduler.link.identity import differences
from tercet_scheduler.link.link_end import SERVICE_NAME, LinkError

logger = logging.getLogger(__name__)

type _Context = grpc.aio.ServicerContext[Any, Any]

_MAX_NAME_CHARS = 255


class FrontServer:
    def __init__(
        self,
        fronts: FrontRegistry,
        answers: CallAnswers,
        accounts: Accounts,
        identity: Mapping[str, str],
        timeout: float,
    ) -> None:
        self._fronts, self._answers, self._accounts = fronts, answers, accounts
        self._identity = identity
        self._timeout = timeout
        self._numbers = itertools.count(1)
        self._last_refusal = ""  # A refused front tries again each second.

    def bind(self, host: str, port: int, credentials: CellCredentials, *, for_own: bool) -> RpcServer:
        """Bind a server for fronts. It is `for_own` if only those that the scheduler starts know its key."""
        rpc = RpcServer(
            host,
            port,
            [SERVICE_NAME],
            max_request_bytes=UNLIMITED,  # The memory budget bounds them.
            auth_interceptor=role_auth_interceptor("scheduler", credentials, caller="front"),
            certificates=credentials.certificates,
            port_flag="--front-port",
        )

        async def join(requests: object, context: _Context) -> None:
            await self._join(context, is_own=for_own)

        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Join": grpc.stream_stream_rpc_method_handler(join)
        }
        rpc.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
        return rpc

    async def _join(self, context: _Context, *, is_own: bool) -> None:
        hello = await self._read_hello(context)
        host_name = hello.host_name[:_MAX_NAME_CHARS]
        name = f"{hello.pid} on {host_name}"
        if problem := differences(hello.identity, self._identity):
            if problem != self._last_refusal:
                logger.warning("front %s cannot join: %s", name, problem)
            self._last_refusal = problem
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
        if self._fronts.is_closing:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is shutting down")
        on_synced = self._fronts.changes.notify
        session = FrontSession(
            context, next(self._numbers), self._timeout, self._answers, self._accounts, on_synced
        )
        front, cause = JoinedFront(session, host_name, hello.pid, is_own), "its connection ended"
        welcome = front_pb2.FrontWelcome(timeout_seconds=self._timeout, started=self._answers.cell.started)
        answer = front_pb2.JoinResponse(welcome=welcome, state=self._fronts.add(front))
        logger.info("front %s joined", name)
        try:
            await context.write(answer.SerializeToString())
            await session.run()
        except (LinkError, grpc.aio.BaseError) as error:
            cause = str(error)
        except Exception:  # One front's fault must not cost the others their scheduler.
            logger.exception("a message of front %s could not be applied", name)
            cause = "it sent a malformed message"
        finally:
            self._fronts.remove(front)
            if session.is_leaving:
                logger.info("front %s left", name)
            else:
                logger.warning("front %s was lost: %s", name, cause)
        if not session.is_leaving:
            await context.abort(grpc.StatusCode.ABORTED, f"the scheduler dropped this front, since {cause}")

    async def _read_hello(self, context: _Context) -> front_pb2.FrontHello:
        try:
            async with asyncio.timeout(self._timeout):
                serialized = await context.read()
            if isinstance(serialized, bytes):
                return front_pb2.JoinRequest.FromString(serialized).hello
        except (TimeoutError, DecodeError):
            pass
        await context.abort(grpc.StatusCode.ABORTED, "the call did not begin with a FrontHello")
