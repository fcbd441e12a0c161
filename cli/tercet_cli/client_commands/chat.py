"""`tercet chat`."""

import contextlib
import importlib
import logging
import sys
from collections.abc import Iterator

import grpc

import tercet
from tercet_cli import errors
from tercet_cli.client_commands.shared import (
    connect,
    image_part,
    print_reply,
    request_options,
    system_messages,
    user_message,
)
from tercet_cli.command_settings import ChatSettings
from tercet_common.dataclass_flags import Values, from_values

logger = logging.getLogger(__name__)

_ATTACH = "/image "


def chat(values: Values) -> int:
    settings = from_values(ChatSettings, values)
    interactive = sys.stdin.isatty()
    history = system_messages(settings)
    images = list(map(image_part, settings.image))  # For the next message.
    with connect(settings) as client:
        model = client.model_info()
        if not model.has_chat_template:
            raise errors.CommandError(
                "the model has no chat template; serve it with --chat-template, or use `tercet generate`"
            )
        if interactive:
            name = settings.model_name or model.served_model_names[0]
            hint = f" {_ATTACH}FILE attaches a picture." if "image" in model.input_kinds else ""
            print(f"{name}. Ctrl-C cancels a reply, Ctrl-D leaves.{hint}", file=sys.stderr)
        for line in filter(str.strip, _typed_lines() if interactive else _piped_lines()):
            if interactive and line.startswith(_ATTACH):  # Piped text must not be able to send files.
                with _report_failed_turn():
                    images.append(image_part(line.removeprefix(_ATTACH).strip().strip("'\"")))
                continue
            question, images = user_message(line, images), []
            # A turn joins the history only once its reply is complete.
            with _report_failed_turn() if interactive else contextlib.nullcontext():
                answer = print_reply(client.stream_chat([*history, question], **request_options(settings)))
                history += [question, {"role": "assistant", "content": answer}]
    return 0


@contextlib.contextmanager
def _report_failed_turn() -> Iterator[None]:
    """Reports a turn that is cancelled or fails, and lets the conversation go on."""
    try:
        yield
    except KeyboardInterrupt:
        print("(cancelled)", file=sys.stderr)
    except errors.CommandError as error:
        logger.error("%s", error)
    except tercet.TercetError as error:
        logger.error("%s", error.message if error.code is grpc.StatusCode.INVALID_ARGUMENT else error)


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing, where Python has it.
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print()
        except EOFError:
            print()
            return


def _piped_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise errors.CommandError(f"line {number} of the input is not UTF-8") from None
