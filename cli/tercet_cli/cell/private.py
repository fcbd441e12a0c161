"""The process behind `tercet.private_cell`: `tercet serve` for one parent, which it does not outlive.

The parent writes one line of JSON to standard input, and keeps that pipe open. With the argument `flags`,
this describes the flags instead.
"""

import json
import os
import secrets
import select
import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

from tercet_cli import errors
from tercet_cli.commands import COMMANDS, PUBLIC_CELL_FLAGS
from tercet_cli.main import main
from tercet_common.dataclass_flags import Arity, flag_name

_FLAGS = COMMANDS["serve"].flags
_POLL_SECONDS = 0.2
# The caller's own flags come later, and so win. It closes the cell only when it wants no more replies.
_DEFAULTS = ("--no-enable-log-requests", "--shutdown-timeout=0")
_LISTENING = ("--host=127.0.0.1", "--port=0", "--grpc-port=0")


def serve(order: Mapping[str, Any]) -> int:
    threading.Thread(target=_stop_with_parent, args=(order["parent"],), daemon=True).start()
    if refused := [key for key in order["keywords"] if key in PUBLIC_CELL_FLAGS]:
        problem = f"{', '.join(refused)} cannot be set for a private cell; use `tercet serve` to share one"
        print(f"tercet serve: error: {problem}", file=sys.stderr)
        return errors.BAD_USAGE
    for key in PUBLIC_CELL_FLAGS:
        os.environ.pop(_FLAGS[key].variable, None)
    # These arguments stay in this process, and the roles get their keys as variables.
    own = order["api_key"]
    keys = f"--api-key={own}", f"--admin-key={own}", f"--cell-key={secrets.token_urlsafe()}"
    given = [*order["arguments"], *to_arguments(order["keywords"])]
    return main(["serve", *_DEFAULTS, *given, *_LISTENING, *keys])


def to_arguments(keywords: Mapping[str, Any]) -> list[str]:
    """Spells keywords as a command line, and leaves it to the reader of flags to judge them."""
    arguments = []
    for key, value in keywords.items():
        arity = _FLAGS[key].arity if key in _FLAGS else Arity.ONE
        if arity is Arity.SWITCH and value in (True, False):
            arguments.append(_FLAGS[key].name if value else _FLAGS[key].negation)
            continue
        items = value if isinstance(value, list) and arity in (Arity.MANY, Arity.REPEATED) else [value]
        arguments += [
            f"{flag_name(key)}={each if isinstance(each, str) else json.dumps(each)}" for each in items
        ]
    return arguments


def describe_flags() -> list[dict[str, Any]]:
    return [
        {
            "key": key,
            "names": [flag.name, *filter(None, [flag.short])],
            "arity": flag.arity.name,
            "metavar": flag.type.metavar,
            "help": flag.help,
        }
        for key, flag in _FLAGS.items()
        if key not in PUBLIC_CELL_FLAGS
    ]


def _stop_with_parent(parent: int) -> None:
    """The pipe alone would not do, since a fork of the parent keeps it open.

    Nor would the kernel's signal on a parent's death, which comes when the thread that started the cell ends.
    """
    while os.getppid() == parent and not select.select([0], [], [], _POLL_SECONDS)[0]:
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    if sys.argv[1:] == ["flags"]:
        print(json.dumps(describe_flags()))
    elif line := sys.stdin.readline():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # The parent may have been ignoring it.
        sys.exit(serve(json.loads(line)))
