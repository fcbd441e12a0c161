"""The entry point: picks the command, and turns its failures into messages and exit codes."""

import argparse
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tercet_cli import errors, logs
from tercet_cli.flags.flag import ROLES
from tercet_cli.flags.reader import read_values
from tercet_serving.errors import StartupError

logger = logging.getLogger(__name__)


class Command(NamedTuple):
    function: str  # By name, so that a command imports only what it uses.
    summary: str


COMMANDS = {
    "serve": Command("cell.serve:serve", "Serve a model from a scheduler and workers on this host."),
    "scheduler": Command("roles:scheduler", "Run a cell's scheduler alone."),
    "worker": Command("roles:worker", "Run one worker alone."),
    "drafter": Command("roles:drafter", "Run one drafter alone."),
    "train-drafter": Command("training:train_drafter", "Train an EAGLE3 head for a model."),
    "plan": Command("planning:plan", "Work out whether a model fits a TPU slice, with no TPU."),
    "check-platform": Command("conformance:check_platform", "Run the conformance tests on a platform."),
    "generate": Command("clients.generate:generate", "Answer a prompt, or a file of requests."),
    "chat": Command("clients.chat:chat", "Hold a conversation with the model."),
    "status": Command("clients.status:status", "Show whether a cell is ready, and its workers and drafters."),
    "health": Command("clients.health:health", "Exit with 0 if a scheduler, worker or drafter is serving."),
    "bench": Command("bench.command:bench", "Measure the latency and throughput of any running server."),
    "profile": Command("clients.profile:profile", "Take a JAX profiler trace of a live worker."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    name = _choose_command(arguments[:1])
    command = COMMANDS[name]
    logs.configure(name, is_role=name in ROLES)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the locale cannot.
    try:
        values = read_values(name, command.summary, arguments[1:], os.environ)
        if values.get("log_format") == "json":
            logs.write_json(name)
        code = pkgutil.resolve_name(f"tercet_cli.{command.function}")(values)
        sys.stdout.flush()
        return code
    except errors.UsageError as error:
        for problem in error.problems:
            print(f"tercet {name}: error: {logs.one_line(problem)}", file=sys.stderr)
        return errors.BAD_USAGE
    except StartupError as error:
        logger.error("%s", " ".join(str(error).split()))
        return errors.CANNOT_START
    except errors.CommandError as error:
        logger.error("%s", error)
        return errors.FAILED
    except KeyboardInterrupt:
        return errors.INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return errors.BROKEN_PIPE


def _choose_command(arguments: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="tercet", description="Serves large language models over gRPC and HTTP.", allow_abbrev=False
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        commands.add_parser(name, help=command.summary)
    chosen = parser.parse_args(arguments)
    if chosen.version:
        from importlib.metadata import version  # Slow to import, and only this needs it.

        print(f"tercet {version('tercet')}")
        parser.exit()
    if chosen.command is None:
        parser.exit(errors.BAD_USAGE, parser.format_help())
    return chosen.command
