"""What the client commands share: the connection, sampling flags, and printing a reply."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

import tercet
from tercet_cli.command_settings import ChatSettings, ClientSettings, ConnectionSettings, SamplingSettings
from tercet_cli.errors import CommandError
from tercet_common.dataclass_flags import flags_of
from tercet_common.tls_certificates import Certificates


@contextmanager
def connect(settings: ClientSettings) -> Iterator[tercet.Client]:
    """Opens a client. A call that fails inside the block ends the command."""
    credentials = channel_credentials(settings)
    try:
        with tercet.Client(
            settings.address, timeout=settings.timeout, api_key=settings.api_key, credentials=credentials
        ) as client:
            yield client
    except tercet.TercetError as error:
        raise CommandError(_explain(error, settings.address)) from None


def channel_credentials(settings: ConnectionSettings) -> grpc.ChannelCredentials | None:
    files = settings.ssl_certfile, settings.ssl_keyfile, settings.ssl_ca_certs
    uses_tls = any(files) if settings.tls is None else settings.tls
    return Certificates.read(*files).for_client() if uses_tls else None


def _explain(error: tercet.TercetError, address: str) -> str:
    match error.code:
        case grpc.StatusCode.UNAUTHENTICATED:
            return f"the cell at {address} needs its --api-key, or TERCET_API_KEY"
        case grpc.StatusCode.UNAVAILABLE if re.search(
            "handshake|Socket closed|Connection reset", error.message
        ):
            return f"{address} closed the connection; check --tls and the --ssl flags ({error.message})"
        case grpc.StatusCode.UNAVAILABLE if error.message.startswith("failed to connect"):
            cause = error.message.rpartition(": ")[2]
            return f"no cell answers at {address} ({cause}); start `tercet serve`, or give its gRPC --address"
        case grpc.StatusCode.UNAVAILABLE:
            return f"the cell at {address} is unavailable: {error.message}"
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return f"the cell at {address} did not finish within --timeout"
        case grpc.StatusCode.UNIMPLEMENTED:
            return f"the gRPC server at {address} is not a Tercet scheduler; check --address"
    return error.message


def request_options(settings: ChatSettings) -> dict[str, Any]:
    return {key: getattr(settings, key) for key in flags_of(SamplingSettings)} | {
        "model": settings.model_name
    }


def system_messages(settings: ChatSettings) -> list[dict[str, Any]]:
    return [{"role": "system", "content": settings.system_prompt}] if settings.system_prompt else []


def image_part(source: str) -> dict[str, Any]:
    """Reads a file now, so that later turns send the same bytes. A URL is the cell's to fetch."""
    if re.match("https?://|data:", source):
        return {"type": "image_url", "image_url": source}
    try:
        return {"type": "image", "image": Path(source).expanduser().read_bytes()}
    except (OSError, RuntimeError) as error:
        raise CommandError(f"cannot read the image {source}: {getattr(error, 'strerror', error)}") from None


def user_message(text: str, images: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Images go first, where models expect them."""
    return {"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}


def print_reply(stream: tercet.Stream) -> str:
    """Prints the text as it arrives, with any thinking on standard error, and returns it."""
    text = ""
    try:
        with stream:
            for message in stream:
                for choice in message.choices:
                    print(choice.reasoning, end="", file=sys.stderr, flush=True)
                    print(choice.text, end="", flush=True)
                    text += choice.text
    finally:
        if text:
            print(flush=True)
    return text


def json_line(message: Message, **first: Any) -> str:
    fields = MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )
    if "seed" in fields:
        fields["seed"] = int(fields["seed"])  # Protobuf writes a string, which a request would not take back.
    return json.dumps(first | fields)
