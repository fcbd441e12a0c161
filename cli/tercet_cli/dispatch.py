"""Picks the command and runs it, and turns its failures into messages and exit codes."""

import argparse
import io
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tercet_cli import SERVER_COMMANDS, errors, logs
from tercet_cli.address_space import check_address_space
from tercet_cli.cell_keys import read_key_file
from tercet_cli.commands import COMMANDS
from tercet_cli.flags.reader import read_values
from tercet_common.errors import StartupError

logger = logging.getLogger(__name__)


def run_command(arguments: Sequence[str], on_imported: Callable[[], None]) -> int:
    """Returns the exit code. `on_imported` is called once the command's module has loaded."""
    name = _choose_command(arguments[:1])
    command = COMMANDS[name]
    logs.configure(name, is_server=name in SERVER_COMMANDS)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the locale cannot.
    try:
        values = read_values(name, command.summary, arguments[1:], os.environ)
        if values.get("log_format") == "json":
            logs.use_json_format(name)
        if "cell_key_file" in values and "cell_key" not in values:
            key = read_key_file(Path(values["cell_key_file"]), may_create=name in SERVER_COMMANDS)
            values = values | {"cell_key": key}
        check_address_space(name)
        function = pkgutil.resolve_name(f"tercet_cli.{command.function}")
        on_imported()
        code = function(values)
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
